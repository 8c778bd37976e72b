"""Takes one step in eager PyTorch and undoes it, to learn what state a step has and what its optimizers update."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from trainhlo.artifact import tree
from trainhlo.artifact.signature import Signature
from trainhlo.artifact.state_names import HYPER_PARAMETER, KEY, PARAMETER, RNG, SLOT
from trainhlo.aten import schemas, torch_private
from trainhlo.aten.convert import to_torch
from trainhlo.aten.randomness import draws, threefry
from trainhlo.aten.randomness.ordinals import SampleCounter
from trainhlo.objects import naming
from trainhlo.objects.step import Step
from trainhlo.reference import batches
from trainhlo.reference.record import in_eager


@dataclass(frozen=True)
class Update:
    """What an optimizer does to one parameter, for a route that writes the optimizer anew.

    Attributes:
        parameter: The parameter's state name.
        optimizer: The PyTorch optimizer.
        settings: The options of the parameter's group, such as "momentum", "betas" and "weight_decay".
        lr: The state name of that group's learning rate.
        slots: The state names of the parameter's slots, by the optimizer's own keys, such as "exp_avg".
    """

    parameter: str
    optimizer: Optimizer
    settings: Mapping[str, Any]
    lr: str
    slots: Mapping[str, str]


@dataclass(frozen=True)
class FirstStep:
    """What one eager step has shown."""

    state: dict[str, torch.Tensor]
    signature: Signature
    new_slots: frozenset[str]  # those that the step made, and that start as zeros
    updates: tuple[Update, ...]
    beyond_updates: str | None  # what the step does that `updates` does not say


def take_first_step(step: Step) -> FirstStep:
    (variant,) = step.variants
    before = {name: tensor.clone() for name, tensor in naming.named_state(step.objects).items()}
    gradients, generator, shapes = _Gradients(), torch.Generator().manual_seed(0), []

    def draw(shape: Any, device: Any) -> torch.Tensor:
        shapes.append(shape)
        return torch.rand(shape, generator=generator).to(device)

    with in_eager(step, before), SampleCounter(step.usage.spares_generator()):
        with gradients.watching(step), draws.SuppliedSamples(draw):
            outputs = step.call(variant, *batches.copied(variant.example))
        entries, after = naming.entries(step.objects), naming.named_state(step.objects)
        # The learning rate is state, for schedules. Tracers take the other hyper-parameters as Python numbers.
        fixed = {name for name in after if entries[name].kind == HYPER_PARAMETER and entries[name].key != "lr"}
        state = {
            name: before[name] if name in before else torch.zeros_like(after[name])
            for name in after
            if name not in fixed
        }
        kinds = {name: entries[name].kind for name in state}
        if shapes:
            state[RNG], kinds[RNG] = to_torch(threefry.first_rng(0)), KEY
        signature = Signature.from_example(
            state,
            *variant.example,
            outputs=outputs,
            aliases=_aliases(entries, state),
            arg_names=variant.arg_names,
            kinds=kinds,
            owners={name: entries[name].owner or "" for name in state if name != RNG},
        )
        signature = replace(signature, constants={name: float(entries[name].get()) for name in sorted(fixed)})
        updates = tuple(_updates(step, {name: entries[name] for name in state if name != RNG}, gradients.stepped))
        new_slots = frozenset(name for name in state.keys() - before.keys() if kinds[name] == SLOT)
        return FirstStep(state, signature, new_slots, updates, gradients.beyond_updates(step))


def _aliases(entries: Mapping[str, naming.Entry], state: Mapping[str, torch.Tensor]) -> dict[str, list[str]]:
    tensors = {name: entry.get() for name, entry in entries.items() if isinstance(entry.get(), torch.Tensor)}
    first = {id(tensor): name for name, tensor in tensors.items() if name in state}
    aliases: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if name not in state and id(tensor) in first:
            aliases.setdefault(first[id(tensor)], []).append(name)
    return aliases


def _updates(step: Step, entries: Mapping[str, naming.Entry], stepped: set[int]) -> Iterator[Update]:
    names = {id(entry.get()): name for name, entry in entries.items() if entry.kind == PARAMETER}
    slots: dict[int, dict[str, str]] = {}
    for name, entry in entries.items():
        if entry.kind == SLOT:
            slots.setdefault(id(entry.place.holder), {})[entry.key] = name
    for key, optimizer in naming.optimizers(step.objects).items():
        for index, group in enumerate(optimizer.param_groups):
            settings = {option: value for option, value in group.items() if option not in ("params", "lr")}
            for parameter in (weight for weight in group["params"] if id(weight) in stepped):
                slot_names = slots.get(id(optimizer.state.get(parameter)), {})
                yield Update(names[id(parameter)], optimizer, settings, f"{key}.param_groups.{index}.lr", slot_names)


class _Gradients(torch_private.PlainDispatchMode):
    """Watches gradients on their way from `backward` to the optimizers.

    Comparing results would not do: clipping leaves no trace on a batch whose gradients are small.
    """

    def __init__(self) -> None:
        super().__init__()
        self.stepped: set[int] = set()  # the parameters that had a gradient at an optimizer's step
        self._optimizers_called: set[int] = set()
        self._as_computed: dict[int, torch.Tensor] = {}  # the gradients that nothing has written to, by their storage
        self._was_changed = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if written := schemas.written_arguments(op):
            named = schemas.bind(op, args, kwargs or {})
            for tensor in tree.leaves([named.get(name) for name in written]):
                self._as_computed.pop(_memory(tensor), None)
        return op(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def watching(self, step: Step) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in naming.optimizers(step.objects).values():
                parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
                stack.enter_context(optimizer.register_step_pre_hook(functools.partial(self._before, parameters)))
                stack.enter_context(optimizer.register_step_post_hook(functools.partial(self._after, parameters)))
                for parameter in (weight for weight in parameters if weight.requires_grad):
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._computed))
            stack.enter_context(self)
            yield

    def _computed(self, parameter: Any) -> None:
        self._as_computed[_memory(parameter.grad)] = parameter.grad

    def _before(self, parameters: list[torch.Tensor], *_: Any) -> None:
        present = (weight.grad for weight in parameters if weight.grad is not None)
        self._was_changed |= any(_memory(gradient) not in self._as_computed for gradient in present)

    def _after(self, parameters: list[torch.Tensor], optimizer: Optimizer, *_: Any) -> None:
        self._optimizers_called.add(id(optimizer))
        self.stepped.update(id(weight) for weight in parameters if weight.grad is not None)

    def beyond_updates(self, step: Step) -> str | None:
        if self._was_changed:
            return "a step that changes gradients between backward() and the optimizer, as clipping does"
        if not self._optimizers_called.issuperset(map(id, naming.optimizers(step.objects).values())):
            return "a step that does not call its optimizer each time"
        return None


def _memory(tensor: torch.Tensor) -> int:
    return torch_private.storage_id(tensor) if tensor.layout == torch.strided else id(tensor)
