"""Replaces the `trainhlo.attention` composites by a flash kernel such as cuDNN's, which never stores the scores.

Each distinct call is first run both ways on the device. One that the kernel rejects or gets wrong keeps its
decomposition, with a warning.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainhlo.hlo import excerpt, ir
from trainhlo.hlo.splice import Splicer, as_module, specs_of
from trainhlo.passes.kernels import python_attributes

FORWARD, BACKWARD = "trainhlo.attention", "trainhlo.attention_backward"
_TOLERANCE = 0.03  # as `verify` allows a step in half precision

# Takes the arguments of `jax.nn.dot_product_attention`.
Kernel = Callable[..., jax.Array]
Compile = Callable[[bytes], Callable[..., Sequence[Any]]]


def use_attention_kernel(module: ir.Module, kernel: Kernel, compile_module: Compile) -> ir.Module:
    """Replace the attention composites that suit a flash kernel by `kernel`. `compile_module` runs the trials."""
    splicer, is_sound = Splicer(module), {}
    for op in filter(_suits_the_kernel, ir.walk(module)):
        key = ir.callee(op)
        if key not in is_sound:
            is_sound[key] = _try_kernel(op, ir.functions(module), compile_module, kernel)
        if is_sound[key]:
            splicer.replace(op, _replacement(op, kernel), key)
    ir.run_passes(module, "symbol-dce")
    return module


def _is_backward(op: ir.Op) -> bool:
    return op.attributes["name"].value == BACKWARD


def _output(op: ir.Op) -> ir.Value:
    """Return attention's result, or its gradient. Under autocast the operands may have a wider dtype than that."""
    return op.operands[len(op.operands) - 1] if _is_backward(op) else op.results[0]


def _suits_the_kernel(op: ir.Op) -> bool:
    """Rule out dropout, whose draws are the step's own, and an additive mask, which may hold anything."""
    if op.name != "stablehlo.composite" or op.attributes["name"].value not in (FORWARD, BACKWARD):
        return False
    attributes, operands = python_attributes(op), specs_of(op.operands)
    if attributes.get("dropout_p") != 0 or len(operands) != 3 + bool(attributes.get("mask")) + _is_backward(op):
        return False
    return (
        ir.shape_and_dtype(_output(op).type)[1] in ("float16", "bfloat16")
        and all(each.ndim == 4 and each.size and len(each) == len(operands[0]) for each in operands[:3])
        and (not attributes.get("mask") or operands[3].dtype == bool)
    )


def _replacement(op: ir.Op, kernel: Kernel) -> Callable[..., Sequence[jax.Array]]:
    attributes, is_backward = python_attributes(op), _is_backward(op)
    dtype = specs_of([_output(op)])[0].dtype

    def replacement(*operands: jax.Array) -> Sequence[jax.Array]:
        mask = operands[3] if attributes["mask"] else None
        attend = functools.partial(_attend, kernel, dtype, attributes["scale"], attributes["is_causal"], mask)
        # The forward takes the training form too, so that XLA finds the backward's copy of it equal, and drops that.
        output, pull_back = jax.vjp(attend, *operands[:3])
        if not is_backward:
            return [output]
        gradients = pull_back(operands[-1])
        return [gradients[position] for position in attributes["grad_operands"]]

    return replacement


def _attend(
    kernel: Kernel, dtype: Any, scale: float, is_causal: bool, mask: jax.Array | None, *qkv: jax.Array
) -> jax.Array:
    heads_last = [each.astype(dtype).swapaxes(1, 2) for each in qkv]
    if mask is None:
        return kernel(*heads_last, scale=scale, is_causal=is_causal).swapaxes(1, 2)
    mask = jnp.broadcast_to(mask, np.broadcast_shapes(mask.shape, (1, 1, qkv[0].shape[2], qkv[1].shape[2])))
    # PyTorch gives zeros for a query that may see no key.
    sees_any = mask.any(-1, keepdims=True)
    output = kernel(*heads_last, mask=mask | ~sees_any, scale=scale, is_causal=is_causal).swapaxes(1, 2)
    return jnp.where(sees_any, output, jnp.zeros((), dtype))


def _try_kernel(op: ir.Op, functions: dict[str, ir.Op], compile_module: Compile, kernel: Kernel) -> bool:
    decomposition = functions[ir.callee(op) or ""]
    *ops, returned = ir.operations(decomposition)
    plain = excerpt.cut(ops, list(returned.operands), functions)
    arguments = list(ir.body(decomposition).arguments)
    samples = _samples(specs_of(arguments), python_attributes(op)["scale"])
    try:
        swapped = as_module(_replacement(op, kernel), specs_of(arguments), specs_of(op.results))
        got = jax.device_get(compile_module(ir.serialize(swapped))(*samples))
        wanted = compile_module(plain.module)(*(samples[arguments.index(value)] for value in plain.inputs))
        fault = None if all(map(_agrees, got, wanted)) else "its results differ from the decomposition's"
    except Exception as error:
        fault = f"{type(error).__name__}: {str(error)[:300]}"
    if fault:
        query = ir.shape_and_dtype(op.operands[0].type)[0]
        name = op.attributes["name"].value
        warnings.warn(f"{name} on a query of shape {query} runs without cuDNN's kernel: {fault}", stacklevel=1)
    return fault is None


def _samples(specs: list[jax.ShapeDtypeStruct], scale: float) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    samples = [rng.standard_normal(spec.shape, np.float32) for spec in specs]
    samples[0] /= max(abs(scale) * specs[0].shape[-1] ** 0.5, 1e-3)  # scores of size 1, whatever the scale
    for sample, spec in zip(samples, specs, strict=True):
        if spec.dtype == bool:
            sample[...] = sample > 0
            if sample.ndim > 1 and sample.shape[-2] > 1:
                sample[..., 0, :] = 0  # a query that sees no key
    return [sample.astype(spec.dtype) for sample, spec in zip(samples, specs, strict=True)]


def _agrees(got: Any, wanted: Any) -> bool:
    got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
    return bool(np.linalg.norm(got - wanted) <= _TOLERANCE * np.linalg.norm(wanted))
