"""Runs one mode of one work in a process of its own, for compare.py and gpu_check.py.

A saved step runs in a process that never imports PyTorch. Another has exported it before.
"""

import contextlib
import json
import math
import os
import re
import select
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

LOSSES_COMPARED = 3
OURS = "trainhlo-"  # and then the runtime

Step = Callable[[], Any]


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


class Worker:
    """The parent's end. `result` is None if the process took no step within `timeout` seconds."""

    def __init__(self, name: str, mode: str, device: str, folder: Path, timeout: float, cached: bool = False) -> None:
        cache = str(folder / f"{name}-{mode}")
        settings = {"TORCHINDUCTOR_CACHE_DIR": cache, "JAX_COMPILATION_CACHE_DIR": cache, "PJRT_DEVICE": "CPU"}
        settings |= {"JAX_ENABLE_COMPILATION_CACHE": str(cached), "JAX_PLATFORMS": device}  # off, as it is for users
        settings |= {"TRAINHLO_CACHE": f"{cache}-trainhlo"}
        settings |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # the modes share a card
        self.process = subprocess.Popen(
            [sys.executable, __file__, name, mode, device, folder / name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            start_new_session=True,  # so that a timeout ends its compilers too
        )
        assert self.process.stdout
        has_answered = select.select([self.process.stdout], [], [], max(timeout, 0))[0]
        self.result = Result(*first) if has_answered and (first := self._answer()) else None
        if self.result is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
            print(f"{name}, {mode}: failed, or took over {timeout:.0f} s for its first steps", file=sys.stderr)

    def _answer(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline() or "null")

    def time_steps(self, seconds: float) -> float:
        assert self.process.stdin
        os.write(self.process.stdin.fileno(), f"{seconds}\n".encode())
        return self._answer()

    def finish(self) -> int:
        """Returns the peak memory."""
        return json.loads(self.process.communicate()[0])


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def start_counting_memory() -> int:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return resident_bytes("VmRSS")


def peak_bytes(mode: str, device: str, imports: int) -> int:
    if device == "cpu":
        return resident_bytes("VmHWM") - imports
    if mode.startswith(OURS):
        return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]
    return sys.modules["torch"].cuda.max_memory_allocated()


def in_pytorch(name: str, mode: str, device: str, path: Path) -> tuple[int, Callable[[], Step]]:
    """Returns the memory of the imports, and what makes the step."""
    import torch
    from modes import MODES, export_step
    from work import WORK

    with torch.device("meta"):  # models and optimizers import much only when the first is made
        hollow = WORK[device][name]()
        hollow.make_optimizer(hollow.model.parameters())
    imports = start_counting_memory()
    torch.manual_seed(0)
    work = WORK[device][name]()

    def save() -> Step:
        export_step(work, device).save(path)
        np.savez(path / "batch.npz", *work.batch)
        return lambda: 0

    return imports, save if mode == "export" else lambda: MODES[mode](work, device)


def from_the_artifact(runtime: str, device: str, path: Path) -> tuple[int, Callable[[], Step]]:
    import jax

    from trainhlo import load

    imports = start_counting_memory()

    def make() -> Step:
        exported, batch = load(path), list(np.load(path / "batch.npz").values())
        program, state = exported.compile(runtime), exported.initial_state
        if device == "cuda":  # as for PyTorch, the batch is on the device already
            with jax.enable_x64(True):
                batch = jax.device_put(batch)

        def step() -> Any:
            nonlocal state
            state, loss = program(state, *batch)
            return loss

        assert "torch" not in sys.modules
        return step

    return imports, make


def serve(name: str, mode: str, device: str, path: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print is no answer
    if mode.startswith(OURS):
        imports, make = from_the_artifact(mode.removeprefix(OURS), device, Path(path))
    else:
        imports, make = in_pytorch(name, mode, device, Path(path))
    began = time.perf_counter()
    step = make()
    losses = [float(step())]
    first_step = time.perf_counter() - began
    print(json.dumps([first_step, losses + [float(step()) for _ in range(LOSSES_COMPARED - 1)]]), file=answers)
    count = 1
    for duration in map(float, sys.stdin):
        began = time.perf_counter()
        for _ in range(count):
            loss = step()
        float(loss)
        seconds = (time.perf_counter() - began) / count
        count = math.ceil(duration / seconds)
        print(seconds, file=answers)
    print(peak_bytes(mode, device, imports), file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
