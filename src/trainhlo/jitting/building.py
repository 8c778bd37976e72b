"""Exports, compiles and verifies one program for the present call."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhlo import cache, progress
from trainhlo.artifact.state_names import GRADIENT, VARIABLE, owner_of
from trainhlo.aten.graph import Meta
from trainhlo.aten.source import Code
from trainhlo.capture.feature import Feature
from trainhlo.capture.session import Session
from trainhlo.capture.state import Changing
from trainhlo.errors import ExportError, VerificationError
from trainhlo.exported import Kernels, Target, check_runs_meshes
from trainhlo.exporting import Options, export_variants
from trainhlo.hlo.jax_private import platform_version
from trainhlo.jitting.assignments import FindAssignments
from trainhlo.jitting.calls import PartialVariant
from trainhlo.jitting.effects import Activations, Effects
from trainhlo.jitting.gradients import FindGradients
from trainhlo.jitting.homes import FindHomes
from trainhlo.jitting.program import LoopProgram, step_error
from trainhlo.jitting.routes import Route, spot
from trainhlo.jitting.survey import Reach
from trainhlo.job import host_key
from trainhlo.objects.entries import Entry, Variable, is_number, number_dtype
from trainhlo.objects.observers import sized_observers
from trainhlo.objects.place import Place, Via
from trainhlo.objects.snapshot import Snapshot
from trainhlo.objects.step import Step
from trainhlo.objects.variants import Variant
from trainhlo.run.mesh import Mesh, for_any_batch
from trainhlo.run.protocol import Executable, Runtime, find_factory
from trainhlo.run.xla.executable import find_device, keeping_executables
from trainhlo.tools.rounding import checked_precision
from trainhlo.tools.verification import compare, require_judgement

_PASSED = "passed"


@dataclass
class Lessons:
    """What one export has learnt of a step, so that the export for another shape need not search again."""

    step: Step  # without its objects
    variables: dict[Route, Variable]  # without their places


class LoopStep(Step):
    """A step whose objects the loop changes too. What the loop changes at the `varying` routes is state."""

    def __init__(
        self,
        variants: list[Variant],
        declared: Mapping[str, Any] | None,
        passed: dict[str, Any],
        varying: Collection[Route],
        lessons: Lessons | None = None,
    ) -> None:
        super().__init__(variants, declared)
        self.passed, self._varying, self._known = passed, varying, lessons.variables if lessons else {}
        if lessons:
            self.learn_from(lessons.step)

    def find_objects(self) -> None:
        super().find_objects()
        if not self._varying and not self._known:
            return
        walk, entries = self.walk(), self.entries()
        for route, variable in self._known.items():
            place = route.follow(walk.contents)
            if place.label == GRADIENT:
                place = Place(Place.root("", place.holder), Via.ATTRIBUTE, GRADIENT, None)
            self.variables[variable.name] = dataclasses.replace(variable, place=place)
        paths = {spot(place): path for path, place in reversed(walk.places.items())}
        for place in (route.follow(walk.contents) for route in self._varying):
            names = [name for name, entry in entries.items() if _is_at(entry.place, place)]
            self.attempts.memory(Changing).names.update(names)
            path = paths.get(spot(place))
            if path and not names and is_number(place.value) and place.can_set and not place.is_hidden:
                meta, owner = Meta((), number_dtype(place.value)), owner_of(path, self.objects)
                self.variables.setdefault(path, Variable(path, VARIABLE, owner, place, meta=meta, is_number=True))

    def snapshot(self, *args: Any, **kwargs: Any) -> Snapshot:
        """A variable that the step's code never names would pass for another thread's, and keep its traced number."""
        snapshot = super().snapshot(*args, **kwargs)
        for variable in self.variables.values():
            if variable.is_number and variable.get() is not None:
                snapshot.also(functools.partial(variable.place.set, variable.get()))
        return snapshot

    def entries(self) -> dict[str, Entry]:
        activations = self.attempts.memory(Activations)
        return {
            name: entry for name, entry in super().entries().items() if entry.is_variable or name not in activations
        }

    def lessons(self, effects: Effects) -> Lessons:
        """The shape of a tensor that the step rebinds may follow that of the batch, so those are found anew."""
        known = (x for x in self.variables.values() if x.is_number or x.is_gradient or not x.is_rebound)
        nowhere, learnt = Place.root("", None), Step([Variant.of(int, (), None)], None)
        learnt.learn_from(self)
        return Lessons(
            learnt,
            {
                effects.homes[x.name][0]: dataclasses.replace(x, place=nowhere)
                for x in known
                if effects.homes.get(x.name)
            },
        )


def _is_at(of_entry: Place, place: Place) -> bool:
    if isinstance(place.value, torch.Tensor):
        return of_entry.get() is place.value
    return of_entry.via is not Via.ELEMENT and of_entry.location() == spot(place)


@dataclass
class Builder:
    """The options of one jitted step, and the executables that it has."""

    declared: Mapping[str, Any] | None
    options: Options
    runtime: Runtime
    device: Any
    kernels: Kernels
    precision: str | None
    verifies: bool
    keeps_gradients: bool
    _executables: dict[bytes, Executable] = field(default_factory=dict)

    def __post_init__(self) -> None:
        find_factory(self.runtime)
        self.precision = checked_precision(self.precision)
        if isinstance(self.device, Mesh):
            check_runs_meshes(self.runtime, self.device)

    def build(
        self, variant: PartialVariant, passed: dict[str, Any], varying: Collection[Route], lessons: Lessons | None
    ) -> tuple[LoopProgram, Lessons]:
        """One eager call is enough if another shape was probed, as with `lessons`, or this one in another process."""
        step = LoopStep([variant], self.declared, passed, varying, lessons)
        step.follows_loop, reported, found = True, dict[str, Route](), list[Effects]()
        step.variants[0].reported = reported  # type: ignore[attr-defined]

        def features(session: Session) -> list[Feature]:
            found[:] = [Effects(reported)]
            homes = FindHomes(session, found[0])
            return [
                homes,
                FindAssignments(session, found[0], homes),
                FindGradients(session, found[0], self.keeps_gradients),
            ]

        digest, key, probes = b"", tuple[object, ...](), True

        def revise(options: Options, modules: list[bytes], constants: dict[str, Any]) -> Options:
            nonlocal digest, key, probes
            digest = hashlib.sha256(modules[0]).digest()
            key = self._key(digest, step, constants)
            # Another situation may have led to the same module, or another process.
            has_passed = digest in self._executables or bool(key and cache.read(*key) == _PASSED)
            probes = not has_passed and lessons is None
            return dataclasses.replace(options, probes=probes, records=self.verifies and not has_passed)

        options = dataclasses.replace(self.options, features=features, revise=revise)
        try:
            job = export_variants(step, options, as_job=True)
        except ExportError as error:
            if Code.FAILS_IN_EAGER in error.codes and error.__cause__:  # as on a label that is out of range
                raise step_error(str(error), [type(error.__cause__)]) from error.__cause__
            raise
        (exported,), (effects,) = job[variant.name].programs, found
        if digest not in self._executables:
            self._executables[digest] = self._compiled(job.targets(kernels=self.kernels)[0], is_probed=probes)
        if key and probes:
            cache.write(_PASSED, *key)
        host, executable = _host(self.runtime, self.device), self._executables[digest]
        with sized_observers(step.objects) as sizes:
            sizes.pop_all()
        lazy = {
            spec.name: exported.contents.state[spec.name]
            for spec in exported.signature.state
            if spec.name in effects.lazy
        }
        return LoopProgram(exported.signature, executable, host, effects, Reach(step), lazy), step.lessons(effects)

    def _key(self, digest: bytes, step: Step, constants: dict[str, Any]) -> tuple[object, ...]:
        """List all that the outcome of a program's checks follows from, or nothing if that cannot be known."""
        is_plain_xla = self.runtime == "xla" and not self.kernels and not isinstance(self.device, Mesh)
        if not (is_plain_xla and self.verifies and self.options.check):
            return ()
        device = find_device(self.device)
        of_step = digest, sorted(step.usage.sources), sorted(constants.items())
        return *of_step, torch.__version__, device.device_kind, platform_version(device), self.precision

    def _compiled(self, target: Target, is_probed: bool) -> Executable:
        exported = target.program
        device = for_any_batch(self.device, exported.signature) if isinstance(self.device, Mesh) else self.device
        with progress.shown("compile"):
            with keeping_executables():
                executable = target._replace(device=device).executable(self.runtime)
            if exported.reference is not None:
                report = compare(exported, self.runtime, None, None, "", self.precision, True, executable)
                if report.mismatches:
                    raise VerificationError(f"{report}\nThis program has not trained. verify=False would let it.")
                if is_probed:
                    require_judgement(exported, report)
        return executable


_HOSTS: dict[tuple[Any, ...], tuple[Any, ...]] = {}


def _host(runtime: Runtime, device: Any) -> object:
    """Return the same object for the same runtime and device, whichever jitted function names them."""
    return _HOSTS.setdefault(host_key(runtime, device), (runtime, device))
