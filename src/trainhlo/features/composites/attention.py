"""Picks the attention calls that `export` makes composites by default: those that a flash kernel could run."""

from typing import Any

import torch

from trainhlo.features.composites.spec import standard_composites
from trainhlo.passes.attention_calls import MIN_SCORES

_HALF = (torch.float16, torch.bfloat16)


class FlashAttention:
    """The value of `composites=` when the user gives none."""

    def __init__(self) -> None:
        ((self.function, self.spec),) = standard_composites("attention").items()

    def marks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return whether a call of `scaled_dot_product_attention` becomes a composite."""
        named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args, strict=False)) | kwargs
        query, mask, dropout = named["query"], named.get("attn_mask"), named.get("dropout_p", 0)
        is_cast = query.dtype == torch.float32 and not query.is_meta and torch.is_autocast_enabled(query.device.type)
        dtype = torch.get_autocast_dtype(query.device.type) if is_cast else query.dtype
        has_no_dropout = type(dropout) in (int, float) and dropout == 0
        suits = query.ndim == named["key"].ndim == 4 and has_no_dropout and not getattr(mask, "requires_grad", False)
        is_long = suits and query.shape[2] * named["key"].shape[2] >= MIN_SCORES
        return suits and (is_long or (dtype in _HALF and (mask is None or mask.dtype == torch.bool)))
