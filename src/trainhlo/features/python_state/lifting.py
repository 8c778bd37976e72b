"""Makes state of the Python values that one call leaves for the next. Tracing then starts again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from trainhlo.artifact.state_names import GRADIENT, RNG
from trainhlo.aten import torch_private
from trainhlo.aten.graph import Meta
from trainhlo.capture.lessons import Lessons
from trainhlo.capture.numbers import Number
from trainhlo.objects.links import Link, Via
from trainhlo.objects.places import Address
from trainhlo.objects.step import Step
from trainhlo.objects.variables import Variable, is_number, number_dtype
from trainhlo.objects.walk import Found, HeapWalk


class Lifter:
    """Adds to `step.variables`. Each method returns only if it adds nothing. `heap` is the walk before any call."""

    def __init__(self, step: Step, heap: HeapWalk, lessons: Lessons) -> None:
        self._step, self._heap, self._lessons = step, heap, lessons

    def lift(self, paths: Iterable[str], heaps: Sequence[HeapWalk]) -> None:
        """Lift the numbers and tensors at these paths, as the last of the walks that has one shows them."""
        found = {path: variable for path in paths if (variable := self._variable(path, heaps))}
        if any(self._name(path) not in self._step.variables for path in found):
            # What is only written comes along, such as a scheduler's last rates, so that `restore` can set it.
            written = (path for path, (_, place) in heaps[-1].places.items() if self._became_traced(path, place))
            found |= {path: variable for path in written if (variable := self._variable(path, heaps))}
        self._add({self._name(path): variable for path, variable in found.items()})

    def lift_replaced(self, heap: HeapWalk, is_computed: Callable[[str], bool]) -> None:
        """Lift each place where a call has left a result in place of a tensor, so that `restore` can give it back.

        One that still hangs on autograd's graph is an activation or a derived weight, and is for that call only.
        """

        def is_replaced(path: str, new: Any) -> bool:
            is_result = isinstance(new, torch_private.FakeTensor) and not new.requires_grad
            old = self._heap.places.get(path, (None, None))[1] if is_result else None
            return old is not None and isinstance(old.value, torch.Tensor) and old.link.label != GRADIENT

        replaced = (path for path, (_, found) in heap.places.items() if is_replaced(path, found.value))
        self.lift(filter(is_computed, replaced), [heap])

    def lift_tensor(self, tensor: torch.Tensor) -> None:
        """Lift a tensor that the step writes to, unless it is a weight or belongs to a module or an optimizer."""
        for path, (_, found) in self._heap.places.items():
            if found.value is tensor and not tensor.requires_grad and (address := Address.of(found)):
                owners = (each for each in found.lineage() if isinstance(each.value, (Module, Optimizer)))
                if not any(each.path for each in owners):  # a step that is a module has no path
                    self._add({path: Variable(address, Meta.of(tensor), is_rebound=False)})

    def lift_gradients(self, leaves: Iterable[torch.Tensor]) -> None:
        names = {id(entry.get()): name for name, entry in reversed(self._step.entries().items())}
        link = Link(Via.ATTRIBUTE, GRADIENT, None)
        named = ((names[id(leaf)], leaf) for leaf in leaves if id(leaf) in names)
        self._add({f"{name}.{GRADIENT}": Variable(Address(leaf, (link,)), Meta.of(leaf)) for name, leaf in named})

    def _add(self, variables: dict[str, Variable]) -> None:
        known = self._step.variables
        count, places = len(known), {each.address.place() for each in known.values()}
        for name, variable in variables.items():
            if name not in known and variable.address.place() not in places:
                known[name] = variable
                places.add(variable.address.place())
        if len(known) > count:
            self._lessons.trace_again()

    def _became_traced(self, path: str, found: Found) -> bool:
        start = self._heap.places.get(path)
        is_optimizers = any(
            each.link.label in ("state", "param_groups") and _is_held_by_optimizer(each) for each in found.lineage()
        )
        return type(found.value) is Number and start is not None and is_number(start[1].value) and not is_optimizers

    def _variable(self, path: str, heaps: Sequence[HeapWalk]) -> Variable | None:
        places = [heap.places[path][1] for heap in (self._heap, *heaps) if path in heap.places]
        places = [each for each in places if is_number(each.value) or isinstance(each.value, torch_private.FakeTensor)]
        if not places or not (address := Address.of(places[-1])):
            return None
        value: Any = places[-1].value
        if places[-1].link.label == "training":  # PyTorch's kernels take only a real bool
            return None
        if not is_number(value):
            return Variable(address, Meta.of(value), has_history=value.requires_grad)
        dtype = number_dtype(*(each.value for each in places if is_number(each.value)))
        is_safe = dtype is not torch.bool or not self._step.usage.singles_out_bools
        return Variable(address, Meta((), dtype), is_number=True) if is_safe else None

    def _name(self, path: str) -> str:
        """Return a variable's state name. If `state=` has its tensor by the same name, it takes that one's place."""
        name, places = path.rstrip("'"), self._heap.places
        if name in self._step.objects and path in places and places[path][1].value is self._step.objects[name]:
            return name
        return f"{path}_" if path == RNG else path


def _is_held_by_optimizer(found: Found) -> bool:
    return found.parent is not None and isinstance(found.parent.value, Optimizer)
