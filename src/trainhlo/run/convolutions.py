"""Convolutions as slices, matrix products and multiplications, for the forms that a back end runs badly.

A gradient is a convolution too. That of the input has a dilated input if the layer has a stride; that of the weight
has a large kernel and a small result. The "taps" are the positions of whichever of these two is smaller.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.artifact import mlir
from trainhlo.artifact.convolution import Axis, Convolution
from trainhlo.run.splice import Splicer

# Takes x [group, in, *space, batch] and w [group, out, in, *kernel]; returns [group, out, *space, batch].
Form = Callable[[Convolution, jax.Array, jax.Array], jax.Array]


def rewrite_convolutions(module: mlir.Module, choose: Callable[[Convolution], Form | None]) -> bool:
    """Replaces each convolution for which `choose` gives a form. Says whether there was one."""
    splicer, changed = Splicer(module), False
    for op in mlir.walk(module):
        if op.name != "stablehlo.convolution" or any(0 in value.type.shape for value in (*op.operands, op.result)):
            continue
        lhs = op.operands[0]
        conv, rhs = _absorb_reversal(Convolution.of(op), op.operands[1])
        if form := choose(conv):
            splicer.replace(op, functools.partial(apply, form, conv), (form, conv), [lhs, rhs])
            changed = True
    return changed


def _absorb_reversal(conv: Convolution, rhs: mlir.Value) -> tuple[Convolution, mlir.Value]:
    """Taking the taps in the other order costs nothing, and saves a copy of the weights."""
    if mlir.producer(rhs) != "stablehlo.reverse":
        return conv, rhs
    flipped, spatial = mlir.ints(rhs.owner.attributes["dimensions"]), conv.rhs_order[2:]
    if not set(flipped) <= set(spatial):
        return conv, rhs
    axes = tuple(
        dataclasses.replace(axis, reversed=axis.reversed != (dimension in flipped))
        for axis, dimension in zip(conv.axes, spatial, strict=True)
    )
    return dataclasses.replace(conv, axes=axes), rhs.owner.operands[0]


def apply(form: Form, conv: Convolution, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    # Sums of 16-bit floats would round at every tap.
    dtype = "float32" if conv.dtype in ("float16", "bfloat16") else conv.dtype
    x, w = lhs.astype(dtype).transpose(conv.lhs_order), rhs.astype(dtype).transpose(conv.rhs_order)
    space = x.shape[2:]
    if conv.batch_groups > 1:
        x = x.reshape(conv.groups, conv.batch, conv.in_features, *space)
    else:
        x = x.reshape(conv.batch, conv.groups, conv.in_features, *space).swapaxes(0, 1)
    y = form(conv, jnp.moveaxis(x, 1, -1), w.reshape(conv.groups, conv.out_features, *w.shape[1:]))
    y = jnp.moveaxis(y.reshape(-1, *y.shape[2:]), -1, 0)
    return y.transpose(np.argsort(conv.out_order)).astype(conv.dtype)


def _live(axis: Axis, dimension: int) -> range:
    """The outputs (dimension 0) or kernel positions (1) that meet the input at all; one if none does."""
    found = np.flatnonzero((axis.reads() >= 0).any(axis=1 - dimension))
    return range(found[0], found[-1] + 1) if found.size else range(1)


def _kernel_taps(conv: Convolution, w: jax.Array) -> tuple[list[tuple[int, ...]], jax.Array]:
    """The kernel positions that matter, and their weights as [group, out, in, tap]."""
    positions = []
    for i, axis in enumerate(conv.axes):
        live = _live(axis, 1)
        start = axis.kernel - live.stop if axis.reversed else live.start
        w = lax.slice_in_dim(w, start, start + len(live), axis=3 + i)
        positions.append(live[::-1] if axis.reversed else live)
    return list(itertools.product(*positions)), w.reshape(*w.shape[:3], -1)


def _windows(
    conv: Convolution, x: jax.Array, taps: list[tuple[int, ...]], first: int, of_outputs: bool
) -> list[jax.Array]:
    """For each tap, what it reads from `x`, whose spatial dimensions start at `first`."""
    padding = [(0, 0, 0)] * x.ndim
    for i, axis in enumerate(conv.axes):
        needed = (axis.out - 1) * axis.stride + (axis.kernel - 1) * axis.kernel_dilation
        padding[first + i] = (
            axis.low,
            needed - axis.low - (axis.size - 1) * axis.input_dilation,
            axis.input_dilation - 1,
        )
    x = lax.pad(x, jnp.zeros((), x.dtype), padding)
    windows = []
    for tap in taps:
        start, stop, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
        for i, (axis, position) in enumerate(zip(conv.axes, tap, strict=True), first):
            along = [(axis.kernel_dilation, axis.kernel), (axis.stride, axis.out)]
            (tap_step, _), (steps[i], count) = along[::-1] if of_outputs else along
            start[i] = position * tap_step
            stop[i] = start[i] + (count - 1) * steps[i] + 1
        windows.append(lax.slice(x, start, stop, steps))
    return windows


def _output_taps(conv: Convolution, w: jax.Array) -> tuple[list[tuple[int, ...]], jax.Array]:
    flipped = [3 + i for i, axis in enumerate(conv.axes) if axis.reversed]
    return list(itertools.product(*(_live(axis, 0) for axis in conv.axes))), lax.rev(w, flipped)


def _place_outputs(conv: Convolution, y: jax.Array) -> jax.Array:
    """From [group, out, batch, tap] to the whole result, with zeros for the outputs that read only padding."""
    live = [_live(axis, 0) for axis in conv.axes]
    padding = [(span.start, axis.out - span.stop) for span, axis in zip(live, conv.axes, strict=True)]
    return jnp.moveaxis(jnp.pad(y.reshape(*y.shape[:3], *map(len, live)), [(0, 0)] * 3 + padding), 2, -1)


def _product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product for each group; with one group a plain one, which back ends run better."""
    if len(a) == 1:
        return jnp.einsum(subscripts.replace("g", ""), a[0], b[0], precision="highest")[None]
    return jnp.einsum(subscripts, a, b, precision="highest")


