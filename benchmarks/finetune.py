"""Runs examples/finetune_classifier.py with `jit` and in eager PyTorch, and compares the two.

Run: python benchmarks/finetune.py [the example's arguments]

Memory is the peak of the process's anonymous memory, imports included. This needs Linux.
"""

import itertools
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from memory import anonymous_bytes

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_classifier.py"


def run(*arguments: str) -> tuple[str, int, list[float]]:
    """Return the example's accuracies, its peak of memory, and the seconds of each epoch."""
    accuracies, peak, times = [], 0, []
    process = subprocess.Popen([sys.executable, EXAMPLE, *sys.argv[1:], *arguments], stdout=subprocess.PIPE, text=True)

    def sample() -> None:
        nonlocal peak
        while process.stdout and not process.stdout.closed:
            peak = max(peak, anonymous_bytes(process.pid))
            time.sleep(0.005)

    (sampler := threading.Thread(target=sample)).start()
    assert process.stdout is not None
    with process.stdout:
        for line in process.stdout:
            accuracies += re.findall(r"accuracy (.*)", line)
            times += [time.perf_counter()] if "held out" in line or line.startswith("epoch") else []
    sampler.join()
    if process.wait():
        sys.exit(process.returncode)
    return ", ".join(accuracies), peak, [end - start for start, end in itertools.pairwise(times)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        accuracy, peak, seconds = run("--output", folder)
    eager_accuracy, eager_peak, eager_seconds = run("--eager")
    figures = {
        "Accuracy after each epoch": accuracy,
        "The same in eager PyTorch": eager_accuracy,
        "The first epoch with its exports, s (/ eager's)": f"{seconds[0]:.0f} ({seconds[0] / eager_seconds[0]:.1f})",
        "The last epoch, s (/ eager's)": f"{seconds[-1]:.0f} ({seconds[-1] / eager_seconds[-1]:.1f})",
        "Peak memory, GB (/ eager's)": f"{peak / 1e9:.2f} ({peak / eager_peak:.1f})",
    }
    print("\n".join(f"| {name} | {figure} |" for name, figure in figures.items()))
