"""Times the forms of a matmul on this machine, since the fastest differs from one processor to the next."""

import functools
import logging
import math
import time
from collections.abc import Callable

import jax
import numpy as np

from trainhlo import cache, progress
from trainhlo.passes.cpu.matmuls import PLAIN, Form, Matmul

Compile = Callable[[jax.stages.Lowered], jax.stages.Compiled]
Kernel = Callable[[], jax.Array]

_ROUNDS = 4
_GOOD_SHARE = 0.8  # of the best rate, above which no other form is tried
_GAIN = 1.15  # that another form must show, since timings are noisy and its barriers cost fusions
_PATTERN = 65537
_log = logging.getLogger("trainhlo")


def fastest_form(matmul: Matmul, compile_kernel: Compile) -> Form:
    """Return the form that was chosen before, or else choose one. Without a cache to keep it in, that is the plain."""
    forms, name = matmul.forms(), cache.read(matmul)
    if name not in forms and cache.folder():
        progress.note("timing matmuls, once for this machine")
        cache.write(_choose(matmul, compile_kernel), matmul)
        name = cache.read(matmul)
    return forms.get(name or "", Form())


def _choose(matmul: Matmul, compile_kernel: Compile) -> str:
    """Only a form that gives the plain one's very bits may win, so that the choice does not change a run."""
    operands = _operands(matmul)
    kernels = {PLAIN: _kernel(matmul, Form(), operands, compile_kernel)}
    if matmul.flops / _seconds(kernels)[PLAIN] > _GOOD_SHARE * _best_rate(matmul.dtype, compile_kernel):
        return PLAIN
    kernels |= {name: _kernel(matmul, x, operands, compile_kernel) for name, x in matmul.forms().items() if x != Form()}
    seconds = _seconds(kernels)
    _log.debug("%s takes %s", matmul, seconds)
    faster = (name for name in sorted(seconds, key=seconds.__getitem__) if seconds[name] * _GAIN < seconds[PLAIN])
    return next((name for name in faster if np.array_equal(kernels[name](), kernels[PLAIN]())), PLAIN)


@functools.cache
def _best_rate(dtype: str, compile_kernel: Compile) -> float:
    """Return the operations per second on matrices that suit any kernel."""
    matmul = Matmul(((1536, 768), (768, 1152)), (1, 0), dtype, "float32")
    return matmul.flops / _seconds({PLAIN: _kernel(matmul, Form(), _operands(matmul), compile_kernel)})[PLAIN]


def _operands(matmul: Matmul) -> list[jax.Array]:
    numbers = np.random.default_rng(0).standard_normal(_PATTERN).astype(matmul.dtype)
    return [jax.device_put(np.resize(numbers, shape), jax.local_devices(backend="cpu")[0]) for shape in matmul.shapes]


def _kernel(matmul: Matmul, form: Form, operands: list[jax.Array], compile_kernel: Compile) -> Kernel:
    return functools.partial(compile_kernel(jax.jit(functools.partial(form.apply, matmul)).lower(*operands)), *operands)


def _seconds(kernels: dict[str, Kernel]) -> dict[str, float]:
    """Run the kernels in turns, and return the best time of each. One that is clearly behind drops out."""
    seconds = dict.fromkeys(kernels, math.inf)
    for _ in range(_ROUNDS):
        for name in seconds:
            began = time.perf_counter()
            kernels[name]().block_until_ready()
            seconds[name] = min(seconds[name], time.perf_counter() - began)
        seconds = {name: best for name, best in seconds.items() if best <= _GAIN * seconds[PLAIN]}
    return seconds
