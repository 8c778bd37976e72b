"""Train a small Llama on a mesh of 2x2 in two processes, kill them, and resume on another mesh.

Run: python examples/llama_on_a_mesh.py [--folder llama-run]

The step is exported once, for one device. The script then starts itself as each process, with two CPU devices, and
fails unless every loss is that of one device. On a cluster, `train` is what each host would run.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import trainhlo

STEPS, SAVE_EVERY, KILL_AFTER = 12, 4, 6
VOCABULARY, BATCH, LENGTH = 64, 8, 16
SHARD = {f"*.{name}_proj": "colwise" for name in ("q", "k", "v", "gate", "up")}
SHARD |= {"*.o_proj": "rowwise", "*.down_proj": "rowwise"}
MESHES = {
    "2x2": trainhlo.Mesh({"data": 2, "model": 2}, shard=SHARD, shard_state=True),
    "1x4": trainhlo.Mesh({"data": 1, "model": 4}, shard=SHARD),
}


def export(path: Path) -> None:
    import torch  # the processes that train need neither of these
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(sizes | {"vocab_size": VOCABULARY}))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step_fn(ids: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss

    composites = trainhlo.standard_composites("flash_attention", "cross_entropy")
    trainhlo.export(step_fn, (torch.from_numpy(batch(0)),), composites=composites).save(path)


def batch(number: int) -> np.ndarray:
    """Each row counts upwards. A batch follows from its number, so a resumed run goes on with the right one."""
    return (np.random.default_rng(number).integers(VOCABULARY, size=(BATCH, 1)) + np.arange(LENGTH)) % VOCABULARY


def train(folder: Path, mesh: trainhlo.Mesh) -> None:
    exported, progress = trainhlo.load(folder / "step"), folder / "progress"
    step = exported.compile(device=mesh)
    state = trainhlo.load_state(progress) if progress.exists() else exported.initial_state
    for number in range(int(state.pop("steps done", 0)) + 1, STEPS + 1):
        state, loss = step(state, batch(number)[mesh.rows(BATCH)])
        if number % SAVE_EVERY == 0:
            trainhlo.save_state(state | {"steps done": number}, progress)  # each process writes its own shards
        print("loss", number, float(loss), flush=True)
        sys.stdin.readline()  # only so that the demonstration can choose when to kill


def run(folder: Path, mesh: str, kill_after: int | None) -> list[tuple[int, float]]:
    """Start two processes, and return the losses that the first reports."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--folder", str(folder), "--process", mesh, address]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    first, second = (
        subprocess.Popen([*command, str(number)], env=env, stdin=pipe, stdout=pipe, text=True, bufsize=1)
        for number, pipe in enumerate((subprocess.PIPE, subprocess.DEVNULL))
    )
    losses = []
    try:
        for line in first.stdout or ():
            if line.startswith("loss "):
                losses.append((int(line.split()[1]), float(line.split()[2])))
                if losses[-1][0] == kill_after:
                    return losses
                print(file=first.stdin)
        if first.wait() or second.wait() or kill_after:
            sys.exit(f"the run on the mesh {mesh} has failed")
        return losses
    finally:
        for process in (second, first):
            process.kill()
            process.wait()


def main(folder: Path) -> None:
    export(folder / "step")
    exported, expected = trainhlo.load(folder / "step"), {}
    step, state = exported.compile(), exported.initial_state
    for number in range(1, STEPS + 1):
        state, expected[number] = step(state, batch(number))

    print("mesh  step  loss     on one device")
    for mesh, kill_after in ("2x2", KILL_AFTER), ("1x4", None):
        for number, loss in run(folder, mesh, kill_after):
            print(f"{mesh:4}  {number:4}  {loss:.5f}  {expected[number]:.5f}")
            if not np.isclose(loss, expected[number], rtol=1e-4):
                sys.exit("the losses differ")
        print("killed" if kill_after else "done", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--folder", type=Path, help="a new one for the step and its progress (default: a temporary one)"
    )
    parser.add_argument("--process", nargs=3, metavar=("MESH", "COORDINATOR", "ID"), help="be one of the processes")
    args = parser.parse_args()
    if args.process:
        name, coordinator, number = args.process
        jax.distributed.initialize(
            coordinator, 2, int(number), coordinator_bind_address=coordinator, cluster_detection_method="deactivate"
        )
        train(args.folder, MESHES[name])
    elif args.folder and args.folder.exists():
        parser.error(f"{args.folder} exists: name a new folder")
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(args.folder or Path(temporary))
