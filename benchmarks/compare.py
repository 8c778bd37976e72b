"""Time the saved and reloaded step beside PyTorch's own modes.

Run: python benchmarks/compare.py [WORK...]
On a GPU, with nothing installed: PYTHONPATH=src python benchmarks/compare.py --device cuda

Each mode has its own process and starts with cold caches. The processes take turns, so that drift hits all alike.
"""

import argparse
import contextlib
import importlib.util
import math
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from modes import MODES
from work import WORK, count_flops

LOSSES_COMPARED = 3
# Dense bfloat16 TFLOP/s, by a part of the card's name.
CARDS = {"H100 80GB HBM3": 989, "H100 PCIe": 756, "H200 NVL": 835, "H200": 989, "A100": 312}


@dataclass
class Result:
    first_step: float
    losses: list[float]
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    first_step_again: float | None = None  # in a later process, with an earlier one's caches

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def wait_for(loss: Any) -> float:
    return float(loss if isinstance(loss, torch.Tensor) else np.asarray(loss))


def peak_bytes(mode: str, device: str) -> int:
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if not mode.startswith("trainhlo"):
        return torch.cuda.max_memory_allocated()
    import jax

    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]


def serve(pipe: Any, name: str, mode: str, device: str, cache: str, is_again: bool) -> None:
    os.setpgrp()  # so that a timeout ends its compilers too
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, JAX_COMPILATION_CACHE_DIR=cache)
    os.environ.update(JAX_ENABLE_COMPILATION_CACHE=str(is_again))  # off by default, as it is for users
    os.environ.update(JAX_PLATFORMS=device, XLA_PYTHON_CLIENT_PREALLOCATE="false", PJRT_DEVICE="CPU")
    torch.manual_seed(0)
    work = WORK[device][name]()
    began = time.perf_counter()
    step = MODES[mode][0](work, device)
    losses = [wait_for(step())]
    first_step = time.perf_counter() - began
    pipe.send(Result(first_step, losses + [wait_for(step()) for _ in range(LOSSES_COMPARED - 1)]))
    count = 1
    while duration := pipe.recv():
        began = time.perf_counter()
        for _ in range(count):
            loss = step()
        wait_for(loss)
        seconds = (time.perf_counter() - began) / count
        count = math.ceil(duration / seconds)
        pipe.send(seconds)
    pipe.send(peak_bytes(mode, device))


class Worker:
    """One mode in a process of its own. `result` is None if it took no step."""

    def __init__(self, name: str, mode: str, args: argparse.Namespace, cache: str, is_again: bool = False) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        arguments = far_end, name, mode, args.device, f"{cache}/{name}-{mode}", is_again
        self.process = context.Process(target=serve, args=arguments)
        self.process.start()
        far_end.close()
        self.result: Result | None = None
        with contextlib.suppress(EOFError):
            self.result = self.pipe.recv() if self.pipe.poll(args.timeout) else None
        if self.result is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid or 0, signal.SIGKILL)
            print(f"{name}, {mode}: failed, or took over {args.timeout} s for its first steps", file=sys.stderr)

    def time_steps(self, seconds: float) -> float:
        self.pipe.send(seconds)
        return self.pipe.recv()

    def finish(self) -> int:
        """Returns the peak memory."""
        self.pipe.send(None)
        peak = self.pipe.recv()
        self.process.join()
        return peak


def measure(name: str, modes: list[str], args: argparse.Namespace, cache: str) -> dict[str, Result]:
    workers = {mode: Worker(name, mode, args, cache) for mode in modes}
    results = {mode: worker.result for mode, worker in workers.items() if worker.result}
    for index in range(args.rounds + 1):
        for mode, result in results.items():
            seconds = workers[mode].time_steps(args.seconds)
            if index:  # the first round only sizes the others
                result.seconds.append(seconds)
    for mode, result in results.items():
        result.peak_bytes = workers[mode].finish()
    for mode in results.keys() & set(args.again):
        for _ in ("fill the cache", "read it"):
            if (worker := Worker(name, mode, args, cache, is_again=True)).result:
                results[mode].first_step_again = worker.result.first_step
                worker.finish()
    return results


