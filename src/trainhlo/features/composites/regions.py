"""Matches the keys of `composites=` with the modules, functions and optimizers that a step calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn import Module, functional
from torch.optim import Optimizer

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.per_thread import Replacement
from trainhlo.aten.program import Program
from trainhlo.aten.randomness import threefry
from trainhlo.aten.source import refuse
from trainhlo.capture.feature import Feature, Run
from trainhlo.capture.session import Session
from trainhlo.errors import ExportError
from trainhlo.features.composites import clip_grad, flash_attention
from trainhlo.features.composites.attention import FlashAttention
from trainhlo.features.composites.random_bits import outline_draws
from trainhlo.features.composites.region_call import Place, RegionCall, escape
from trainhlo.features.composites.spec import Composite, run_region
from trainhlo.features.composites.updates import MarkedUpdate, outline_updates
from trainhlo.features.selections.padding import Paddings
from trainhlo.objects.backends import replaced_everywhere

# Nobody has asked for that composite, so it must not cost an export: it has no second derivative, for one.
_WITHOUT_ATTENTION = "without a composite for attention"


class Regions(Feature):
    """The composites of one attempt, and which of them have matched. With `marks_attention`, None means attention."""

    def __init__(self, session: Session, paddings: Paddings, composites: Any, marks_attention: bool) -> None:
        tracer, self._walk, self._paddings = session.tracer, session.walk, paddings
        self._wrappers: dict[Any, Callable[..., Any]] = {}  # `wrapper(run, args, kwargs)`, by the torch function
        if composites is None and marks_attention and not tracer.attempts.has_fallen_back(_WITHOUT_ATTENTION):
            flash = FlashAttention()
            self._wrappers[flash.function] = functools.partial(self._run_attention, flash)
        if composites is not None and not isinstance(composites, Mapping):
            raise ExportError('composites= takes a dict, as in {nn.GELU: "my.gelu"}')
        self.tracer = tracer
        self._specs = {
            key: spec if isinstance(spec, Composite) else Composite(spec) for key, spec in (composites or {}).items()
        }
        self._matched: set[Any] = set()
        self._modules = [place.value for place in self._walk.objects if isinstance(place.value, Module)]
        self._updates: list[MarkedUpdate] = []
        self._before: dict[torch.Tensor, list[g.Node]] = {}
        self._flash_calls: list[flash_attention.FlashCalls] = []
        self._replacements: list[Replacement] = []
        for key in self._specs:
            for alternative in _alternatives(key):
                if not callable(alternative) and not isinstance(alternative, Optimizer):
                    raise ExportError(
                        f"composites= has the key {alternative!r}: "
                        "use a module, an optimizer, a class or a torch function"
                    )
                if not isinstance(alternative, (type, Module, Optimizer)):
                    self._watch_function(key, alternative)

    def _watch_function(self, key: Any, function: Any) -> None:
        self._wrappers[function] = functools.partial(self._run_function, key, function)
        self._replacements += clip_grad.replacements(function, self._wrappers[function])
        if self._specs[key].name == flash_attention.NAME and function is functional.scaled_dot_product_attention:
            self._flash_calls.append(flash_attention.FlashCalls(self.tracer, self._paddings, self._specs[key]))
            self._wrappers = self._flash_calls[-1].wrappers | self._wrappers
            self._wrappers[function] = functools.partial(self._run_flash_attention, key)

    def _run_flash_attention(self, key: Any, run: Any, args: Any, kwargs: Any) -> Any:
        self._matched.add(key)
        return self._flash_calls[-1](run, args, kwargs)

    def wraps(self, function: Any) -> bool:
        return function in self._wrappers

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wrapper = self._wrappers.get(function)
        return wrapper(lambda *a, **k: run(function, *a, **k), args, kwargs) if wrapper else NotImplemented

    def after_join(self, results: list[g.Node], marked: Sequence[Any], labels: dict[g.Node, str]) -> list[g.Node]:
        self._check_all_matched()
        return outline_updates(self.tracer.graph, results, list(marked), labels)

    def finish(self, program: Program, constants: Mapping[g.Node, g.Node]) -> Program:
        parameters, results = program.function.parameters, program.function.results
        self._check_sealed(g.ancestors(results))
        if not (spec := self._specs.get(threefry.uniform)):
            return program
        mapped = outline_draws(self.tracer.graph, results, spec.name)
        function = g.Function(parameters, tuple(map(mapped.__getitem__, results)))
        conditions = program.conditions | {mapped.get(node, node) for node in program.conditions}
        return dataclasses.replace(program, function=function, conditions=conditions)

    def _key_for(self, subject: Any) -> Any:
        """Return the key that names a module or optimizer: an instance before a class, and a subclass first."""
        for wanted in (subject, *type(subject).__mro__):
            for key in self._specs:
                if any(alternative is wanted for alternative in _alternatives(key)):
                    return key
        return None

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        """Intercept the calls of matching modules, and of functions marked with `@composite`."""
        with contextlib.ExitStack() as stack:
            stack.callback(run_region.reset, run_region.set(self._run))
            stack.enter_context(replaced_everywhere(self._replacements, self._walk))
            for calls in self._flash_calls:
                stack.callback(calls.forget)
            for module in self._modules:
                if (key := self._key_for(module)) is not None:
                    forward = functools.partial(self._run_module, key, module, module.forward)
                    stack.enter_context(mock.patch.object(module, "forward", functools.wraps(module.forward)(forward)))
            yield

    def _run_function(self, key: Any, function: Any, run: Any, args: Any, kwargs: Any) -> Any:
        self._matched.add(key)
        return self._run(self._specs[key], run, args, _in_declared_order(function, kwargs))

    def _run_attention(self, flash: FlashAttention, run: Any, args: Any, kwargs: Any) -> Any:
        if not flash.marks(args, kwargs):
            return run(*args, **kwargs)
        self.tracer.attempts.offer_fallback(_WITHOUT_ATTENTION)
        return self._run(flash.spec, run, args, _in_declared_order(flash.function, kwargs))

    def _run_module(self, key: Any, module: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._matched.add(key)
        return self._run(self._specs[key], forward, args, kwargs, module)

    def _run(self, spec: Composite, function: Any, args: Any, kwargs: Any, module: Module | None = None) -> Any:
        attributes = spec.attributes_for(() if module is None else (module,), args, kwargs)
        arguments = (args, _in_declared_order(function, kwargs))
        call = RegionCall(self.tracer, spec, attributes)
        return call.run(lambda given: function(*given[0], **given[1]), arguments, _places(module))

    def before_update(self, optimizer: Optimizer) -> None:
        if self._key_for(optimizer) is None or self.tracer.position.optimizer_depth > 1:
            return
        if any(update.optimizer == id(optimizer) for update in self._updates):
            refuse("an optimizer that steps twice in a call cannot be a composite", "Leave it out of composites=.")
        parameters = [
            weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None
        ]
        self._before = {weight: [self.tracer.node(weight), self.tracer.node(weight.grad)] for weight in parameters}

    def after_update(self, optimizer: Optimizer) -> None:
        key = self._key_for(optimizer)
        if key is None or self.tracer.position.optimizer_depth > 1:
            return
        for group in optimizer.param_groups:
            switches = {name: value for name, value in group.items() if type(value) is bool and name not in _FORMS}
            attributes = switches | self._specs[key].attributes_for((optimizer,), (), {})
            for parameter in (weight for weight in group["params"] if weight in self._before):
                self._matched.add(key)
                slots = optimizer.state.get(parameter, {}).items()
                results = {"parameter": self.tracer.node(parameter)} | {
                    name: self.tracer.node(value) for name, value in slots if isinstance(value, torch.Tensor)
                }
                nodes = [*self._before[parameter], *results.values()]
                self._updates.append(MarkedUpdate(self._specs[key], id(optimizer), attributes, list(results), nodes))

    def take_marked(self) -> list[MarkedUpdate]:
        updates, self._updates = self._updates, []
        return updates

    def _check_all_matched(self) -> None:
        self._matched.update([threefry.uniform] * (self.tracer.rng in self.tracer.graph.used))
        for key, spec in self._specs.items():
            if spec.required and key is threefry.uniform and key not in self._matched:
                raise ExportError(f"the composite {spec.name} matches nothing: the step draws no random numbers")
            if spec.required and key not in self._matched:
                what = " or ".join(
                    getattr(alternative, "__name__", type(alternative).__name__) for alternative in _alternatives(key)
                )
                raise ExportError(
                    f"the composite {spec.name} matches nothing: the step never calls {what}. Remove the key, "
                    "or, for a function of your own, mark it with @trainhlo.composite."
                )

    def _check_sealed(self, live: list[g.Node]) -> None:
        """Refuse the step if a value or a gradient gets past the edge of a region."""
        for node in live:
            if node.target == g.MARK:
                refuse(*escape(node.args[1][0].removesuffix("_backward")), node.origin.stack)
        for region in {node.args[0] for node in live if node.target == g.COMPOSITE}:
            self._check_sealed(g.ancestors(region.body.results))


_FORMS = ("foreach", "fused", "capturable", "differentiable")


def _alternatives(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _places(module: Module | None) -> list[Place]:
    """List where a module keeps its parameters, then its buffers, then its other tensors, in `modules()` order."""
    stores = (
        [(*torch_private.module_stores(layer)[:2], vars(layer)) for layer in module.modules()]
        if module is not None
        else []
    )
    return [
        (store, name)
        for of_one_kind in zip(*stores, strict=True)
        for store in of_one_kind
        for name, value in store.items()
        if isinstance(value, torch.Tensor)
    ]


def _in_declared_order(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Sort keywords as the function declares them, so that a call's order does not move the operands."""
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        op = getattr(getattr(torch.ops.aten, function.__name__, None), "default", None)
        names = [argument.name for argument in torch_private.schema(op).arguments] if op else []
    return {name: kwargs[name] for name in names if name in kwargs} | kwargs
