"""Wraps a compiler and a runner that are command-line tools. IREE's stand in for yours.

Run, in this folder: trainhlo verify STEP --runtime command_line_runtime:make

Tensors go in and out as files of raw bytes, so the runner must be told their types. `trainhlo.module_types` has them.
The tools get the module as it is, without the rewrites of the built-in runtime "iree".
"""

import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import trainhlo

COMPILE = ["iree-compile", "--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
COMPILE += ["--iree-llvmcpu-target-cpu=host", "--iree-input-type=stablehlo", "--iree-input-demote-f64-to-f32=false"]
RUN = ["iree-run-module", "--device=local-sync", "--function=main"]
ELEMENT_TYPES = {"bool": "i1", "bfloat16": "bf16", "complex64": "cf64"}
ELEMENT_TYPES |= {f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "float") for bits in (8, 16, 32, 64)}
ELEMENT_TYPES |= {f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)}


def call(command: list[str], folder: str) -> None:
    # From the error, trainhlo tells a signal from a refusal, and keeps the tool's stderr for the reproducer.
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def make(module: bytes) -> Callable[..., list[np.ndarray]]:
    arguments, results = trainhlo.module_types(module)
    folder = tempfile.TemporaryDirectory()  # which lasts as long as `run` does
    Path(folder.name, "step.mlirbc").write_bytes(module)
    call([*COMPILE, "step.mlirbc", "-o", "step.vmfb"], folder.name)

    flags = ["--module=step.vmfb", *(f"--output=@out{i}.bin" for i in range(len(results)))]
    for i, spec in enumerate(arguments):
        flags.append(f"--input={'x'.join([*map(str, spec.shape), ELEMENT_TYPES[spec.dtype]])}=@in{i}.bin")

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        for i, array in enumerate(arrays):
            array.tofile(Path(folder.name, f"in{i}.bin"))
        call([*RUN, *flags], folder.name)
        files = (Path(folder.name, f"out{i}.bin") for i in range(len(results)))
        return [np.fromfile(file, spec.dtype).reshape(spec.shape) for file, spec in zip(files, results, strict=True)]

    return run
