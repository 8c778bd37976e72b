"""Rewrites convolutions as slices, matmuls and multiplications, where a back end runs those faster.

Each such rewrite is a *form*. A form is right for every convolution unless it says otherwise, and is fast when channels
are last.

Gradients are convolutions too. The input's gradient has a dilated input if the layer has a stride. The weight's has a
large kernel and a small result. The *taps* are the positions of the kernel or, for a weight's gradient, of the result:
a form does some work for each.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from trainhlo.hlo import ir
from trainhlo.hlo.conv_attributes import Axis, Convolution
from trainhlo.passes.splice import Splicer

# Takes x [batch, *space, group, in] and w [group, out, in, *kernel]; returns [batch, *space, group, out].
Form = Callable[[Convolution, jax.Array, jax.Array], jax.Array]
Tap = tuple[int, ...]
Patches = Callable[[Sequence[Axis], jax.Array, list[Tap]], jax.Array]

MAX_TAPS = 64  # each tap is an op or two to compile
_TAPS_IN_A_LOOP = 16
_LARGEST_CONSTANT = 1 << 20  # a larger table of positions is built at each step, as it would slow the compiler


class Taps(NamedTuple):
    """The sizes that decide which form, if any, is faster than a back end's own convolution."""

    is_weight_gradient: bool
    positions: int
    channels: int  # that each position reads, in one group
    patch_bytes: int  # of all that the positions of one group read


def taps_of(conv: Convolution) -> Taps:
    outputs, kernel = (math.prod(getattr(axis, size) for axis in conv.axes) for size in ("out", "kernel"))
    patch_bytes = 4 * conv.batch * conv.in_features * outputs * kernel
    if outputs <= MAX_TAPS and (conv.is_weight_gradient or kernel > MAX_TAPS):
        return Taps(True, outputs, conv.batch, patch_bytes)
    return Taps(False, kernel, conv.in_features, patch_bytes)


def matmul_form(conv: Convolution) -> Form:
    """Choose among the forms that consist of one matmul."""
    if taps_of(conv).is_weight_gradient:
        return weight_product
    is_input_gradient = all((axis.reversed or axis.kernel == 1) and axis.stride == 1 for axis in conv.axes)
    return scatter_product if is_input_gradient else gather_product


def rewrite_convolutions(
    module: ir.Module, choose: Callable[[Convolution], Form | None], *, fenced: bool = False
) -> ir.Module:
    """Replace each convolution for which `choose` returns a form. Each runner has its own `choose`.

    With `fenced`, barriers keep the compiler from moving ops into or out of the form.
    """
    splicer = Splicer(module)
    for op in ir.walk(module):
        if op.name != "stablehlo.convolution" or any(0 in value.type.shape for value in (*op.operands, op.result)):
            continue
        lhs = op.operands[0]
        conv, rhs = _absorb_reversal(Convolution.of(op), op.operands[1])
        if form := choose(conv):
            splicer.replace(
                op, functools.partial(_apply_fenced if fenced else apply, form, conv), (form, conv), [lhs, rhs]
            )
    return module


def _absorb_reversal(conv: Convolution, rhs: ir.Value) -> tuple[Convolution, ir.Value]:
    """Fold a `reverse` of the kernel into the order of the taps, which saves a copy of the weights."""
    if ir.producer(rhs) != "stablehlo.reverse":
        return conv, rhs
    flipped, spatial = ir.ints(rhs.owner.attributes["dimensions"]), conv.rhs_order[2:]
    if not set(flipped) <= set(spatial):
        return conv, rhs
    axes = tuple(
        dataclasses.replace(axis, reversed=axis.reversed != (dimension in flipped))
        for axis, dimension in zip(conv.axes, spatial, strict=True)
    )
    return dataclasses.replace(conv, axes=axes), rhs.owner.operands[0]


