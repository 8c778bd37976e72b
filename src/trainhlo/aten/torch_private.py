"""Wraps the private PyTorch APIs that trainhlo needs. tests/aten/test_torch_private.py fails when one moves."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import (
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "PlainDispatchMode",
    "UnsupportedOperatorException",
]

SAMPLE_VALIDATOR = "_validate_sample"  # the method of a `Distribution`
HAS_STEPPED = "_opt_called"  # set on an optimizer by its scheduler, only to warn of calls in the wrong order
GRADIENT_HOOKS = {"hooks": "_backward_hooks", "post_hooks": "_post_accumulate_grad_hooks"}
COMMUNICATING = ("c10d", "_c10d_functional", "_c10d_functional_autograd")  # namespaces; all but the first are pure
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKWARD_ARGUMENTS = (
    "roots",
    "gradients",
    "keep_graph",
    "create_graph",
    "inputs",
    "allow_unreachable",
    "accumulate_grad",
)


class PlainDispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` that does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps the handler for Dynamo's sake, which costs seconds of imports.
        return False


CHECK_WITH = torch, "_check_with"


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    """Turn off `__torch_function__`, of modes and of subclasses."""
    return torch._C.DisableTorchFunction()


def have_subclasses_a_say() -> bool:
    """Return False once a subclass's `__torch_function__` has passed a call on to that of `Tensor`."""
    return torch._C._is_torch_function_enabled()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Turn off function and dispatch modes, so that our own calls of PyTorch are not recorded."""
    is_dispatching = torch._C._len_torch_dispatch_stack()
    with without_function_modes(), _disable_current_modes() if is_dispatching else contextlib.nullcontext():
        yield


def without_torch_compile() -> contextlib.AbstractContextManager[Any]:
    """Run compiled models as they are written, so that their ops are seen."""
    # Nothing is compiled unless Dynamo is imported, and importing it takes seconds.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of a function, without importing it."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def decomposition(op: Any) -> Callable[..., Any] | None:
    """Return the Python function in which PyTorch writes an op in terms of simpler ones, if it has one."""
    return decomposition_table.get(op)


@functools.cache
def foreach_methods() -> dict[Any, str]:
    """Map each of PyTorch's ops on lists of tensors, as a function and as an op, to the method that it applies."""
    names = [name for name in dir(torch) if name.startswith("_foreach_")]
    holders = (torch, torch.ops.aten)
    return {
        getattr(holder, name): name.removeprefix("_foreach_")
        for name in names
        for holder in holders
        if hasattr(holder, name)
    }


def fake_strided(mode: FakeTensorMode, like: torch.Tensor) -> torch.Tensor:
    """Make a fake tensor with storage of its own, and `like`'s shape, strides, offset, dtype and device."""
    offset = int(like.storage_offset())
    span = offset + 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    memory = torch.empty(max(span, 0), dtype=like.dtype, device="meta")
    return FakeTensor(mode, memory.as_strided(like.shape, like.stride(), offset).detach(), like.device)


def fake_contiguous(mode: FakeTensorMode, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> torch.Tensor:
    return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device(device))


def leaf_of_class(values: torch.Tensor, cls: type) -> torch.Tensor:
    """Return a tensor of another class on the same memory. Unlike the result of `as_subclass`, it is no view."""
    return torch.Tensor._make_subclass(cls, values)


def make_real(fake: torch.Tensor, real: torch.Tensor, cls: type) -> None:
    """Make the Python object `fake` hold `real`'s data, as an instance of `cls`. Do not use `real` afterwards."""
    theirs = vars(FakeTensor(FakeTensorMode(), torch.empty((), device="meta"), real.device)).keys()
    attributes = {name: value for name, value in vars(fake).items() if name not in theirs}
    torch._C._swap_tensor_impl(fake, real)
    real.__class__, real.__dict__ = FakeTensor, vars(fake)
    fake.__class__, fake.__dict__ = cls, attributes


def revived(tensor: Any) -> torch.Tensor:
    """Return a tensor that was reached through a weak reference, and that only C++ may have held until now."""
    tensor._fix_weakref()
    return tensor


