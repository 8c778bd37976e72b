"""Lists the passes and compiler options that make a step fast on XLA's CPU back end.

These were measured on an EPYC and bring no gain: oneDNN, Eigen or OpenBLAS for matmuls, elementwise ops in YNNPACK,
split operands for weight gradients, a barrier after the logits, half-precision results of matmuls, and patches for
convolutions on 8x8 maps.
"""

import functools
import math
from typing import Any

import jax

from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.passes import Pass, apply_passes, convolutions
from trainhlo.passes.cpu.attention import attend_in_blocks
from trainhlo.passes.cpu.channels_last import move_channels_last
from trainhlo.passes.cpu.matmuls import rewrite_matmuls
from trainhlo.passes.cpu.one_hot import look_up_one_hot_sums
from trainhlo.passes.cpu.views import shorten_views
from trainhlo.passes.fusion import compute_once, keep_kernels_vectorized
from trainhlo.passes.inline import inline_calls, inline_composites
from trainhlo.passes.precision import convolve_in_float32
from trainhlo.passes.simplify import remove_redundant_ops
from trainhlo.run.xla.tuning import fastest_form

_MAX_PATCH_BYTES = 30 << 20
COMPILER_OPTIONS: dict[str, Any] = {
    # Without it, each weight is copied before its update, in case the backward pass still reads it.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # A fifth to a third less scratch memory, for up to 5% of the time.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # With AVX-512, random bits and exponentials take 55% to 60% of the time, and a Llama's step 97%.
    "xla_cpu_prefer_vector_width": 512,
}
if jax.__version_info__ < (0, 12):  # its XLA would remove the barriers before it fuses
    COMPILER_OPTIONS["xla_disable_hlo_passes"] = "cse_barrier_expander"


def faster_form(conv: Convolution) -> convolutions.Form | None:
    """Choose the form in which XLA runs a convolution fastest, or None for its own kernel.

    That kernel is up to 70 times slower on convolutions that are grouped, 1x1 or 3-D, or that have small maps, very few
    or many channels, or a dilated input.
    """
    is_weight_gradient, taps, channels, patch_bytes = convolutions.taps_of(conv)
    is_grouped = conv.groups > 1 and bool(conv.axes)
    if is_grouped and conv.batch == 1 and (is_weight_gradient or conv.batch_groups > 1):
        return convolutions.depthwise_weight_loop
    if is_grouped and conv.in_features == 1:
        is_short = math.prod(axis.kernel for axis in conv.axes) <= convolutions.MAX_TAPS
        return convolutions.depthwise_sum if is_short else convolutions.depthwise_loop
    if taps > convolutions.MAX_TAPS:
        # XLA computes batch groups by pairing each group with every other, and drops all but the diagonal.
        return convolutions.group_by_group if conv.batch_groups > 1 else None
    is_mostly_zeros = any(axis.size <= 4 or axis.kernel > axis.size or axis.input_dilation > 1 for axis in conv.axes)
    # XLA's kernel is slow on very few or very many channels, and on volumes. But patches are many times their input.
    patches_pay = patch_bytes <= _MAX_PATCH_BYTES and (not 4 < channels < 256 or len(conv.axes) > 2)
    return convolutions.matmul_form(conv) if is_mostly_zeros or patches_pay or taps == 1 or conv.groups > 1 else None


# The passes look at `@main` alone, so what one of them adds as a function is inlined before the next.
PASSES: list[Pass] = [
    inline_composites,
    inline_calls,
    look_up_one_hot_sums,
    inline_calls,
    convolve_in_float32,
    move_channels_last,
    functools.partial(convolutions.rewrite_convolutions, choose=faster_form),
    inline_calls,
    shorten_views,
    remove_redundant_ops,  # or compute_once would count them as readers
    compute_once,
    keep_kernels_vectorized,
]


def tune_for_cpu(bytecode: bytes, is_timed: bool = True) -> bytes:
    """Return the module that XLA's CPU compiler is given. Processes that must all get the same one time nothing."""
    choose = functools.partial(fastest_form, compile_kernel=compile_for_cpu)
    matmuls: list[Pass] = [functools.partial(rewrite_matmuls, choose=choose), inline_calls] if is_timed else []
    return apply_passes(bytecode, [attend_in_blocks, *PASSES, *matmuls])


def compile_for_cpu(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    try:
        return lowered.compile(COMPILER_OPTIONS)
    except jax.errors.JaxRuntimeError as error:
        if "No such compile option" not in str(error):
            raise
        return lowered.compile()  # a later XLA may drop an option
