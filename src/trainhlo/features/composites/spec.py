"""Lets users name the parts of a step that a compiler should see whole, as `stablehlo.composite`."""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from trainhlo.aten.randomness import threefry
from trainhlo.errors import ExportError
from trainhlo.hlo.split_rules import listed_names

Attributes = Mapping[str, Any] | Callable[..., Mapping[str, Any]]
Function = TypeVar("Function", bound=Callable[..., Any])

# Set while a step is traced: run_region(composite, function, args, kwargs).
run_region: ContextVar[Callable[..., Any] | None] = ContextVar("run_region", default=None)


@dataclass(frozen=True, eq=False)
class Composite:
    """How a region appears in the module. Use it as a value in `export(..., composites=)`.

    Attributes:
        name: The composite's name, with a namespace, such as "my.gelu". Its gradient is named `<name>_backward`.
        attributes: Bools, ints, floats, strings and lists of them, by name. The dict, or any value in it, may be a
            function of the module or optimizer, or of the call's arguments.
        version: The composite's version number.
        required: Whether it is an error that the step never calls the region.
        split: How it may be split over a mesh, such as "... _, _ -> ... _" for a norm with a weight. As in an einsum,
            this names the dimensions of the operands and results; `_` is one that must stay whole.

    Raises:
        ExportError: The name has no namespace, `attributes` is neither a dict nor a function, or `split` is no rule.
    """

    name: str
    attributes: Attributes = field(default_factory=dict)
    version: int = 0
    required: bool = True
    split: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z_]\w*(\.[\w$]+)+", self.name, re.ASCII):
            raise ExportError(f"{self.name!r} cannot name a composite: StableHLO wants a namespace, as in 'my.gelu'")
        if not callable(self.attributes) and not isinstance(self.attributes, Mapping):
            raise ExportError(f"the attributes of {self.name} must be a dict, or a function that returns one")
        try:
            listed_names("->" if self.split is None else self.split)
        except ValueError as error:
            raise ExportError(f"split={self.split!r} of {self.name} is no rule: {error}") from None

    def attributes_for(self, subject: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Compute the attributes for one call of the region.

        Args:
            subject: `(module,)`, `(optimizer,)`, or `()` for a function.
            args: The call's positional arguments. A function that takes only the subject does not get them.
            kwargs: The call's keyword arguments, likewise.

        Returns:
            The attributes, with every function replaced by its result.

        Raises:
            ExportError: A value is of a type that an attribute cannot have.
        """

        def computed(value: Any) -> Any:
            if not callable(value):
                return value
            if subject and len(inspect.signature(value).parameters) == 1:
                return value(*subject)
            return value(*subject, *args, **kwargs)

        return {key: self._checked(key, computed(value)) for key, value in computed(self.attributes).items()}

    def _checked(self, key: Any, value: Any) -> Any:
        if isinstance(key, str) and key:
            if isinstance(value, (list, tuple)):
                return [self._checked(key, item) for item in value]
            for kind, fits in ((bool, True), (str, True), (int, None), (float, True)):
                if isinstance(value, kind) and (fits or abs(int(value)) < 2**63):  # type: ignore[call-overload]
                    return kind(value)  # type: ignore[call-overload]
        raise ExportError(
            f"the attribute {key!r} of {self.name} is {value!r}: "
            "give a name and a bool, an int, a float, a string or a list of them"
        )


def composite(
    name: str, attributes: Attributes | None = None, *, version: int = 0, split: str | None = None
) -> Callable[[Function], Function]:
    """Mark a function of your own as a composite. Outside `export` it runs as it is.

    Args:
        name: The composite's name, with a namespace, such as "my.swiglu".
        attributes: As for `Composite`.
        version: The composite's version number.
        split: How it may be split over a mesh, as for `Composite`.

    Returns:
        The decorator.

    Raises:
        ExportError: The name has no namespace, `attributes` is neither a dict nor a function, or `split` is no rule.
    """
    spec = Composite(name, attributes or {}, version, split=split)

    def mark(function: Function) -> Function:
        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            run = run_region.get()
            return function(*args, **kwargs) if run is None else run(spec, function, args, kwargs)

        return cast(Function, marked)

    return mark


def standard_composites(*names: str) -> dict[Any, Composite]:
    """Make a value for `export(..., composites=)` that keeps common layers whole.

    Args:
        *names: Some of "gelu", "layer_norm", "rms_norm", "softmax", "attention", "cross_entropy" and "update", or of
            "flash_attention", "dropout", "random_bits", "embedding" and "clip_grad_norm". Each must occur in the step.
            With no names, all those of the first list that occur are used.

    Returns:
        A dict, which can be merged with composites of your own.

    Raises:
        ExportError: A name is unknown, or both kinds of attention are named.
    """
    import torch
    from torch.nn import functional

    def norm(x: Any, normalized_shape: Any, weight: Any, eps: float) -> dict[str, Any]:
        return {"axes": list(range(x.ndim - len(normalized_shape), x.ndim)), "eps": eps, "weight": weight is not None}

    def layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
        return norm(input, normalized_shape, weight, eps) | {"bias": bias is not None}

    def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
        computes_in = torch.promote_types(input.dtype, torch.float32)
        return norm(input, normalized_shape, weight, torch.finfo(computes_in).eps if eps is None else eps)

    def attention(query: Any, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(("key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        scale = named.get("scale")
        return {
            "scale": 1 / math.sqrt(query.shape[-1]) if scale is None else float(scale),
            "is_causal": named.get("is_causal", False),
            "dropout_p": float(named.get("dropout_p", 0)),
            "mask": named.get("attn_mask") is not None,
        }

    def cross_entropy(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(functional.cross_entropy).bind(*args, **kwargs)
        call.apply_defaults()
        options = {key: call.arguments[key] for key in ("ignore_index", "reduction", "label_smoothing")}
        return options | {"weight": call.arguments["weight"] is not None}

    def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return {"p": float(p)}

    def embedding(*args: Any, **kwargs: Any) -> Any:
        named = inspect.signature(functional.embedding).bind(*args, **kwargs).arguments
        padding, limit = named.get("padding_idx"), named.get("max_norm")
        options = {
            "padding_idx": -1 if padding is None else padding % len(named["weight"]),
            "scale_grad_by_freq": named.get("scale_grad_by_freq", False),
        }
        return options | ({} if limit is None else {"max_norm": float(limit), "norm_type": named.get("norm_type", 2.0)})

    def clip(parameters: Any, max_norm: float, norm_type: float = 2.0, *_: Any, **__: Any) -> Any:
        return {"max_norm": float(max_norm), "norm_type": float(norm_type)}

    def update(optimizer: Any) -> Any:
        return {"optimizer": type(optimizer).__name__}

    ready: dict[str, tuple[Any, Attributes]] = {
        "gelu": (functional.gelu, lambda input, approximate="none": {"approximate": approximate}),
        "layer_norm": (functional.layer_norm, layer_norm),
        "rms_norm": (functional.rms_norm, rms_norm),
        "softmax": ((torch.softmax, torch.Tensor.softmax), lambda input, dim, dtype=None: {"axis": dim % input.ndim}),
        "attention": (functional.scaled_dot_product_attention, attention),
        "cross_entropy": (functional.cross_entropy, cross_entropy),
        "update": (torch.optim.Optimizer, update),
    }
    by_name: dict[str, tuple[Any, Attributes]] = {
        "flash_attention": (functional.scaled_dot_product_attention, {}),
        "dropout": (functional.dropout, dropout),
        "random_bits": (threefry.uniform, {}),
        "embedding": (functional.embedding, embedding),
        "clip_grad_norm": (torch.nn.utils.clip_grad_norm_, clip),
    }
    if unknown := set(names) - ready.keys() - by_name.keys():
        raise ExportError(f"there is no standard composite {min(unknown)!r}; there are {', '.join(ready | by_name)}")
    if {"attention", "flash_attention"} <= set(names):
        raise ExportError("'attention' and 'flash_attention' mark the same calls: name one of them")
    return {
        key: Composite(f"trainhlo.{name}", attributes, required=bool(names))
        for name, (key, attributes) in (ready | by_name if names else ready).items()
        if name in names or not names
    }