def apply(form: Form, conv: Convolution, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Compute a convolution by a form, converting from and to the op's own layout and dtype."""
    # Sums of 16-bit floats would round at every tap.
    dtype = "float32" if conv.dtype in ("float16", "bfloat16") else conv.dtype
    batch, feature, *space = conv.lhs_order
    x, w = lhs.astype(dtype).transpose(batch, *space, feature), rhs.astype(dtype).transpose(conv.rhs_order)
    if conv.batch_groups > 1:
        x = jnp.moveaxis(x.reshape(conv.groups, conv.batch, *x.shape[1:]), 0, -2)
    else:
        x = x.reshape(*x.shape[:-1], conv.groups, conv.in_features)
    y = form(conv, x, w.reshape(conv.groups, conv.out_features, *w.shape[1:]))
    batch, feature, *space = conv.out_order
    return y.reshape(*y.shape[:-2], -1).transpose(np.argsort([batch, *space, feature])).astype(conv.dtype)


def _apply_fenced(form: Form, conv: Convolution, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return lax.optimization_barrier(apply(form, conv, lax.optimization_barrier(lhs), lax.optimization_barrier(rhs)))


def _live(axis: Axis, dimension: int) -> range:
    """Return the outputs (dimension 0) or kernel positions (1) that read more than padding; at least one."""
    positions = np.flatnonzero((axis.reads() >= 0).any(axis=1 - dimension))
    return range(positions[0], positions[-1] + 1) if positions.size else range(1)


def _kernel_taps(conv: Convolution, w: jax.Array) -> tuple[list[Tap], jax.Array]:
    """Return the kernel positions that read more than padding, and their weights as [group, out, in, tap]."""
    positions = []
    for i, axis in enumerate(conv.axes):
        live = _live(axis, 1)
        start = axis.kernel - live.stop if axis.reversed else live.start
        w = lax.slice_in_dim(w, start, start + len(live), axis=3 + i)
        positions.append(live[::-1] if axis.reversed else live)
    return list(itertools.product(*positions)), w.reshape(*w.shape[:3], -1)


def _pad(x: jax.Array, spatial: Iterable[tuple[int, int, int]]) -> jax.Array:
    padding = [(0, 0, 0), *spatial]
    return lax.pad(x, jnp.zeros((), x.dtype), padding + [(0, 0, 0)] * (x.ndim - len(padding)))


def _padded(axes: Sequence[Axis], x: jax.Array, taps: list[Tap]) -> jax.Array:
    """Pad and dilate `x`, whose spatial dimensions follow its first, to all that the windows read."""
    padding = []
    for axis in axes:
        needed = (axis.out - 1) * axis.stride + (axis.kernel - 1) * axis.kernel_dilation
        padding.append((axis.low, needed - axis.low - (axis.size - 1) * axis.input_dilation, axis.input_dilation - 1))
    x = _pad(x, padding)
    return lax.optimization_barrier(x) if len(taps) > 1 else x  # or each tap would compute its input anew


def _window(axes: Sequence[Axis], tap: Tap) -> tuple[slice, ...]:
    starts = (position * axis.kernel_dilation for axis, position in zip(axes, tap, strict=True))
    return tuple(slice(s, s + (a.out - 1) * a.stride + 1, a.stride) for s, a in zip(starts, axes, strict=True))


def _read(axes: Sequence[Axis], padded: jax.Array, tap: Tap) -> jax.Array:
    for i, span in enumerate(_window(axes, tap), 1):
        padded = lax.slice_in_dim(padded, span.start, span.stop, span.step, i)
    return padded


def _gather(axes: Sequence[Axis], x: jax.Array, taps: list[Tap]) -> jax.Array:
    """Return what each tap reads, as [batch, position, tap, channel]. One gather is faster than many slices."""
    x = _padded(axes, x, taps)
    batch, *space, groups, features = x.shape
    if len(taps) == 1:
        return _read(axes, x, taps[0]).reshape(batch, -1, 1, groups * features)
    arrays: Any = np if math.prod(space) * len(taps) <= _LARGEST_CONSTANT else jnp
    rows = arrays.arange(math.prod(space), dtype=np.int32).reshape(space)
    table = arrays.stack([rows[_window(axes, tap)].ravel() for tap in taps], -1)
    return x.reshape(batch, rows.size, -1).at[:, table].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply matrices group by group. One group gets a plain matmul, which back ends run better."""
    in_a, in_b, in_result = (term.index("g") for term in subscripts.replace("->", ",").split(","))
    if a.shape[in_a] > 1:
        return jnp.einsum(subscripts, a, b, precision="highest")
    result = jnp.einsum(subscripts.replace("g", ""), a.squeeze(in_a), b.squeeze(in_b), precision="highest")
    return jnp.expand_dims(result, in_result)


def _patches(axes: Sequence[Axis], x: jax.Array, taps: list[Tap]) -> jax.Array:
    """Return the windows as [position, group, in and tap]. A layer and its weight's gradient share them."""
    return _gather(axes, x, taps).swapaxes(2, 3).reshape(-1, x.shape[-2], x.shape[-1] * len(taps))


def _sliced_patches(axes: Sequence[Axis], x: jax.Array, taps: list[Tap]) -> jax.Array:
    padded = _padded(axes, x, [])
    return jnp.stack([_read(axes, padded, tap) for tap in taps], -1).reshape(-1, x.shape[-2], x.shape[-1] * len(taps))


def sliced_product(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Stack a slice for each tap, and multiply once. It needs no gather, which a young compiler may lack."""
    outputs, kernel = (math.prod(getattr(axis, size) for axis in conv.axes) for size in ("out", "kernel"))
    return (weight_product if outputs < kernel else gather_product)(conv, x, w, _sliced_patches)


def gather_product(conv: Convolution, x: jax.Array, w: jax.Array, patches_of: Patches = _patches) -> jax.Array:
    """Stack what each kernel position reads, and multiply once. The weights keep their layout."""
    taps, w = _kernel_taps(conv, w)
    y = _matmul("pgi,goi->pgo", patches_of(conv.axes, x, taps), w.reshape(*w.shape[:2], -1))
    return y.reshape(conv.batch, *(axis.out for axis in conv.axes), *y.shape[1:])


def depthwise_sum(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiply and add tap by tap. This suits groups with one input feature."""
    taps, w = _kernel_taps(conv, w)
    w = lax.optimization_barrier(w.transpose(3, 2, 0, 1))
    x = _padded(conv.axes, x, taps)
    windows = enumerate(_read(conv.axes, x, tap) for tap in taps)
    y = _total(window[..., i : i + 1] * w[t, i] for t, window in windows for i in range(conv.in_features))
    return lax.optimization_barrier(y)


def scatter_product(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiply once, then add each tap's share into place. For input gradients: the stride must be 1."""
    taps, w = _kernel_taps(conv, w.swapaxes(1, 2))
    shares = _matmul("pgi,gio->pgo", x.reshape(-1, *x.shape[-2:]), w.reshape(*w.shape[:2], -1))
    shares = shares.reshape(*x.shape[:-1], conv.out_features, len(taps))
    y = _total(_scatter(conv, shares[..., t], tap) for t, tap in enumerate(taps))
    return lax.optimization_barrier(y) if len(taps) > 1 else y


def _scatter(conv: Convolution, share: jax.Array, tap: Tap) -> jax.Array:
    padding = []
    for axis, position in zip(conv.axes, tap, strict=True):
        low = axis.low - position * axis.kernel_dilation
        padding.append((low, axis.out - low - (axis.size - 1) * axis.input_dilation - 1, axis.input_dilation - 1))
    return _pad(share, padding)


def group_by_group(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Loop over the groups with plain convolutions. It has no op for each tap, so it suits large kernels."""
    rank = len(conv.axes)
    channels_last = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(channels_last, tuple(range(rank + 2)), channels_last)
    strides, dilations = [axis.stride for axis in conv.axes], [axis.kernel_dilation for axis in conv.axes]

    def convolve(group: tuple[jax.Array, jax.Array]) -> jax.Array:
        return lax.conv_general_dilated(*group, strides, "VALID", None, dilations, numbers, precision="highest")

    w = lax.rev(w, [3 + i for i, axis in enumerate(conv.axes) if axis.reversed])
    return jnp.moveaxis(lax.map(convolve, (jnp.moveaxis(_padded(conv.axes, x, []), -2, 0), w)), 0, -2)


def _as_layer(conv: Convolution, x: jax.Array, w: jax.Array) -> tuple[list[Axis], list[Tap], jax.Array, jax.Array]:
    """Restate a weight's gradient in its layer's terms: the axes, taps, input and gradient of the output."""
    axes = [
        dataclasses.replace(a, kernel=a.out, out=a.kernel, stride=a.kernel_dilation, kernel_dilation=a.stride)
        for a in conv.axes
    ]
    grad = lax.rev(w, [3 + i for i, axis in enumerate(conv.axes) if axis.reversed])
    taps = list(itertools.product(*(_live(axis, 0) for axis in conv.axes)))
    return axes, taps, x.swapaxes(0, -1), jnp.moveaxis(grad, (0, 1), (-2, -1))


def _place_outputs(conv: Convolution, y: jax.Array) -> jax.Array:
    """Arrange [group, out, batch, tap] as the whole result, with zeros where only padding is read."""
    live = [_live(axis, 0) for axis in conv.axes]
    padding = [(span.start, axis.out - span.stop) for span, axis in zip(live, conv.axes, strict=True)]
    return jnp.moveaxis(jnp.pad(y.reshape(*y.shape[:3], *map(len, live)), [(0, 0)] * 3 + padding), (0, 1), (-2, -1))


def weight_product(conv: Convolution, x: jax.Array, w: jax.Array, patches_of: Patches = _patches) -> jax.Array:
    """Stack what each output position reads, and multiply once. This suits a weight's gradient."""
    axes, taps, x, grad = _as_layer(conv, x, w)
    patches, grad = patches_of(axes, x, taps), grad.reshape(-1, *grad.shape[-2:])
    if len(patches) >= patches.shape[2] > conv.out_features:  # a long sum is faster with its wide operand on the left
        y = lax.optimization_barrier(_matmul("pgi,pgo->gio", patches, grad)).swapaxes(1, 2)
    else:
        y = _matmul("pgo,pgi->goi", grad, patches)
    return _place_outputs(conv, y.reshape(*y.shape[:2], conv.batch, len(taps)))


def _slide(axes: Sequence[Axis], x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiply and add in a loop over pieces of the kernel's rows. Both are [batch, *space, ...], and broadcast."""
    x, rank = _padded(axes, x, []), len(axes)
    kernel = lax.rev(kernel, [i for i, axis in enumerate(axes, 1) if axis.reversed])

    def part(whole: jax.Array, starts: Sequence[Any], sizes: Sequence[int]) -> jax.Array:
        starts = [np.int32(0), *starts, *[np.int32(0)] * (whole.ndim - rank - 1)]
        shape = len(whole), *sizes, *whole.shape[rank + 1 :]
        return lax.dynamic_slice(whole, starts, shape, allow_negative_indices=False)

    def add_piece(taps: int, total: jax.Array, at: jax.Array) -> tuple[jax.Array, None]:
        sizes = *[1] * (rank - 1), taps
        spans = [(a.out - 1) * a.stride + (n - 1) * a.kernel_dilation + 1 for a, n in zip(axes, sizes, strict=True)]
        seen = part(x, [at[i] * axis.kernel_dilation for i, axis in enumerate(axes)], spans)
        weights = jnp.split(part(kernel, list(at), sizes), taps, rank)
        return _total([total, *(_read(axes, seen, (*[0] * (rank - 1), i)) * w for i, w in enumerate(weights))]), None

    rest = np.broadcast_shapes(x.shape[rank + 1 :], kernel.shape[rank + 1 :])
    total = jnp.zeros((len(x), *(axis.out for axis in axes), *rest), x.dtype)
    length = axes[-1].kernel
    pieces = np.array_split(range(length), math.ceil(length / _TAPS_IN_A_LOOP))
    for taps, alike in itertools.groupby(pieces, len):
        starts = itertools.product(*(range(axis.kernel) for axis in axes[:-1]), [piece[0] for piece in alike])
        total, _ = lax.scan(functools.partial(add_piece, taps), total, np.array(list(starts), np.int32))
    return total


def depthwise_loop(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Compute `depthwise_sum` in a loop, for large kernels. At 13x13, XLA's own takes over 30 times as long."""
    kernel = jnp.moveaxis(w, (0, 1, 2), (-3, -1, -2))[None]
    return _slide(conv.axes, x[..., None], kernel).sum(-2)


def depthwise_weight_loop(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    """Slide each example's gradient over its input, and sum. For the weights of a depthwise layer.

    It holds no patches, which would take 225 MiB for one layer of ConvNeXt.
    """
    grad = jnp.moveaxis(w, (2, 0, 1), (0, -2, -1))[..., None]
    return jnp.moveaxis(_slide(conv.axes, x.swapaxes(0, -1)[..., None, :], grad).sum(0), -1, 0)
