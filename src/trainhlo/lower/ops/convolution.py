"""Convolutions. The forward op and both gradients are each one `stablehlo.convolution`."""

from dataclasses import dataclass
from typing import Any

from jax import lax

from trainhlo.lower.ops.arrays import Array, Ints, Out, along, aten, cast, pad_last, widen, zeros
from trainhlo.lower.ops.registry import lowering


@dataclass(frozen=True)
class _Geometry:
    """A convolution from a large map to a small one. A transposed convolution runs it the other way."""

    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int

    @staticmethod
    def of(weight: Array, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> "_Geometry":
        rank = weight.ndim - 2
        stride, padding, dilation = (tuple(v) * (rank // len(v)) for v in (stride, padding, dilation))
        return _Geometry(stride, padding, dilation, groups)

    def down(self, large: Array, weight: Array, shape: Ints) -> Array:
        return _convolve(
            large, weight, shape, self.stride, self.padding, self.dilation, (0, 1), feature_group_count=self.groups
        )

    def up(self, small: Array, weight: Array, shape: Ints) -> Array:
        kernel, spatial = weight.shape[2:], tuple(range(2, weight.ndim))
        grouped = weight.reshape(self.groups, -1, weight.shape[1], *kernel)
        swapped = lax.transpose(grouped, (0, 2, 1, *range(3, grouped.ndim))).reshape(shape[1], -1, *kernel)
        low = [d * (k - 1) - p for d, k, p in zip(self.dilation, kernel, self.padding, strict=True)]
        high = [
            size + p - (n - 1) * s - 1
            for size, p, n, s in zip(shape[2:], self.padding, small.shape[2:], self.stride, strict=True)
        ]
        result = _in_own_dtype(
            small,
            lax.rev(swapped, spatial),
            (1,) * len(kernel),
            [(max(a, 0), max(b, 0)) for a, b in zip(low, high, strict=True)],
            self.stride,
            self.dilation,
            feature_group_count=self.groups,
        )
        return pad_last(result, [(min(a, 0), min(b, 0), 0) for a, b in zip(low, high, strict=True)])

    def weight_gradient(self, large: Array, small: Array, shape: Ints) -> Array:
        # The batch is what gets summed over, so it takes the place of the channels.
        return _convolve(
            large, small, shape, self.dilation, self.padding, self.stride, (1, 0), batch_group_count=self.groups
        )


def _in_own_dtype(x: Array, kernel: Array, *geometry: Any, **options: Any) -> Array:
    """Convolve in the operands' dtype, which StableHLO gives the result too. A bias comes after that rounding."""
    # A device that rounds the operands to bfloat16 loses nothing on those that were bfloat16.
    options["precision"] = lax.Precision.DEFAULT if x.dtype.name == "bfloat16" else None
    return lax.conv_general_dilated(x, cast(kernel, x.dtype), *geometry, **options)


def _convolve(
    x: Array, kernel: Array, shape: Ints, stride: Ints, low: Ints, dilation: Ints, leading: Ints, **groups: Any
) -> Array:
    """Convolve to exactly this shape, by padding or cropping the far side of `x`."""
    high = [
        (size - 1) * s + (k - 1) * d + 1 - n - p
        for size, s, k, d, n, p in zip(shape[2:], stride, kernel.shape[2:], dilation, x.shape[2:], low, strict=True)
    ]
    # Keep the padding symmetric where that changes nothing: vendor kernels prefer it.
    high = [p if 0 <= p - h < s else h for p, h, s in zip(low, high, stride, strict=True)]
    if any(n + h <= 0 for n, h in zip(x.shape[2:], high, strict=True)):
        return lax.full(tuple(shape), 0, x.dtype)  # only padding is read
    layout = (*leading, *range(2, x.ndim))
    return _in_own_dtype(
        pad_last(x, [(0, min(h, 0), 0) for h in high]),
        kernel,
        stride,
        [(p, max(h, 0)) for p, h in zip(low, high, strict=True)],
        rhs_dilation=dilation,
        dimension_numbers=lax.ConvDimensionNumbers(layout, layout, layout),
        **groups,
    )


@lowering(aten.convolution, aten._convolution)
def convolution(
    out: Out,
    x: Array,
    weight: Array,
    bias: Array,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *backend_flags: bool,
) -> Array:
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    result = (geometry.up if transposed else geometry.down)(x, weight, out.shape)
    return result if bias is None else lax.add(result, along(cast(bias, result.dtype), 1, result.ndim))


@lowering(aten.convolution_backward)
def convolution_backward(
    out: Out,
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: tuple[bool, bool, bool],
) -> tuple[Array, ...]:
    if not grad.size or not x.size:
        return tuple(None if like is None else zeros(like) for like in out)
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    large, small = (grad, x) if transposed else (x, grad)
    return (
        (geometry.down if transposed else geometry.up)(grad, weight, x.shape) if wanted[0] else None,
        geometry.weight_gradient(large, small, weight.shape) if wanted[1] else None,
        lax.reduce_sum(widen(grad), (0, *range(2, grad.ndim))) if wanted[2] else None,
    )
