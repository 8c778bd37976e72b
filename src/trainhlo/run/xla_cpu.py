"""Ways round what XLA runs slowly on a CPU. They apply at compile time; the saved module stays as it is."""

import math

from trainhlo.artifact import mlir
from trainhlo.artifact.convolution import Convolution
from trainhlo.run import convolutions

_MAX_TAPS = 64  # each tap is an op or two to compile


def tune_for_cpu(bytecode: bytes) -> bytes:
    with mlir.opened(bytecode) as module:
        return mlir.serialize(module) if convolutions.rewrite_convolutions(module, faster_form) else bytecode


def faster_form(conv: Convolution) -> convolutions.Form | None:
    outputs, kernel = (math.prod(getattr(axis, size) for axis in conv.axes) for size in ("out", "kernel"))
    # A weight gradient sums over the layer's batch, so the batch and feature dimensions have changed places.
    is_weight_gradient = outputs <= _MAX_TAPS and (conv.lhs_order[0] > conv.lhs_order[1] or kernel > _MAX_TAPS)
    if not is_weight_gradient and kernel > _MAX_TAPS:
        return None
    if conv.groups > 1 and (conv.batch if is_weight_gradient else conv.in_features) == 1:
        return convolutions.depthwise_weight_sum if is_weight_gradient else convolutions.depthwise_sum
    is_small = any(axis.size <= 4 or axis.kernel > axis.size for axis in conv.axes)
    if not (is_small or conv.groups > 1):
        return None
    if is_weight_gradient:
        return convolutions.weight_product
    is_input_gradient = all(axis.reversed and axis.stride == 1 for axis in conv.axes)
    return convolutions.scatter_product if is_input_gradient else convolutions.gather_product
