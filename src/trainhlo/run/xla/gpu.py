"""Lists the passes that make a step fast on XLA's GPU back end."""

import functools
from typing import Any

import jax

from trainhlo.hlo.jax_private import platform_version
from trainhlo.passes import Pass, apply_passes
from trainhlo.passes.attention import Compile, Kernel, use_attention_kernel
from trainhlo.passes.precision import round_products_at_once

PASSES: list[Pass] = [round_products_at_once]
cudnn_attention: Kernel = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def tune_for_gpu(bytecode: bytes) -> bytes:
    """Return the module that XLA's GPU compiler is given."""
    return apply_passes(bytecode, PASSES)


def has_cudnn(device: Any) -> bool:
    """Return whether a JAX device is an NVIDIA GPU."""
    return device.platform == "gpu" and "cuda" in platform_version(device).lower()


def with_cudnn_attention(bytecode: bytes, compile_module: Compile) -> bytes:
    """Return the module with cuDNN's kernel for each attention composite that passes a trial on the device."""
    return apply_passes(bytecode, [lambda module: use_attention_kernel(module, cudnn_attention, compile_module)])
