"""Handles the calls that never reach dispatch as they are: `item()`, reads of memory, and calls given a `Number`."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from trainhlo import interrupts
from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.recorder import unroll_foreach
from trainhlo.aten.source import refuse
from trainhlo.capture import eager_paths, traceable_forms
from trainhlo.capture.assumptions import REPORT, VALUE
from trainhlo.capture.feature import Feature
from trainhlo.capture.numbers import Number, item
from trainhlo.capture.tracer import Tracer
from trainhlo.objects.calls import unreported
from trainhlo.objects.tensors import is_inexact

Tensor = torch.Tensor
# The mode is off inside a function that it lets run. These are entered, to see the calls that they make.
_ENTERED_MODULES = {"torch.nn.functional", "torch.autograd"}
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_READS |= {Tensor.__float__, Tensor.__int__, Tensor.__index__}  # as by `torch.Tensor([x])`, which turns dispatch off
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, torch.scalar_tensor)
_CONVERSIONS = (Tensor.__float__, Tensor.__int__)
_TRUTHS = {Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero}
_COMPARISONS: dict[Any, Any] = {
    torch.equal: torch.eq,
    Tensor.equal: torch.eq,
    torch.allclose: torch.isclose,
    Tensor.allclose: torch.isclose,
}
_REPORTS = {Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__}
_WRITTEN_IN_C = {type(torch.add), type(Tensor.add), type(Tensor.__getitem__), type(Tensor.grad.__get__)}  # type: ignore[union-attr]
_DATA = {Tensor, torch.nn.Parameter, torch_private.FakeTensor, torch.dtype, torch.device, torch.memory_format}
_DATA |= {Number, bool, int, float, str, type(None), type(...)}


def _spellings(*names: str) -> set[Any]:
    """Return the functions, methods and ATen ops that have these names."""
    return {
        getattr(holder, name) for name in names for holder in (torch, Tensor, torch.ops.aten) if hasattr(holder, name)
    }


_IN_PLACE = _spellings("add_", "sub_", "subtract_", "addcmul_", "addcdiv_")
_FACTORS = {
    **dict.fromkeys(_spellings("add", "add_", "sub", "sub_", "subtract", "subtract_"), "alpha"),
    **dict.fromkeys(_spellings("addcmul", "addcmul_", "addcdiv", "addcdiv_"), "value"),
}
_CLAMPS = _spellings("clamp", "clamp_", "clip", "clip_")


class FunctionMode(TorchFunctionMode):
    """A function mode, which sees each call of a torch function above autograd and rewrites those few."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self._rewrites = [x.rewrite for x in tracer.features if type(x).rewrite is not Feature.rewrite]
        self._wraps = [x.wraps for x in tracer.features if type(x).wraps is not Feature.wraps]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        interrupts.check()
        # A region sees plain tensors only, so a real subclass must have its say first too, as a causal mask does.
        is_region = any(wraps(function) for wraps in self._wraps)
        types = types if torch_private.have_subclasses_a_say() else ()  # a method lists its tensor's class anyway
        if handlers := [
            kind for kind in types if hasattr(kind, "stands_for") or (is_region and eager_paths.has_own_rules(kind))
        ]:
            with self:  # a subclass goes first, as in eager, and its own calls come back here
                for cls in handlers:
                    if (result := cls.__torch_function__(function, types, args, kwargs or {})) is not NotImplemented:
                        return result
        if self.tracer.real_tensors.has_meta and any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            refuse(
                "the step uses autocast, which PyTorch ignores on the meta device",
                "To size it in half precision, leave autocast out and convert the model: model.to(torch.bfloat16).",
            )
        caller, kwargs = sys._getframe(1), kwargs or {}
        if not is_region and unreported(_runs_no_user_code, function, args, kwargs):
            return unreported(self._call_from, caller, function, args, kwargs)
        return self._call_from(caller, function, args, kwargs)

    def _call_from(self, caller: FrameType, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.tracer.position.in_function(getattr(function, "__name__", ""), caller):
            return self._call(function, args, kwargs)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], first_rewrite: int = 0) -> Any:
        tracer = self.tracer
        for number, rewrite in enumerate(self._rewrites[first_rewrite:], first_rewrite + 1):
            result = rewrite(lambda f, *a, n=number, **k: self._call(f, a, k, n), function, args, kwargs)
            if result is not NotImplemented:
                return result
        if form := traceable_forms.FUNCTIONS.get(function):
            tracer.checks.before_function(function, args, kwargs)
            return self._with_numbers(form, args, kwargs)
        if function is Tensor.backward or getattr(function, "__globals__", {}).get("__name__") in _ENTERED_MODULES:
            with self:
                return torch_private.past_torch_function(function)(*args, **kwargs)
        if function is Tensor.item and args[0].numel() == 1:
            return item(tracer, args[0])
        if function in _TRUTHS and args[0].numel() == 1:
            return tracer.assumptions.truth(tracer.node(args[0]))
        if function in _COMPARISONS and not all(
            tracer.assumptions.is_fixed(tracer.node(tensor)) for tensor in tree.leaves(args, of=Tensor)
        ):
            fits = _COMPARISONS[function] is torch.isclose or args[0].shape == args[1].shape
            return fits and item(tracer, _COMPARISONS[function](*args, **kwargs).all())
        if function in _CONVERSIONS:
            tracer.assumptions.before_value(tracer.node(args[0]))
        if function in _READS or function in _REPORTS:
            value = tracer.assumptions.value(tracer.node(args[0]), REPORT if function in _REPORTS else VALUE)
            with torch_private.without_modes():
                value = value.clone()
                result = function(value, *args[1:], **kwargs)
            if hasattr(result, "flags"):
                result.flags.writeable = False  # a write would not reach the tensor, as it does in eager
            return result
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            return tracer.set_data(*args)
        if function in (torch.tensor_split, Tensor.tensor_split):  # its kernel reads a tensor's memory directly
            with self:
                rest, kwargs = tree.map_leaves(lambda edges: edges.tolist(), (args[1:], kwargs), of=Tensor, freeze=True)
            args = (args[0], *rest)
        if function is Tensor.data_ptr:
            refuse(
                "the step takes the address of a tensor, and what happens to that memory cannot be traced",
                "Wrap the kernel in torch.library.custom_op, and give it a lowering with lowerings=.",
            )
        if function in _FROM_DATA and (data := _data_of(function, args, kwargs)):
            return self._from_data(*data)
        if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
            index = tuple(self._from_data(item, {}) if _is_live_data(item) else item for item in args[1])
            args = (args[0], index, *args[2:])
        if function is Tensor.__deepcopy__:
            return _deep_copy(*args)
        if function is torch.nn.functional.scaled_dot_product_attention:
            # A fused kernel's forward and backward share private by-products; the math form is ordinary ops.
            with sdpa_kernel(SDPBackend.MATH):
                result = self._with_numbers(function, args, kwargs)
            return eager_paths.laid_out_as_attention(result, args, kwargs)
        return self._with_numbers(function, args, kwargs)

    def _with_numbers(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function with tensors for `Number`s, and without `alpha=`, which must be concrete."""
        factor_name = _FACTORS.get(function)
        if not tree.leaves((args, kwargs), of=Number) and not isinstance(kwargs.get(factor_name), Tensor):  # type: ignore[arg-type]
            return function(*args, **kwargs)
        if method := torch_private.foreach_methods().get(function):
            with self:
                return unroll_foreach(method, args, kwargs)
        if function is torch.batch_norm and type(args[6]) is Number:
            return self._batch_norm(*args)
        if factor_name and len(args) == (3 if factor_name == "alpha" else 4):  # the old order, add_(alpha, other)
            args, kwargs = (args[0], *args[2:]), {**kwargs, factor_name: args[1]}
        if function in (torch.full, torch.full_like, Tensor.new_full):
            kwargs = dict(kwargs)
            *head, fill = (*args, kwargs.pop("fill_value")) if "fill_value" in kwargs else args
            if function is torch.full and not kwargs.get("dtype"):
                _let_type_decide(fill)
            return function(*head, fill.__class__(), **kwargs).fill_(self._tensor(fill))
        if function in _CLAMPS:
            args, kwargs = tree.map_leaves(self._bound, (args, kwargs), of=(int, float))
            return function(*args, **kwargs)
        # Two 0-dim tensors promote as equals, where a Python number would give way.
        tensors = tree.leaves(args, of=Tensor)
        yields = bool(tensors) and tensors[0].ndim == 0 and tensors[0].is_floating_point()
        if yields and tensors[0].itemsize < 4 and not any(tensor.ndim for tensor in tensors):
            # The number may not fit that dtype. Beside a tensor with an axis, it gives way without being rounded.
            row = tensors[0].unsqueeze(0)
            result = self._with_numbers(
                function, tree.map_leaves(lambda x: row if x is tensors[0] else x, args, of=Tensor), kwargs
            )
            return tensors[0] if result is row else tree.map_leaves(lambda x: x.squeeze(0), result, of=Tensor)
        # Beside integers, a Python float gives the default dtype, however precise it is.
        real = torch.get_default_dtype() if tensors and not any(map(is_inexact, tensors)) else None

        def as_tensor(number: Number) -> Tensor:
            if real is not None:
                _let_type_decide(number)
            return self._tensor(number, tensors[0].dtype if yields else real if isinstance(number, float) else None)

        args, kwargs = tree.map_leaves(as_tensor, (args, kwargs), of=Number)
        if factor_name and isinstance(kwargs.get(factor_name), Tensor):
            return _scaled(function, args, kwargs, factor_name)
        return function(*args, **kwargs)

    def _tensor(self, number: Any, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.tracer.tensor(number.node) if type(number) is Number else torch.tensor(number)
        return tensor.to(dtype) if dtype else tensor

    def _bound(self, bound: Any) -> Any:
        return self._tensor(bound) if type(bound) in (Number, int, float) else bound

    def _from_data(self, data: Any, options: dict[str, Any]) -> Tensor:
        def scalar(_: tree.Path, value: Any) -> Tensor:
            if isinstance(value, Tensor):
                return value.detach().reshape(())
            if not options.get("dtype"):
                _let_type_decide(value)
            return self._tensor(
                value, options.get("dtype") or (torch.get_default_dtype() if isinstance(value, float) else None)
            )

        tensor = tree.walk(data, scalar, lambda _, rows: torch.stack(rows), scalar, of=Tensor)
        tensor = tensor.to(options.get("device") or "cpu", options.get("dtype") or tensor.dtype, copy=True)
        return tensor.requires_grad_(bool(options.get("requires_grad")))

    def _batch_norm(self, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
        training, momentum, *rest = options
        if not training or mean is None:
            return torch.batch_norm(x, weight, bias, mean, variance, training, 0.0, *rest)
        with torch.no_grad():
            batch_variance, batch_mean = torch.var_mean(x.to(mean.dtype), [0, *range(2, x.ndim)])
            mean.lerp_(batch_mean, self._tensor(momentum, mean.dtype))
            variance.lerp_(batch_variance, self._tensor(momentum, mean.dtype))
        return torch.batch_norm(x, weight, bias, None, None, True, 0.0, *rest)


def _runs_no_user_code(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call is of a function written in C, on data alone, and with no other mode or hook below."""
    return (
        type(function) in _WRITTEN_IN_C and _is_data((*args, *kwargs.values())) and not torch_private.has_hooks_on_ops()
    )


def _is_data(value: Any) -> bool:
    if type(value) is slice:
        value = value.start, value.stop, value.step
    return all(map(_is_data, value)) if type(value) in (tuple, list, torch.Size) else type(value) in _DATA


def _let_type_decide(number: Any) -> None:
    """Trace the sides of a branch apart, if they give a number other types and a tensor's dtype follows from that."""
    if type(number) is Number and len(number.types) > 1 and number.give_up:
        number.give_up()


def _is_live_data(data: Any) -> bool:
    """Return whether a list holds tensors or `Number`s. PyTorch would copy their present values, unseen by dispatch."""
    return isinstance(data, (list, tuple)) and bool(tree.leaves(data, of=(Tensor, Number)))


def _data_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """Return the data and the options of a call such as `torch.tensor(data)`, or None if it can run as it is."""
    if function is Tensor.new_tensor:
        args, kwargs = args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
    options = kwargs | dict(zip(("data", "dtype", "device"), args, strict=False))
    data = options.get("data", options.get("obj"))
    return (data, options) if type(data) is Number or _is_live_data(data) else None


def _scaled(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], factor_name: str) -> Tensor:
    """Compute `x.add_(y, alpha=a)` as `x.add_(y * a)`, without rounding the product to half precision."""
    factor = kwargs.pop(factor_name)
    factor = factor.reshape(()) if factor.ndim else factor
    args = (*args, *(kwargs.pop(key) for key in ("other", "tensor1", "tensor2") if key in kwargs))
    first, operand, *rest = args
    if not isinstance(operand, Tensor):
        return function(first, operand * factor, **kwargs)
    dtype = torch.result_type(first, operand)
    if dtype.is_floating_point and dtype.itemsize < 4:
        operand = operand.float()
    result = function(first, operand * factor, *rest, **kwargs)
    return result if function in _IN_PLACE or "out" in kwargs or dtype.itemsize >= 4 else result.to(dtype)


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))
