"""The memory of an export beside that of eager training, and what loading and activation checkpointing need.

Run: python benchmarks/memory.py [STEP...] [--width 2048]

Each figure is the peak of a new process's anonymous memory, above what it had after a tiny warm-up of the same kind.
Pages of mapped files do not count, since the system can drop them. This needs Linux.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainhlo

KINDS = {
    "AdamW": (torch.optim.AdamW, 1),
    "SGD": (torch.optim.SGD, 1),
    "frozen": (torch.optim.AdamW, 0),
}


def anonymous_bytes(process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


def peak_of(work: Callable[[], object]) -> int:
    samples, done = [anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.is_set():
            samples.append(anonymous_bytes())
            time.sleep(0.002)

    (sampler := threading.Thread(target=sample)).start()
    work()
    done.set()
    sampler.join()
    return max(samples) - samples[0]


def run(task: str, kind: str, width: int, path: Path) -> None:
    x = torch.randn(8, 6)
    if task == "load":
        exported = trainhlo.load(path)
        step, state = exported.compile(), exported.initial_state
        for _ in range(3):
            state, loss = step(state, x)
            float(loss)
        return
    model = nn.Sequential(nn.Linear(6, width), *(nn.Linear(width, width) for _ in range(6)), nn.Linear(width, 3))
    model[:-1].requires_grad_(bool(KINDS[kind][1]))
    optimizer = KINDS[kind][0]([each for each in model.parameters() if each.requires_grad], lr=1e-3)

    def step_fn(x: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    if task == "export":
        trainhlo.export(step_fn, (x,)).save(path)
    for _ in range(3 * (task == "eager")):
        step_fn(x)


def scratch_bytes(call: Callable[[nn.Module, torch.Tensor], torch.Tensor]) -> int:
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(12))
    optimizer = torch.optim.SGD(blocks.parameters(), lr=1e-3)

    def step_fn(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        for block in blocks:
            x = x + call(block, x)
        x.square().mean().backward()
        optimizer.step()

    step = trainhlo.export(step_fn, (torch.randn(4096, 64),), reference=False).compile()
    return step.executable.compiled.memory_analysis().temp_size_in_bytes  # type: ignore[attr-defined]


def main(kinds: list[str], width: int) -> None:
    weights = 4 * 6 * width**2
    print("| Step | Eager, MB | Export / eager | Load and train / state | Artifact / weights |\n|---|---|---|---|---|")
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, __file__, f"--width={width}", "--child"]
            tasks = ("eager", "export", "load")
            eager, export, load = (int(subprocess.check_output([*command, x, kind, folder])) for x in tasks)
            sizes = {file.name: file.stat().st_size for file in Path(folder, "step").iterdir()}
            state = sum(spec.nbytes for spec in trainhlo.load(Path(folder, "step")).state_specs)
        ratios = export / max(eager, 1), load / state, sum(sizes.values()) / weights
        print(f"| {kind} | {eager / 1e6:.0f} | {' | '.join(f'{each:.2f}' for each in ratios)} |", flush=True)
    saving = scratch_bytes(lambda block, x: checkpoint(block, x, use_reentrant=False))
    print(f"\nWith activation checkpointing, XLA's scratch memory is {saving / scratch_bytes(nn.Module.__call__):.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="STEP", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--width", type=int, default=2048, help="of the model's six large layers")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        task, kind, folder = args.child
        for warm_up in ("export", task):
            run(warm_up, kind, 8, Path(folder, "tiny"))
        print(peak_of(lambda: run(task, kind, args.width, Path(folder, "step"))))
    else:
        main(args.kinds, args.width)
