"""Traces a step call after call, each time from the same symbolic state, and checks what each call leaves behind."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainhlo.artifact import tree
from trainhlo.capture import overrides, private, state
from trainhlo.capture.calls import Calls
from trainhlo.capture.graph import Meta, Node
from trainhlo.capture.memory import Storage
from trainhlo.capture.numbers import Number
from trainhlo.capture.origin import Line, Untraceable, owner, refusal
from trainhlo.capture.reach import Reach
from trainhlo.capture.regions import Regions
from trainhlo.capture.step import Step
from trainhlo.capture.tracer import Tracer
from trainhlo.capture.twins import identity, overlapping, unusable
from trainhlo.capture.updates import Update
from trainhlo.errors import ExportError


@dataclass(eq=False)
class Variable:
    """One piece of state, under all its names."""

    entries: list[state.Entry]
    node: Node
    initial: torch.Tensor | None  # None for a slot that the first call creates
    tensor: torch.Tensor | None = None  # what its places hold when a call begins, unless that is a Number
    known: float | None = None

    @property
    def name(self) -> str:
        return self.entries[0].name


@dataclass
class Trace:
    state: dict[Variable, Node | None]  # None: it is no longer a tensor of its kind
    outputs: Any
    output_nodes: list[Node]
    updates: list[Update]


class Session:
    def __init__(self, step: Step, reach: Reach, composites: Any) -> None:
        self.step, self.reach = step, reach
        real = [found for found in reach.tensors() if not isinstance(found.value, private.FakeTensor)]
        gradients = {identity(f.value.grad) for f in real if f.value.is_leaf and f.value.grad is not None}
        self.tracer = Tracer({identity(found.value): found.path for found in reversed(real)}, gradients)
        self.graph = self.tracer.graph
        self.calls = Calls(self.tracer)
        self.regions = Regions(self.tracer, self.calls, reach, composites)
        self.optimizers = state.optimizers(step.objects)
        self.variables: list[Variable] = []
        self.inputs = [
            self.graph.input(("input", i), Meta.of(leaf))
            for i, leaf in enumerate(tree.leaves((step.args, step.kwargs)))
        ]
        self._handed_over: dict[Storage, str] = {}
        self._ever_written: set[Storage] = set()
        self._slot_storages: dict[Storage, Node] = {}
        for optimizer in self.optimizers.values():
            overrides.prepare(optimizer)
        self._declare()

    def fail(self, cause: str, way_out: str, stack: Any = ()) -> ExportError:
        return refusal(cause, way_out, stack or self.step.definition())

    def _declare(self) -> None:
        entries = state.entries(self.step.objects)
        wide = any(
            getattr(entry.get(), "dtype", None) is torch.float64 for entry in entries.values() if entry.kind == "tensor"
        )
        self.float_type = torch.float64 if wide else torch.float32
        self.constants = {}  # numbers that are not state, unless the first call changes them
        by_identity: dict[Any, Variable] = {}
        for entry in sorted(entries.values(), key=lambda entry: entry.kind == "attribute"):
            value = entry.get()
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and (problem := unusable(value)):
                if entry.kind == "attribute" or self.is_optional(entry):
                    continue
                raise self.fail(f"{entry.name} is {problem[0]}", problem[1])
            if not is_tensor and not state.can_vary(entry):
                self.constants[entry.name] = value
                continue
            key = identity(value) if is_tensor else (id(entry.holder), entry.key, entry.position)
            if key in by_identity:
                by_identity[key].entries.append(entry)
                continue
            initial = state.as_tensor(entry, wide)
            if is_tensor:
                variable = Variable([entry], self.tracer.twin(value).start, initial, value)
            else:
                variable = Variable([entry], self.graph.input(entry.name, Meta.of(initial)), initial)
                variable.known = value if entry.kind == "hyper" else None
                self.tracer.pinnable[variable.node] = initial
            by_identity[key] = variable
        self.variables = list(by_identity.values())
        self._originals = {entry: entry.get() for variable in self.variables for entry in variable.entries}

    def is_optional(self, entry: state.Entry) -> bool:
        return any(entry.name == key or entry.name.startswith(f"{key}.") for key in self.step.optional)

    def labels(self, flags: dict[str, Node]) -> dict[Node, str]:
        """The last part of the name of each slot, hyper-parameter and flag, in that order."""
        of_kind = [v for kind in ("slot", "hyper") for v in self.variables if v.entries[0].kind == kind]
        labels = {
            v.node: ".".join(str(part) for part in (v.entries[0].key, v.entries[0].position) if part is not None)
            for v in of_kind
        }
        return labels | dict.fromkeys(flags.values(), state.STEPPED)

    # One call

    def trace(self) -> Trace:
        tracer = self.tracer
        tracer.begin_call()
        self.rewind()
        inputs = iter(self.inputs)

        def fake_input(leaf: torch.Tensor) -> torch.Tensor:
            if problem := unusable(leaf):
                raise self.fail(f"the example batch holds {problem[0]}", problem[1])
            return tracer.tensor_like(next(inputs), leaf).requires_grad_(leaf.requires_grad)

        args, kwargs = tree.map_leaves(fake_input, (self.step.args, self.step.kwargs))
        with self._tracing():
            outputs = self.step.call(args, kwargs)
        with self._explained():
            tracer.ordinals.check_moved_on()
            self._check_writes()
            output_nodes = [self._node_of(leaf) for leaf in tree.leaves(outputs)]
            return Trace(self._read_state(), outputs, output_nodes, self.regions.take_updates())

    def rewind(self) -> None:
        """Puts the state back to what a call starts from. The rest of Python's state stays as the last call left it."""
        self.tracer.forget_rebinding()
        for twin in self.tracer.twins.values():
            if not self.tracer.is_gradient(twin):
                twin.storage.reset(twin.start)
        for storage, node in self._slot_storages.items():
            storage.reset(node)
        current = state.entries(self.step.objects)
        for variable in self.variables:
            for entry in variable.entries:
                value = (
                    Number(self.tracer, variable.node, variable.known) if variable.tensor is None else variable.tensor
                )
                original = self._originals.get(entry)
                current.get(entry.name, entry).set(original if isinstance(original, torch.Tensor) else value)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        tracer = self.tracer
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._explained())
            stack.enter_context(overrides.tracing(tracer, self.reach, self.optimizers.values()))
            stack.enter_context(self.regions.watching())
            stack.callback(register_optimizer_step_pre_hook(self._before_update).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_update).remove)
            stack.callback(setattr, tracer, "is_tracing", False)
            tracer.is_tracing = True
            with tracer, self.calls:
                yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.tracer.first_refusal is not None:
                raise self.tracer.first_refusal from None
            if isinstance(error, Untraceable):
                raise self.fail(*error.args) from None
            if isinstance(error, ExportError):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            lines = [Line(f.filename, f.lineno or 0, f.name) for f in frames if owner(f.filename) != "framework"]
            cause = f"the step raised {type(error).__name__}: {str(error).strip().rstrip('.')}"
            way_out = "If it runs in eager PyTorch, this line needs real data, which tracing does not have."
            raise self.fail(cause, way_out, lines) from error
        if self.tracer.first_refusal is not None:
            raise self.tracer.first_refusal

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.tracer.is_on_stack():
            return
        key = next((key for key, each in self.optimizers.items() if each is optimizer), None)
        if key is None and any(found.value is optimizer for found in self.reach.found):
            self.tracer.refuse(
                f"the step runs an optimizer ({type(optimizer).__name__}) that is not part of the state",
                'Name it: trainhlo.export(..., state={"model": model, "optimizer": optimizer}).',
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            self.tracer.refuse("LBFGS decides on the host how long to iterate", "Use another optimizer.")
        self.tracer.running_optimizers.append(key)
        overrides.start_momentum_at_zero(optimizer)
        self.regions.before_update(optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.tracer.is_on_stack():
            self.regions.after_update(optimizer)
            self.tracer.running_optimizers.pop()

    # What a call leaves

    def _node_of(self, value: Any, dtype: torch.dtype | None = None) -> Node:
        if isinstance(value, torch.Tensor):
            return self.tracer.node(value)
        if type(value) is Number:
            return self.graph.cast(value.node, dtype or value.dtype)
        return self.graph.full(value, Meta((), dtype or (self.float_type if isinstance(value, float) else torch.int64)))

    def _read_state(self) -> dict[Variable, Node | None]:
        current = state.entries(self.step.objects)
        if self.tracer.call_number == 1:
            self._adopt_new_slots(current)
        finals: dict[Variable, Node | None] = {}
        held: dict[Storage, Variable] = {}
        for variable in self.variables:
            values = [current[entry.name].get() if entry.name in current else None for entry in variable.entries]
            dtype = variable.node.meta.dtype
            if variable.tensor is None and not dtype.is_floating_point and isinstance(values[0], float):
                raise self.fail(f"{variable.name} starts as an int and becomes a float", "Start it as a float: 0.0.")
            nodes = [None if value is None else self._node_of(value, dtype) for value in values]
            # Attributes may only mirror a parameter, so they do not have to follow it.
            tied = {node for entry, node in zip(variable.entries, nodes, strict=True) if entry.kind != "attribute"}
            if len(tied) > 1:
                raise self.fail(
                    f"{variable.name} is tied to another name, and the step unties them", "Update it in place."
                )
            finals[variable] = nodes[0] if nodes[0] is not None and nodes[0].meta == variable.node.meta else None
            if isinstance(values[0], torch.Tensor) and variable.tensor is not None:
                self._check_sharing(variable, self.tracer.storage_of(values[0]), held)
        return finals

    def _own_storage(self, variable: Variable) -> Storage:
        assert variable.tensor is not None
        if isinstance(variable.tensor, private.FakeTensor):
            return self.tracer.storage_of(variable.tensor)
        return self.tracer.twin(variable.tensor).storage

    def was_written(self, variable: Variable) -> bool:
        return self._own_storage(variable) in self._ever_written

    def _check_sharing(self, variable: Variable, storage: Storage, held: dict[Storage, Variable]) -> None:
        """In eager, state that was rebound to another tensor goes on sharing its memory. In the program it does not."""
        other = held.setdefault(storage, variable)
        if variable.entries[0].kind == "attribute" and not self.tracer.was_read(variable.node):
            return
        if storage is not self._own_storage(variable):
            self._handed_over[storage] = variable.name
        if other is not variable:
            self._handed_over |= {self._own_storage(each): each.name for each in (variable, other)}

    def _adopt_new_slots(self, current: dict[str, state.Entry]) -> None:
        named = {entry.name for variable in self.variables for entry in variable.entries}
        by_place: dict[Any, Variable] = {}
        for name, entry in current.items():
            value = entry.get()
            unchanged = type(value) in (int, float) and name in self.constants and value == self.constants[name]
            if name in named or entry.kind not in ("slot", "hyper") or unchanged:
                continue
            place = (id(entry.holder), entry.key, entry.position)
            if place in by_place:
                by_place[place].entries.append(entry)
                continue
            variable = by_place[place] = Variable([entry], self.graph.input(name, self._node_of(value).meta), None)
            if isinstance(value, torch.Tensor):
                variable.tensor = self.tracer.tensor(variable.node, value.device)
                self._slot_storages[self.tracer.storage_of(variable.tensor)] = variable.node
            self.variables.append(variable)

    def _check_writes(self) -> None:
        declared = {variable.node for variable in self.variables}
        twins = [twin for twin in self.tracer.twins.values() if not self.tracer.is_gradient(twin)]
        self._ever_written.update(twin.storage for twin in twins if twin.storage.written_at)
        for twin in twins:
            if twin.storage.written_at and twin.start not in declared:
                what = f"the tensor {twin.path}" if twin.path else f"a tensor of shape {tuple(twin.real.shape)}"
                raise self.fail(
                    f"the step changes {what}, which is not part of the state",
                    'Name it, or the module that owns it: trainhlo.export(..., state={..., "name": tensor}).',
                    twin.storage.written_at.stack,
                )
        used = [twin for twin in twins if twin.storage.written_at or self.tracer.was_read(twin.start)]
        for pair in overlapping(used):
            if written_at := pair[0].storage.written_at or pair[1].storage.written_at:
                names = " and ".join(twin.path or "another tensor" for twin in pair)
                raise self.fail(
                    f"{names} share memory, and the step writes to it",
                    "Keep one of them, and take the view inside the step; or clone() the other.",
                    written_at.stack,
                )
        for storage, name in self._handed_over.items():
            if storage.written_at:
                raise self.fail(
                    f"{name} is left sharing memory with a tensor that the next call writes to",
                    "Store a clone(), or update it in place with copy_().",
                    storage.written_at.stack,
                )

    def lasting_storages(self) -> set[Storage]:
        """Those that `rewind` resets. Any other is left over from an earlier call."""
        twins = self.tracer.twins.values()
        return {twin.storage for twin in twins if not self.tracer.is_gradient(twin)} | set(self._slot_storages)

    def gradient_storages(self) -> set[Storage]:
        leaves = [found.value for found in self.reach.tensors() if found.value.is_leaf]
        leaves += [tensor for tensor, _ in self.tracer.leaves_seen.values()]
        return {self.tracer.storage_of(leaf.grad) for leaf in leaves if leaf.grad is not None}

    def forget_gradients(self) -> None:
        """Takes fakes off the tensors that the walk did not reach."""
        for tensor, gradient in self.tracer.leaves_seen.values():
            tensor.grad = None if isinstance(gradient, private.FakeTensor) else gradient
