"""Refuses writes that the program could not follow: to tensors outside the state, and to shared memory.

In eager, two names may share memory from one call to the next. In the program, each piece of state is its own value.
"""

from __future__ import annotations

import torch

from trainhlo.aten.functionalize.storage import Storage
from trainhlo.aten.source import Untraceable, refusal
from trainhlo.capture.state_inputs import Variable, Variables
from trainhlo.capture.trace.dispatch_mode import Tracer
from trainhlo.capture.trace.real_tensors import Twin, addresses, identity, overlapping
from trainhlo.eager.heap_walk import Reach
from trainhlo.eager.step_function import Step


class Sharing:
    def __init__(self, step: Step, reach: Reach, tracer: Tracer, variables: Variables) -> None:
        self._step, self._reach, self._tracer, self._variables = step, reach, tracer, variables
        self._handed_over: dict[Storage, str] = {}  # what an earlier call left in the state, and under which name
        self.ever_written: set[Storage] = set()

    def _refuse_write(self, storage: Storage, cause: str, way_out: str) -> None:
        if storage.written_at:
            raise refusal(cause, way_out, storage.written_at.stack or self._step.definition())

    def check_writes(self) -> None:
        tracer = self._tracer
        declared = {variable.node for variable in self._variables}
        twins = [twin for twin in tracer.twins.values() if not tracer.is_gradient(twin)]
        for twin in twins:
            if (changed_at := twin.storage.written_at or twin.rebound_at) is None:
                continue
            self.ever_written.add(twin.storage)
            if twin.start not in declared:
                what = f"the tensor {twin.path}" if twin.path else f"a tensor of shape {tuple(twin.real.shape)}"
                raise refusal(
                    f"the step changes {what}, which is not part of the state",
                    'Name it, or the module that owns it: trainhlo.export(..., state={..., "name": tensor}).',
                    changed_at.stack or self._step.definition(),
                )
            self._check_arrays(twin)
        for pair in overlapping([twin for twin in twins if twin.storage.written_at or tracer.was_read(twin.start)]):
            names = " and ".join(twin.path or "another tensor" for twin in pair)
            for twin in pair:
                self._refuse_write(
                    twin.storage,
                    f"{names} share memory, and the step writes to it",
                    "Keep one of them, and take the view inside the step; or clone() the other.",
                )
        for storage, name in self._handed_over.items():
            self._refuse_write(
                storage,
                f"{name} is left sharing memory with a tensor that the next call writes to",
                "Store a clone(), or update it in place with copy_().",
            )

    def _check_arrays(self, twin: Twin) -> None:
        own = addresses(twin.real)
        for path, array in self._tracer.arrays.items():
            if max(own.start, array.start) < min(own.stop, array.stop):
                raise Untraceable(
                    f"the NumPy array {path} shares memory with {twin.path}, which the step changes",
                    "Use the tensor itself, or make the array a copy.",
                )

    def note_rebinding(self, storages: dict[Variable, Storage]) -> None:
        """`storages` is where a call has left each variable."""
        first_holder: dict[Storage, Variable] = {}
        rebound: dict[Storage | None, Variable] = {}
        for variable, storage in storages.items():
            other = first_holder.setdefault(storage, variable)
            if variable.kind == "attribute" and not self._tracer.was_read(variable.node):
                continue
            if storage is not variable.storage:
                self._handed_over[storage] = variable.name
                if variable.initial is not None:
                    rebound[variable.storage] = variable
            if other is not variable:
                self._handed_over |= {each.storage: each.name for each in (variable, other) if each.storage}
        if rebound:
            self._check_old_references(rebound)

    def _check_old_references(self, rebound: dict[Storage | None, Variable]) -> None:
        """In eager, a second reference to rebound state keeps the old value for good."""
        tracer = self._tracer
        names = {entry.name for variable in self._variables for entry in variable.entries}
        for path, (_, found) in Reach(self._step.function, self._step.objects).places.items():
            earlier, tensor = self._reach.places.get(path), found.value
            is_old = earlier is not None and earlier[1].value is tensor and isinstance(tensor, torch.Tensor)
            if is_old and path not in names and identity(tensor) in tracer.twins:
                variable = rebound.get(tracer.storage_of(tensor))
                if variable is not None and tracer.was_read(variable.node):
                    raise Untraceable(
                        f"the step rebinds {variable.name}, while {path} goes on referring to the old tensor",
                        f"Update {variable.name} in place, or make {path} a clone().",
                    )
