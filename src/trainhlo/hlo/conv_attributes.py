"""Reads the attributes and shapes of a `stablehlo.convolution` into plain Python values."""

import math
from dataclasses import dataclass

import numpy as np

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo


@dataclass(frozen=True)
class Axis:
    """The sizes and the window of a convolution along one spatial dimension."""

    size: int
    kernel: int
    out: int
    stride: int
    low: int  # the padding before the input
    input_dilation: int
    kernel_dilation: int
    reversed: bool

    def reads(self) -> np.ndarray:
        """Return the input position that each output and kernel position reads, or -1 for padding."""
        outputs, taps = np.ogrid[: self.out, : self.kernel]
        position, hole = np.divmod(outputs * self.stride + taps * self.kernel_dilation - self.low, self.input_dilation)
        return np.where((hole == 0) & (position >= 0) & (position < self.size), position, -1)


@dataclass(frozen=True)
class Convolution:
    """All that defines a convolution but its operands' values. It is hashable, so equal ones share a rewrite."""

    # Where the dimensions stand, as in `lax.ConvDimensionNumbers`.
    lhs_order: tuple[int, ...]  # batch, feature, *spatial
    rhs_order: tuple[int, ...]  # output feature, input feature, *spatial
    out_order: tuple[int, ...]  # batch, feature, *spatial
    axes: tuple[Axis, ...]
    batch: int  # of the result
    in_features: int  # in each group
    out_features: int  # in each group
    feature_groups: int
    batch_groups: int
    dtype: str  # of the result

    @classmethod
    def of(cls, op: ir.Op) -> "Convolution":
        attributes = op.attributes
        numbers = stablehlo.ConvDimensionNumbers(attributes["dimension_numbers"])
        lhs_order = (numbers.input_batch_dimension, numbers.input_feature_dimension, *numbers.input_spatial_dimensions)
        rhs_order = (
            numbers.kernel_output_feature_dimension,
            numbers.kernel_input_feature_dimension,
            *numbers.kernel_spatial_dimensions,
        )
        out_order = (
            numbers.output_batch_dimension,
            numbers.output_feature_dimension,
            *numbers.output_spatial_dimensions,
        )
        lhs, rhs, out = (
            [value.type.shape[dimension] for dimension in order]
            for value, order in zip((*op.operands, op.result), (lhs_order, rhs_order, out_order), strict=True)
        )
        rank = len(lhs) - 2

        def each(name: str, default: int) -> list[int]:
            return ir.ints(attributes[name]) if name in attributes else [default] * rank

        lows = np.array(attributes["padding"])[:, 0].tolist() if "padding" in attributes and rank else [0] * rank
        windows = each("window_strides", 1), lows, each("lhs_dilation", 1), each("rhs_dilation", 1)
        axes = tuple(map(Axis, lhs[2:], rhs[2:], out[2:], *windows, map(bool, each("window_reversal", 0))))
        groups = attributes["feature_group_count"].value, attributes["batch_group_count"].value
        dtype = ir.shape_and_dtype(op.result.type)[1]
        return cls(lhs_order, rhs_order, out_order, axes, out[0], rhs[1], out[1] // math.prod(groups), *groups, dtype)

    @property
    def groups(self) -> int:
        return self.feature_groups * self.batch_groups

    @property
    def is_weight_gradient(self) -> bool:
        """Whether batch and features have changed places, as in a weight's gradient. Only a hint."""
        return self.lhs_order[0] > self.lhs_order[1]

    @property
    def flops(self) -> int:
        """Two operations for each product of real values. Products with padding are left out."""
        pairs = math.prod(int((axis.reads() >= 0).sum()) for axis in self.axes)
        return 2 * self.batch * self.groups * self.in_features * self.out_features * pairs