def speedups(results: dict[str, Result]) -> dict[str, float]:
    best = min(result.median for mode, result in results.items() if not mode.startswith("trainhlo"))
    return {mode: best / result.median for mode, result in results.items()}


def print_rows(name: str, results: dict[str, Result], tolerance: float, flops: int, peak: float | None) -> bool:
    """Returns whether every mode's losses are eager's."""
    agree = {mode: np.allclose(each.losses, results["eager"].losses, rtol=tolerance) for mode, each in results.items()}
    for mode, speedup in speedups(results).items():
        each = results[mode]
        spread = f"{min(each.seconds) * 1e3:.4g} to {max(each.seconds) * 1e3:.4g}"
        rate = flops / each.median / 1e9
        share = f" ({rate / peak / 1e3:.0%} of peak)" if peak else ""
        again = "" if each.first_step_again is None else f" ({each.first_step_again:.1f})"
        print(
            f"| {name} | {mode} | {each.median * 1e3:.4g} ({spread}) | {speedup:.2f} | {rate:,.0f}{share} "
            f"| {each.first_step:.1f}{again} "
            f"| {each.peak_bytes / 2**30:.2f} | {'agree' if agree[mode] else f'DIFFER: {each.losses}'} |",
            flush=True,
        )
    return all(agree.values())


def draw(ratios: dict[str, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    heights = {mode: [row.get(mode, math.nan) for row in ratios.values()] for row in ratios.values() for mode in row}
    for index, (mode, bars) in enumerate(heights.items()):
        axes.bar(
            np.arange(len(ratios)) + (index + 0.5) * 0.8 / len(heights) - 0.4, bars, 0.8 / len(heights), label=mode
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(ratios)), xticklabels=list(ratios), ylabel="speed, against the fastest PyTorch")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORK")
    parser.add_argument("--device", choices=WORK, default="cpu")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="default: all that are installed and apply")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="of each mode's turn")
    parser.add_argument("--timeout", type=int, default=600, help="for a mode's first steps")
    parser.add_argument(
        "--again", nargs="*", choices=MODES, default=["trainhlo-xla"], help="modes to start again, with warm caches"
    )
    parser.add_argument("--peak", type=float, metavar="TFLOPS", help="of the device; known for some cards")
    parser.add_argument("--chart", type=Path, default=Path("benchmark.png"))
    args = parser.parse_args()
    if unknown := set(args.names) - WORK[args.device].keys():
        parser.error(f"there is no {min(unknown)} on {args.device}: choose from {', '.join(WORK[args.device])}")
    elsewhere = {"cpu": {"reduce-overhead"}, "cuda": {"torch_xla", "trainhlo-iree"}}[args.device]
    installed = [mode for mode, (_, package) in MODES.items() if importlib.util.find_spec(package)]
    modes = list(dict.fromkeys(["eager", *(args.modes or [mode for mode in installed if mode not in elsewhere])]))

    if args.device == "cuda":
        print(card := torch.cuda.get_device_name())
        args.peak = args.peak or next((peak for part, peak in CARDS.items() if part in card), None)

    print("| Work | Mode | Step, ms | Speed | GFLOP/s | First step (again), s | Peak, GiB | Losses |")
    print("|---" * 8 + "|")
    ratios, is_sound = {}, True
    with tempfile.TemporaryDirectory() as cache:
        for name in args.names or WORK[args.device]:
            has_images = name.startswith(("resnet", "mobilenet"))
            wanted = [mode for mode in modes if has_images or mode != "channels-last"]
            results = measure(name, wanted, args, cache)
            if "eager" not in results:
                return 1
            # float32 training is chaotic: ResNet-50's third loss moves by percents with rounding alone.
            tolerance = 0.03 if has_images or args.device == "cuda" else 1e-3
            is_sound &= print_rows(name, results, tolerance, count_flops(WORK[args.device][name]()), args.peak)
            is_sound &= len(results) == len(wanted)
            ratios[name] = speedups(results)
    for mode in (mode for mode in modes if all(mode in row for row in ratios.values())):
        print(f"{mode}: geometric mean {statistics.geometric_mean(row[mode] for row in ratios.values()):.2f}")
    if importlib.util.find_spec("matplotlib"):
        draw(ratios, args.chart)
    else:
        print("no chart: matplotlib is not installed", file=sys.stderr)
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
