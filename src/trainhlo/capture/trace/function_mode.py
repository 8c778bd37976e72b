"""Sees calls of torch functions, above autograd: `item()`, calls that are given a `Number`, and reads of memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from trainhlo.artifact import tree
from trainhlo.aten import torch_private
from trainhlo.aten.functionalize.recorder import unroll_foreach
from trainhlo.capture.trace import traceable_forms
from trainhlo.capture.trace.scalars import Number

if TYPE_CHECKING:
    from trainhlo.capture.trace.dispatch_mode import Tracer

Tensor = torch.Tensor
# The mode is off inside a function that it lets run. These are entered, to see the calls that they make.
_ENTERED_MODULES = {"torch.nn.functional", "torch.autograd"}
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__reduce_ex__}
_PRINTS = {Tensor.__repr__, Tensor.__format__}
_FACTORS = {"add": "alpha", "sub": "alpha", "subtract": "alpha", "addcmul": "value", "addcdiv": "value"}


class Calls(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.wrappers: dict[Any, Callable[..., Any]] = {}  # function -> wrapper(run, args, kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = self.tracer.running_functions
        names.append(getattr(function, "__name__", ""))
        try:
            if wrapper := self.wrappers.get(function):
                return wrapper(lambda *a, **k: self._call(function, a, k), args, kwargs or {})
            return self._call(function, args, kwargs or {})
        finally:
            names.pop()

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer = self.tracer
        if form := traceable_forms.FUNCTIONS.get(function):
            return self._with_numbers(form, args, kwargs)
        if function is Tensor.backward or getattr(function, "__globals__", {}).get("__name__") in _ENTERED_MODULES:
            with self:
                return torch_private.past_torch_function(function)(*args, **kwargs)
        if function is Tensor.item and args[0].numel() == 1:
            return tracer.item(args[0])
        if function in _READS or function in _PRINTS:
            node = tracer.node(args[0])
            value = tracer.printed(node) if function in _PRINTS else tracer.value(node)
            with tracer.paused():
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
            tracer.refuse(
                "the step takes the address of a tensor, and what happens to that memory cannot be traced",
                "Wrap the kernel in torch.library.custom_op, and give it a lowering with lowerings=.",
            )
        if function is torch.tensor and isinstance(args[0], (list, tuple)) and tree.leaves(args[0], of=Tensor):
            return self._from_data(args[0], kwargs)
        if function is Tensor.__deepcopy__:
            return _deep_copy(*args)
        if function is torch.nn.functional.scaled_dot_product_attention:
            # A fused kernel's forward and backward share private by-products; the math form is ordinary ops.
            with sdpa_kernel(SDPBackend.MATH):
                return self._with_numbers(function, args, kwargs)
        return self._with_numbers(function, args, kwargs)

    def _with_numbers(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch would call `item()` on a tensor given as `alpha=` and the like, so such calls are rewritten."""
        name = getattr(function, "__name__", "")
        factor_name = _FACTORS.get(name.removesuffix("_"))
        if not tree.leaves((args, kwargs), of=Number) and not isinstance(kwargs.get(factor_name), Tensor):  # type: ignore[arg-type]
            return function(*args, **kwargs)
        if name.startswith("_foreach_"):
            with self:
                return unroll_foreach(name, args, kwargs)
        if function is torch.batch_norm and type(args[6]) is Number:
            return self._batch_norm(*args)
        if factor_name and len(args) == (3 if factor_name == "alpha" else 4):  # the old order, add_(alpha, other)
            args, kwargs = (args[0], *args[2:]), {**kwargs, factor_name: args[1]}
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor, torch.scalar_tensor):
            like = {"dtype": args[0].dtype, "device": args[0].device} if function is Tensor.new_tensor else {}
            return self._from_data(args[-1], like | kwargs)
        if function in (torch.full, torch.full_like, Tensor.new_full):
            kwargs = dict(kwargs)
            *head, fill = (*args, kwargs.pop("fill_value")) if "fill_value" in kwargs else args
            return function(*head, fill.__class__(), **kwargs).fill_(self._tensor(fill))
        if name.removesuffix("_") in ("clamp", "clip"):
            args, kwargs = tree.map_leaves(self._bound, (args, kwargs), of=(int, float))
            return function(*args, **kwargs)
        # Two 0-dim tensors promote as equals, where a Python number would give way.
        first = next(iter(tree.leaves(args, of=Tensor)), None)
        yields = first is not None and first.ndim == 0 and first.is_floating_point()
        dtype = first.dtype if first is not None and yields else None
        args, kwargs = tree.map_leaves(lambda number: self._tensor(number, dtype), (args, kwargs), of=Number)
        if factor_name and isinstance(kwargs.get(factor_name), Tensor):
            return _scaled(function, name, args, kwargs, factor_name)
        return function(*args, **kwargs)

    def _tensor(self, number: Any, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.tracer.tensor(number.node) if type(number) is Number else torch.tensor(number)
        return tensor.to(dtype) if dtype else tensor

    def _bound(self, bound: Any) -> Any:
        return self._tensor(bound) if type(bound) in (Number, int, float) else bound

    def _from_data(self, data: Any, options: dict[str, Any]) -> Tensor:
        def scalar(_: tree.Path, item: Any) -> Tensor:
            if isinstance(item, Tensor):
                return item.detach().reshape(())
            return self._tensor(item)

        tensor = tree.walk(data, scalar, lambda _, rows: torch.stack(rows), scalar, of=Tensor)
        dtype = options.get("dtype") or (torch.get_default_dtype() if tensor.is_floating_point() else tensor.dtype)
        return tensor.to(options.get("device") or "cpu", dtype).requires_grad_(options.get("requires_grad", False))

    def _batch_norm(self, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Tensor:
        training, momentum, *rest = options
        if not training or mean is None:
            return torch.batch_norm(x, weight, bias, mean, variance, training, 0.0, *rest)
        with torch.no_grad():
            batch_variance, batch_mean = torch.var_mean(x.to(mean.dtype), [0, *range(2, x.ndim)])
            mean.lerp_(batch_mean, self._tensor(momentum, mean.dtype))
            variance.lerp_(batch_variance, self._tensor(momentum, mean.dtype))
        return torch.batch_norm(x, weight, bias, None, None, True, 0.0, *rest)


def _scaled(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], factor_name: str) -> Tensor:
    """`x.add_(y, alpha=a)` as `x.add_(y * a)`, without rounding the product to half precision."""
    factor = kwargs.pop(factor_name).reshape(())
    args = (*args, *(kwargs.pop(key) for key in ("other", "tensor1", "tensor2") if key in kwargs))
    first, operand, *rest = args
    if not isinstance(operand, Tensor):
        return function(first, operand * factor, **kwargs)
    dtype = torch.result_type(first, operand)
    if dtype.is_floating_point and dtype.itemsize < 4:
        operand = operand.float()
    result = function(first, operand * factor, *rest, **kwargs)
    return result if name.endswith("_") or "out" in kwargs or dtype.itemsize >= 4 else result.to(dtype)


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))
