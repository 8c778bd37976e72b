"""Imports the torchax that comes inside torch_xla's wheel, also where flax is not installed.

torchax needs flax only for two checkpoint helpers, and flax brings some forty packages with it.
"""

import importlib.util
import sys
import types

if importlib.util.find_spec("flax") is None:
    _without_helpers = types.ModuleType("torchax.checkpoint")
    vars(_without_helpers).update(save_checkpoint=None, load_checkpoint=None)
    sys.modules.setdefault("torchax.checkpoint", _without_helpers)

from torchax import extract_jax
from torchax.interop import call_jax

__all__ = ["call_jax", "extract_jax"]