def is_view_of(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    return tensor._base is base


def is_zero_tangent(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is one of the zeros without memory that forward-mode autograd uses."""
    return tensor._is_zerotensor()


def fake_device(tensor: Any) -> torch.device:
    return tensor.fake_device


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def has_other_holders(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's memory can be reached past its Python object: by a view, a graph or TorchScript."""
    return _use_counts(tensor) != _use_counts_when_alone()


def _use_counts(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor._use_count(), torch._C._storage_Use_Count(storage_id(tensor))  # type: ignore[attr-defined]


@functools.cache
def _use_counts_when_alone() -> tuple[int, int]:
    return _use_counts(torch.empty(1, device="cpu"))


def without_memory(like: torch.Tensor, device: torch.device, message: str) -> torch.Tensor:
    """Return a tensor with `like`'s type and strides, on which any kernel raises an error with this message."""
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    tensor.untyped_storage().resize_(0)
    torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)
    return tensor


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor under `torch.func.grad`'s wrappers."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor under all of `torch.func`'s wrappers. Under `vmap`, it has every sample."""
    while is_wrapped(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is inside a transform of `torch.func`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def unscale_outside(optimizer: Any) -> None:
    """Have a `GradScaler` unscale and skip for an optimizer whose fused kernel would do that itself."""
    if vars(optimizer).get("_step_supports_amp_scaling"):
        optimizer._step_supports_amp_scaling = False


def scaler_kernels() -> tuple[Any, Any]:
    """Return the functions with which a `GradScaler` unscales gradients and moves its scale."""
    return torch._amp_foreach_non_finite_check_and_unscale_, torch._amp_update_scale_


def around_backward(
    context: Callable[[list[Any], list[Any], bool, bool], contextlib.AbstractContextManager[Any]],
) -> tuple[Any, str, Any]:
    """Return the replacement that runs each backward pass inside `context(roots, inputs, may_be_unused, accumulates)`.

    A function mode does not see `torch.autograd.backward`.
    """
    engine: Any = torch.autograd.Variable._execution_engine

    class Engine:
        def __getattr__(self, name: str) -> Any:
            return getattr(engine, name)

        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            named = dict(zip(_BACKWARD_ARGUMENTS, args, strict=False)) | kwargs
            with context(list(args[0]), list(named["inputs"]), named["allow_unreachable"], named["accumulate_grad"]):
                return engine.run_backward(*args, **kwargs)

    return torch.autograd.Variable, "_execution_engine", Engine()


def packing_functions() -> tuple[Any, Any]:
    """Return the functions behind `pack_padded_sequence` and `pad_packed_sequence`."""
    return torch._pack_padded_sequence, torch._pad_packed_sequence


def sparse_adam_home() -> tuple[Any, str]:
    """Return the module and the name of the function that does the arithmetic of `SparseAdam`."""
    return sys.modules["torch.optim._functional"], "sparse_adam"


def has_hooks_on_ops() -> bool:
    """Return whether an op would meet a function mode, two dispatch modes, or a hook on what autograd saves."""
    has_modes = torch._C._len_torch_function_stack() > 0 or torch._C._len_torch_dispatch_stack() > 1
    return has_modes or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_custom_function() -> bool:
    """Return whether the `forward` of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def schema(op: Any) -> Any:
    return op._schema


@functools.cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """Return the C++ kernel of an op that eager only ever runs as other ops, or None for another op."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU):
        return functools.partial(op._op_dk, _COMPOSITE)
    return None


def newest_autograd_node() -> int:
    """Return the sequence number of the autograd node that was created last."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    """Return the sequence number of the autograd node whose backward is running, if one is."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def gradient_hooks(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: getattr(tensor, attribute) for name, attribute in GRADIENT_HOOKS.items()}


def global_hooks() -> list[int]:
    """Return the ids of the hooks that are registered for all modules, or for all optimizers."""
    of_modules, of_optimizers = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    return [
        *of_modules._global_forward_pre_hooks,
        *of_modules._global_forward_hooks,
        *of_modules._global_backward_pre_hooks,
        *of_modules._global_backward_hooks,
        *of_optimizers._global_optimizer_pre_hooks,
        *of_optimizers._global_optimizer_post_hooks,
    ]


def module_stores(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the dicts that hold a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


@functools.cache
def past_torch_function(function: Any) -> Callable[..., Any]:
    """Copy one of torch's Python functions, so that it runs its body although a function mode is on."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    namespace = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def set_flag(backend: Any, name: str, value: Any) -> None:
    """Set one flag of a back end, also if PyTorch's test tools have frozen it. `flags()` would reset the others."""
    with torch.backends.__allow_nonbracketed_mutation():
        setattr(backend, name, value)


def set_validation(distribution: Any, validate_args: bool | None) -> bool:
    """Give a new distribution its `validate_args`, where None is PyTorch's default. Return whether it validates."""
    if validate_args is None:
        del distribution._validate_args
    else:
        distribution._validate_args = validate_args
    return bool(distribution._validate_args)


def asks_for_validation(distribution: Any) -> bool:
    """Return whether a distribution was given `validate_args=True`."""
    return bool(vars(distribution).get("_validate_args"))


def file_writers() -> list[tuple[Any, str, int]]:
    """List the functions behind `torch.save` and `torch.jit.save` that open a file in C++, with the path's position."""
    return [(torch.serialization, "_open_zipfile_writer", 0), (torch.jit.RecursiveScriptModule, "save", 1)]


def is_internal(frame: types.FrameType) -> bool:
    """Return whether a frame is in PyTorch's private modules, where an error may be one of fake tensors."""
    return frame.f_globals.get("__name__", "").startswith(("torch._", "torch.utils._", "torch.fx"))


def is_plumbing(frame: types.FrameType) -> bool:
    """Return whether a frame only hands a call on to a mode."""
    return frame.f_globals.get("__name__") in ("torch._tensor", "torch.overrides")


def higher_order_op(frames: Iterable[types.FrameType]) -> str | None:
    """Return the name of the first operator among some frames that takes a function, as `flex_attention` does."""
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    prefixes = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")
    return next((module.rpartition(".")[2] for module in modules if module.startswith(prefixes)), None)


def branching_updates() -> list[tuple[types.ModuleType, str]]:
    """List the optimizers' functions, as (module, name), that branch on the step count unless they are compiled."""
    return [(sys.modules[f"torch.optim.{name}"], f"_single_tensor_{name}") for name in ("asgd", "radam")]


def default_store() -> Any:
    """Return the key-value store of `torch.distributed`'s default group."""
    return torch.distributed.distributed_c10d._get_default_store()


def group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def without_async_tensors() -> tuple[Any, str, Any]:
    """Return the replacement that has the functional collectives wait at once, and return plain tensors."""
    from torch.distributed import _functional_collectives

    return _functional_collectives, "_are_we_tracing", lambda: True


def differentiable_collectives() -> tuple[Any, ...]:
    """Return the classes behind `all_gather` and `broadcast` of `torch.distributed.nn`, if that is imported.

    To import it here would make the present process group their default for good.
    """
    module = sys.modules.get("torch.distributed.nn.functional")
    return (module._AllGather, module._Broadcast) if module else ()


def is_reducers_tally(tensor: torch.Tensor) -> bool:
    """Return whether a tensor looks like the one in which `DistributedDataParallel` notes a weight's gradient.

    Python has no way to that tensor. Its hook writes to it just after the gradient is accumulated.
    """
    return tensor.dtype is torch.int32 and tensor.ndim == 1 and hasattr(torch._C._current_autograd_node(), "variable")


def own_ways_of(wrapper: Any) -> list[str]:
    """List what makes a `DistributedDataParallel` do something other than average gradients and copy buffers."""
    ways = {
        "a communication hook": wrapper._comm_hooks or "comm_hook" in wrapper._get_ddp_logging_data(),
        "a buffer hook": hasattr(wrapper, "buffer_hook"),
        "join()": wrapper._join_config.enable,
        "static_graph": wrapper.static_graph,
        "mixed_precision": wrapper.mixed_precision is not None,
        "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
    }
    return [name for name, is_used in ways.items() if is_used]


def as_if_unwatched(pack: Callable[..., Any]) -> list[tuple[Any, str, Any]]:
    """List the replacements that make a `TransformerEncoder` decide as in eager, and call `pack` on its fast path."""
    return [
        (torch.overrides, "has_torch_function", lambda _: False),
        (torch, "_nested_tensor_from_mask_left_aligned", lambda *_: True),
        (torch, "_nested_tensor_from_mask", pack),
    ]