def gather_product(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Stacks what each kernel position reads, and multiplies once. Leaves a layer's weights in their layout."""
    taps, w = _kernel_taps(conv, w)
    patches = jnp.stack(_windows(conv, x, taps, 2, of_outputs=False), 2)
    w = w.reshape(*w.shape[:2], -1)
    y = _product("goi,gip->gop", w, patches.reshape(conv.groups, w.shape[2], -1))
    return y.reshape(*y.shape[:2], *patches.shape[3:])


def scatter_product(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiplies once, then adds each kernel position's share into place. For input gradients: the stride must be 1."""
    taps, w = _kernel_taps(conv, w.swapaxes(1, 2))
    rows = x.reshape(*x.shape[:2], -1).swapaxes(1, 2)
    shares = _product("gpi,gio->gpo", rows, w.reshape(*w.shape[:2], -1)).swapaxes(1, 2)
    shares = shares.reshape(conv.groups, conv.out_features, len(taps), *x.shape[2:])
    return functools.reduce(operator.add, (_scatter(conv, shares[:, :, i], tap, 2) for i, tap in enumerate(taps)))


def _scatter(conv: Convolution, share: jax.Array, tap: tuple[int, ...], first: int) -> jax.Array:
    padding = [(0, 0, 0)] * share.ndim
    for i, (axis, position) in enumerate(zip(conv.axes, tap, strict=True), first):
        low = axis.low - position * axis.kernel_dilation
        padding[i] = low, axis.out - low - (axis.size - 1) * axis.input_dilation - 1, axis.input_dilation - 1
    return lax.pad(share, jnp.zeros((), share.dtype), padding)


def weight_product(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Stacks what each output position reads, and multiplies once. For weight gradients."""
    taps, w = _output_taps(conv, w)
    patches = jnp.stack(_windows(conv, x.swapaxes(1, -1), taps, 2, of_outputs=True), 2)
    w = jnp.moveaxis(w, 2, -1).reshape(*w.shape[:2], -1)
    y = _product("goi,gpi->gop", w, patches.reshape(conv.groups, -1, w.shape[2]))
    return _place_outputs(conv, y.reshape(*y.shape[:2], conv.batch, len(taps)))


def _groups_last(x: jax.Array) -> jax.Array:
    """From [group, feature, *space, batch] to [batch, *space, feature, group], which vectorizes over the groups."""
    return x.transpose(x.ndim - 1, *range(2, x.ndim - 1), 1, 0)


def depthwise_sum(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiplies and adds tap by tap. For groups with one input feature."""
    taps, w = _kernel_taps(conv, w)
    w = w.transpose(3, 2, 1, 0)
    windows = _windows(conv, _groups_last(x), taps, 1, of_outputs=False)
    terms = (window[..., i : i + 1, :] * w[t, i] for t, window in enumerate(windows) for i in range(conv.in_features))
    y = functools.reduce(operator.add, terms)
    return y.transpose(y.ndim - 1, y.ndim - 2, *range(1, y.ndim - 2), 0)


def depthwise_weight_sum(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Gathers what each output position reads, multiplies and sums. For the weight gradient of `depthwise_sum`."""
    taps, w = _output_taps(conv, w)
    # One gather compiles much faster than a slice and a sum for each tap. Row 0 stands for padding.
    rows = np.arange(1, 1 + math.prod(x.shape[2:-1]), dtype=np.int32).reshape(x.shape[2:-1])
    rows = np.pad(rows, [(0, 1)] * rows.ndim)
    reads = [axis.reads() for axis in conv.axes]
    table = np.stack([rows[np.ix_(*(read[i] for read, i in zip(reads, tap, strict=True)))].ravel() for tap in taps])
    x = x.reshape(*x.shape[:2], -1, conv.batch).transpose(2, 1, 3, 0)
    patches = jnp.take(jnp.pad(x, [(1, 0), (0, 0), (0, 0), (0, 0)]), table, 0, mode="clip")
    w = w.reshape(*w.shape[:3], -1).transpose(3, 2, 1, 0)
    y = (patches[..., None, :] * w[:, :, None]).sum((1, 2))  # over the kernel's positions and the input features
    return _place_outputs(conv, y.transpose(3, 2, 1, 0))
