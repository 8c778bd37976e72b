"""Compiles a module with IREE, after the passes that get round what IREE rejects, gets wrong or runs slowly."""

import contextlib
import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from trainhlo.artifact.disk import files
from trainhlo.errors import ArgumentError, ArtifactError, CompileError
from trainhlo.hlo import ir, portable
from trainhlo.hlo.conv_attributes import Convolution
from trainhlo.hlo.sharding import Layout
from trainhlo.passes import Pass, apply_passes, convolutions
from trainhlo.passes.aliasing import drop_aliasing
from trainhlo.passes.elementary import complete_powers, expand_in_float64
from trainhlo.passes.fusion import limit_fused_reads, pack_scalar_arguments, separate_concatenated_parts
from trainhlo.passes.inline import inline_calls, inline_composites
from trainhlo.passes.iree import miscompiles
from trainhlo.passes.iree.allocations import without_pool
from trainhlo.passes.iree.float8 import float8_as_bytes
from trainhlo.passes.legalize import expand_max_pool_gradients, fold_empty_operands, trim_convolution_inputs
from trainhlo.passes.precision import convolve_in_float32, sum_in_float64
from trainhlo.passes.simplify import remove_redundant_ops

_MAX_PATCH_BYTES = 128 << 20  # a layer's patches stay in memory until its backward


def _faster_form(conv: Convolution) -> convolutions.Form | None:
    """On a CPU, IREE's matmuls are several times as fast as its dense convolutions."""
    taps = convolutions.taps_of(conv)
    patches_fit = taps.positions == 1 or (
        taps.positions <= convolutions.MAX_TAPS and taps.patch_bytes <= _MAX_PATCH_BYTES
    )
    return convolutions.matmul_form(conv) if conv.groups == 1 and "float" in conv.dtype and patches_fit else None


_AGAINST_MISCOMPILES: list[Pass] = [
    inline_calls,
    trim_convolution_inputs,
    miscompiles.separate_widened_kernels,
    miscompiles.convert_before_reshaping,
    remove_redundant_ops,  # as IREE will, which makes forms that the next passes look for
    miscompiles.hide_constant_sums,
    miscompiles.separate_window_starts,
    miscompiles.separate_pads,
    miscompiles.separate_loops,
    miscompiles.separate_unsigned_factors,
    miscompiles.separate_gathered_slices,
    miscompiles.separate_crossed_sums,
]
PASSES: list[Pass] = [
    drop_aliasing,
    inline_composites,
    float8_as_bytes,
    fold_empty_operands,
    convolve_in_float32,
    expand_max_pool_gradients,
    complete_powers,
    *_AGAINST_MISCOMPILES,
    pack_scalar_arguments,
    separate_concatenated_parts,
    limit_fused_reads,
]
CPU_PASSES: list[Pass] = [
    drop_aliasing,
    inline_composites,
    float8_as_bytes,
    fold_empty_operands,
    convolve_in_float32,
    # Unfenced, 16-bit conversions meet the forms' transposes, and IREE fails on mixed-up types.
    functools.partial(convolutions.rewrite_convolutions, choose=_faster_form, fenced=True),
    expand_max_pool_gradients,
    complete_powers,
    expand_in_float64,
    sum_in_float64,
    *_AGAINST_MISCOMPILES,
    pack_scalar_arguments,
    separate_concatenated_parts,
    limit_fused_reads,
]


def adapt_for_iree(bytecode: bytes, backend: str) -> bytes:
    """Return the module that IREE's compiler is given for one of its back ends."""
    adapted = apply_passes(bytecode, CPU_PASSES if backend == "llvm-cpu" else PASSES)
    return portable.oldest_form(adapted)  # IREE has a StableHLO of its own, which may be older than jaxlib's


def import_iree(part: str) -> Any:
    try:
        return importlib.import_module(f"iree.{part}")
    except ModuleNotFoundError as error:
        raise CompileError("IREE is not installed: pip install iree-base-compiler iree-base-runtime") from error


def compile_vmfb(module: bytes, backend: str, flags: Sequence[str] = ()) -> bytes:
    """Compile a module for one of IREE's back ends, with `flags` for `iree-compile`."""
    tools = import_iree("compiler.tools")
    # IREE narrows float64 unless it is told not to.
    defaults = {"--iree-input-demote-f64-to-f32": "false", "--iree-input-demote-i64-to-i32": "false"}
    if backend == "llvm-cpu" and not any(flag.startswith("--iree-llvmcpu-target-") for flag in flags):
        defaults["--iree-llvmcpu-target-cpu"] = "host"
    if backend == "llvm-cpu":
        # Or each result takes one of a kernel's 32 bindings, and IREE joins any number of scalar ops in one kernel.
        defaults["--iree-stream-resource-alias-mutable-bindings"] = "true"
    flag_names = {flag.partition("=")[0] for flag in flags}
    arguments = [f"{name}={value}" for name, value in defaults.items() if name not in flag_names] + list(flags)
    run = functools.partial(tools.compile_str, input_type="stablehlo", target_backends=[backend])
    try:
        if backend != "llvm-cpu" or "--compile-to" in flag_names:
            return run(adapt_for_iree(module, backend), extra_args=arguments)
        text = run(adapt_for_iree(module, backend), extra_args=[*arguments, "--compile-to=stream"])
        return run(without_pool(text), extra_args=[*arguments, "--compile-from=stream"])
    except tools.CompilerToolError as error:
        if backend not in (known := tools.query_available_targets()):
            raise ArgumentError(f"IREE has no back end {backend!r}; it has {', '.join(known)}") from None
        diagnostics = str(error).partition("Diagnostics:")[2].partition("Invoked with:")[0].strip() or str(error)
        raise CompileError(f"IREE cannot compile the module: {diagnostics[:1500]}") from None


def save_vmfbs(modules: Mapping[files.PathLike, bytes], backend: str, flags: Sequence[str]) -> None:
    """Compile modules to their files. If one fails, none is written."""
    for path, module in modules.items():
        with ir.opened(module) as parsed:
            if (replicas := Layout.of(parsed).replicas) > 1:
                raise CompileError(f"iree runs one replica, and the step has {replicas}: compile the whole step")
        if files.located(path).is_dir():
            raise ArtifactError(f"{path} is a folder: name the .vmfb file to write")
    compiled = {path: compile_vmfb(module, backend, flags) for path, module in modules.items()}
    with contextlib.ExitStack() as stack:
        for path, vmfb in compiled.items():
            stack.enter_context(files.replacing(path)).write_bytes(vmfb)
