"""Says why none of a step's programs fits a call, and what the user could do about it."""

from __future__ import annotations

import logging
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trainhlo.artifact.arrays import describe
from trainhlo.errors import ExportError
from trainhlo.jitting.calls import Call
from trainhlo.jitting.program import LoopProgram
from trainhlo.jitting.routes import Route
from trainhlo.jitting.survey import Role, Survey, Value, differences
from trainhlo.objects import away
from trainhlo.objects.place import UNSET, Place

_log = logging.getLogger("trainhlo")
MANY = 8
_PAD = (
    "Pad the batches to a few shapes, as a tokenizer or a collator does with pad_to_multiple_of=64, and pass only what "
    "the step uses: a string in a batch is a constant of the program."
)
_AS_TENSOR = "Give it fewer values, or make it a tensor whose value Python does not ask for, or keep it from the step."


class Reason(NamedTuple):
    """Why there must be another program."""

    text: str
    cause: str  # the same for all programs that one habit of the loop leads to
    cure: str = ""
    numbers: Sequence[Route] = ()  # those that have changed, and could be inputs
    same_objects: LoopProgram | None = None  # one that differs in its batch alone


def find(programs: list[LoopProgram], latest: LoopProgram | None, call: Call, suspects: set[Route]) -> Reason:
    """Compare the objects with what the `programs` for this form of call, or else the `latest` one, was made for.

    A number that has changed along with other things may belong to another model, so it is added to `suspects` first.
    """
    if latest is None:
        return Reason("it is the first call", "it is wrapped anew", "Wrap it once, before the loop.")
    surveys = {program: program.survey() for program in programs[-MANY:] or [latest]}
    changes = ((differences(facts, surveys[x].facts), facts, x) for x in reversed(surveys) for facts in x.trusted)
    paths, facts, program = min(changes, key=lambda change: len(change[0]))
    survey = surveys[program]
    places = {path: survey.places[path] for path in paths if path in survey.places}
    changed = [
        survey.route_to(x) for path, x in places.items() if _may_vary(x, facts.get(path), survey.facts[path], survey)
    ]
    routes = [route for route in changed if len(changed) == len(paths) or route in suspects]
    suspects.update(changed)
    if not programs:
        shapes = ", ".join(map(describe, call.tensors[:6]))
        cause = "the form of its arguments keeps changing"
        return Reason(f"it is called in a new form, with ({shapes})", cause, _PAD, routes, None if paths else program)
    _log.debug("these have changed: %s", {path: (facts.get(path), survey.facts.get(path)) for path in paths[:MANY]})
    path, more = paths[0], f" (and {len(paths) - 1} more)" if paths[1:] else ""
    old, new = facts.get(path, UNSET), survey.facts.get(path, UNSET)
    values = f" from {old.summary} to {new.summary}" if _is_number(old) and _is_number(new) else ""
    return Reason(f"{path} has changed{values}{more}", f"{path} keeps changing", _AS_TENSOR, routes)


def _is_number(fact: Any) -> bool:
    return isinstance(fact, Value) and issubclass(fact.kind, numbers.Real)


def _may_vary(place: Place, old: Any, new: Any, survey: Survey) -> bool:
    """A flag has just two values, and a 0 turns an optimizer's feature off, so those stay constants."""
    if survey.role_of(place) is Role.PINNED:
        return isinstance(old, tuple) and old[:-1] == new[:-1]
    if not (_is_number(old) and _is_number(new)) or bool in (old.kind, new.kind):
        return False
    is_setting = any(isinstance(ancestor.value, torch.optim.Optimizer) for ancestor in place.lineage())
    return not is_setting or not {old.summary, new.summary} & {"0", "0.0"}


def check_gradients(survey: Survey) -> None:
    """Refuse a step whose results depend on a gradient that another step has dropped."""
    for route, place in survey.followed.items():
        if survey.role_of(place) is Role.READ_GRADIENT and type(place.value) is away.Dropped:
            raise ExportError(
                f"the step uses {route.path}, which an earlier step has applied and not kept. Clear the gradients "
                "first, or wrap that step with keep_grads=True."
            )
