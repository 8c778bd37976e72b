"""Lists the passes and settings that make a step right and fast on XLA's GPU back end."""

import functools
import os
import sys
from typing import Any

import jax

from trainhlo.hlo.jax_private import platform_version
from trainhlo.passes import Pass, apply_passes
from trainhlo.passes.gpu import Compile, Kernel, use_attention_kernel
from trainhlo.passes.precision import drop_needless_precision, round_products_at_once

PASSES: list[Pass] = [round_products_at_once, drop_needless_precision]
# Otherwise XLA drops a conversion to bfloat16 and back, and with it a rounding that eager PyTorch makes.
COMPILER_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
_MEMORY_SETTINGS = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
cudnn_attention: Kernel = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def tune_for_gpu(bytecode: bytes) -> bytes:
    """Return the module that XLA's GPU compiler is given."""
    return apply_passes(bytecode, PASSES)


def leave_memory_for_pytorch() -> None:
    """Have JAX take a card's memory as it needs it, if PyTorch is here too. Call this before JAX first uses the card.

    It would take 75% at once. A setting of the user's own stays.
    """
    if "torch" in sys.modules and os.environ.keys().isdisjoint(_MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def has_cudnn(device: Any) -> bool:
    """Return whether a JAX device is an NVIDIA GPU."""
    return device.platform == "gpu" and "cuda" in platform_version(device).lower()


def with_cudnn_attention(bytecode: bytes, compile_module: Compile) -> bytes:
    """Return the module with cuDNN's kernel for each attention composite that passes a trial on the device."""
    return apply_passes(bytecode, [lambda module: use_attention_kernel(module, cudnn_attention, compile_module)])
