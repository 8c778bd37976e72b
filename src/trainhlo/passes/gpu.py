"""Replaces the attention composites by a flash kernel such as cuDNN's.

Each distinct call has a trial on the device: the kernel must compile at the real size, and give the right results at a
small one. A call that fails keeps its decomposition, with a warning.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainhlo.hlo import ir
from trainhlo.passes.attention_calls import Call, calls_in
from trainhlo.passes.cpu.attention import in_blocks
from trainhlo.passes.splice import Splicer, as_module, specs_of

_TOLERANCE = 0.03  # as `verify` allows a step in half precision
_TILE = 128  # a kernel treats lengths alike that differ by a multiple of this

# Takes the arguments of `jax.nn.dot_product_attention`.
Kernel = Callable[..., jax.Array]
Compile = Callable[[bytes], Callable[..., Sequence[Any]]]
Spec = jax.ShapeDtypeStruct


def use_attention_kernel(module: ir.Module, kernel: Kernel, compile_module: Compile) -> ir.Module:
    """Replace the attention composites that suit a flash kernel by `kernel`. `compile_module` runs the trials."""
    splicer, is_sound = Splicer(module), {}
    for op, call in calls_in(module):
        operands = specs_of(op.operands)
        # An additive mask may hold anything.
        if call.dtype in ("float16", "bfloat16") and (not call.has_mask or operands[3].dtype == bool):
            if (key := ir.callee(op)) not in is_sound:
                is_sound[key] = _try_kernel(op.attributes["name"].value, call, operands, compile_module, kernel)
            if is_sound[key]:
                splicer.replace(op, functools.partial(_replacement, kernel, call), call)
    ir.run_passes(module, "symbol-dce")
    return module


def _replacement(kernel: Kernel, call: Call, *operands: jax.Array) -> Sequence[jax.Array]:
    attend = functools.partial(_attend, kernel, call, operands[3] if call.has_mask else None)
    # The forward takes the training form too, so that XLA finds the backward's copy of it equal, and drops that.
    output, pull_back = jax.vjp(attend, *operands[:3])
    if not call.gradients:
        return [output]
    gradients = pull_back(operands[-1])
    return [gradients[position] for position in call.gradients]


def _attend(kernel: Kernel, call: Call, mask: jax.Array | None, *qkv: jax.Array) -> jax.Array:
    attend = functools.partial(kernel, scale=call.scale, is_causal=call.is_causal)
    heads_last = [operand.astype(call.dtype).swapaxes(1, 2) for operand in qkv]
    if mask is None:
        return attend(*heads_last).swapaxes(1, 2)
    mask = jnp.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1, qkv[0].shape[2], qkv[1].shape[2])))
    # PyTorch gives zeros for a query that may see no key.
    sees_any = mask.any(-1, keepdims=True)
    return jnp.where(sees_any, attend(*heads_last, mask=mask | ~sees_any).swapaxes(1, 2), jnp.zeros((), call.dtype))


def _try_kernel(name: str, call: Call, operands: list[Spec], compile_module: Compile, kernel: Kernel) -> bool:
    def compiled(function: Callable[..., Any], specs: list[Spec]) -> Callable[..., Sequence[Any]]:
        return compile_module(ir.serialize(as_module(function, specs, [])))

    swapped, small = functools.partial(_replacement, kernel, call), _shrunk(call, operands)
    try:
        compiled(swapped, operands)
        got, wanted = (
            jax.device_get(compiled(function, small)(*_samples(small, call.scale)))
            for function in (swapped, functools.partial(in_blocks, call))
        )
        fault = None if all(map(_agrees, got, wanted)) else "its results differ from plain attention's"
    except Exception as error:
        fault = f"{type(error).__name__}: {str(error)[:300]}"
    if fault:
        warnings.warn(f"{name} on a query of shape {call.query} runs without cuDNN's kernel: {fault}", stacklevel=1)
    return fault is None


def _shrunk(call: Call, operands: list[Spec]) -> list[Spec]:
    """Return the operands of a like call on two rows, two groups of heads and a few hundred positions at most."""

    def length(size: int) -> int:
        return min(size, 2 * _TILE + size % _TILE)

    def shrink(position: int, spec: Spec) -> Spec:
        batch, heads, rows, width = (1, 1, 1, 1, *spec.shape)[-4:]
        heads = max(heads * min(call.key[1], 2) // call.key[1], 1)
        shape = min(batch, 2), heads, length(rows), length(width) if call.has_mask and position == 3 else width
        return Spec(shape, spec.dtype)

    return [shrink(*pair) for pair in enumerate(operands)]


def _samples(specs: list[Spec], scale: float) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    samples = [rng.standard_normal(spec.shape, np.float32) for spec in specs]
    samples[0] /= max(abs(scale) * specs[0].shape[-1] ** 0.5, 1e-3)  # scores of size 1, whatever the scale
    for sample, spec in zip(samples, specs, strict=True):
        if spec.dtype == bool:
            sample[...] = sample > 0
            if sample.shape[-2] > 1:
                sample[..., 0, :] = 0  # a query that sees no key
    return [sample.astype(spec.dtype) for sample, spec in zip(samples, specs, strict=True)]


def _agrees(got: Any, wanted: Any) -> bool:
    got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
    return bool(np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted))
