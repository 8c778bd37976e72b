"""Gives PyTorch's fused per-channel observers the buffers that they would allocate in their first call.

State keeps its shape, and theirs are empty until then. With a range from infinity to minus infinity, that call does the
same.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch


@contextlib.contextmanager
def sized_observers(objects: Mapping[str, Any]) -> Iterator[contextlib.ExitStack]:
    """Replace those buffers inside the block. They stay if it calls `pop_all()` on what it is given."""
    layers = (layer for value in objects.values() if isinstance(value, torch.nn.Module) for layer in value.modules())
    with contextlib.ExitStack() as undo:
        for layer in layers:
            quantizer: Any = dict(layer.named_children()).get("weight_fake_quant")
            is_fused = type(quantizer).__name__ == "FusedMovingAvgObsFakeQuantize"
            if is_fused and quantizer.is_per_channel and not quantizer.activation_post_process.min_val.numel():
                observer, channels = (
                    quantizer.activation_post_process,
                    layer.get_parameter("weight").shape[quantizer.ch_axis],
                )
                ranges = [(observer, "min_val", math.inf), (observer, "max_val", -math.inf)]
                for holder, name, value in (*ranges, (quantizer, "scale", 1), (quantizer, "zero_point", 0)):
                    undo.callback(setattr, holder, name, old := getattr(holder, name))
                    setattr(holder, name, old.new_full((channels,), value))
        yield undo
