"""Runs examples/finetune_classifier.py through its job and in eager PyTorch, and compares the two.

Run: python benchmarks/finetune.py [the example's arguments]

Memory is the peak of the process's anonymous memory, imports included. This needs Linux.
"""

import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from memory import anonymous_bytes

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_classifier.py"


def run(*arguments: str) -> tuple[str, list[int], float]:
    """Return the example's output, its peaks up to the end of the export and after it, and its seconds after it."""
    output, peaks, began = "", [0], time.perf_counter()
    process = subprocess.Popen([sys.executable, EXAMPLE, *sys.argv[1:], *arguments], stdout=subprocess.PIPE, text=True)

    def sample() -> None:
        while process.stdout and not process.stdout.closed:
            peaks[-1] = max(peaks[-1], anonymous_bytes(process.pid))
            time.sleep(0.005)

    (sampler := threading.Thread(target=sample)).start()
    assert process.stdout is not None
    with process.stdout:
        for line in process.stdout:
            output += line
            peaks += [0] * line.startswith("exported")
            began = time.perf_counter() if "held out" in line or line.startswith("exported") else began
    sampler.join()
    if process.wait():
        sys.exit(process.returncode)
    return output, peaks, time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job, (exporting, training), job_seconds = run("--output", folder)
        weights = sum(file.stat().st_size for file in Path(folder, "model").glob("*.safetensors"))
    eager, (eager_peak,), eager_seconds = run("--eager")
    ((seconds, size),) = re.findall(r"exported .* in (\d+) s: (.*) MB", job)
    figures = {
        "Accuracy after each epoch, job": ", ".join(re.findall(r"accuracy (.*)", job)),
        "The same in eager PyTorch": ", ".join(re.findall(r"accuracy (.*)", eager)),
        "Export, s": seconds,
        "Peak memory of the export, GB (/ eager's)": f"{exporting / 1e9:.2f} ({exporting / eager_peak:.1f})",
        "Peak memory of training, GB (/ eager's)": f"{training / 1e9:.2f} ({training / eager_peak:.1f})",
        "Compiling, training and saving, s (/ eager's)": f"{job_seconds:.0f} ({job_seconds / eager_seconds:.1f})",
        "Artifact, MB (/ the weights)": f"{float(size):.0f} ({float(size) * 1e6 / weights:.2f})",
        "One checkpoint": re.findall(r"checkpoint takes (.*)", job)[0],
    }
    print("\n".join(f"| {name} | {figure} |" for name, figure in figures.items()))
