"""Defines `bisect` and `find_faults`, which decide where to search for the ops that a runtime gets wrong."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from trainhlo import progress
from trainhlo.errors import ArgumentError, CompileError, VerificationError
from trainhlo.exported import Exported, Target
from trainhlo.hlo import ir
from trainhlo.job import checked
from trainhlo.run.protocol import Runtime, find_factory, runtime_name
from trainhlo.tools.fault import Fault
from trainhlo.tools.op_search import Runner, Search
from trainhlo.tools.rounding import checked_precision
from trainhlo.tools.verification import compare


def bisect(
    exported: Exported,
    runtime: Runtime,
    device: Any = None,
    *,
    against: Runtime | None = None,
    precision: str | None = None,
) -> Fault | None:
    """Find the first op of a step that a runtime rejects or gets wrong.

    Args:
        exported: A step, a job, or one step of a job. It must have a reference.
        runtime: The runtime to examine, as for `ExportedStep.compile`.
        device: A device of that runtime.
        against: The runtime to trust. By default XLA on the CPU or, to examine that, StableHLO's interpreter.
        precision: As for `verify`. Since that is coarse, each op is then examined even if the whole step passes.

    Returns:
        The fault, which can be printed and saved as a reproducer, or None if the runtime passes `verify`.

    Raises:
        VerificationError: There is no reference, the trusted runtime fails too, or no run of ops shows the fault.
        CompileError: A runtime cannot be loaded.
        ArgumentError: A runtime's name or the precision is unknown.
    """
    with progress.shown("bisect"):
        return next(iter(_faults(exported, runtime, device, against, precision, limit=1)), None)


def find_faults(
    exported: Exported,
    runtime: Runtime,
    device: Any = None,
    *,
    against: Runtime | None = None,
    precision: str | None = None,
) -> list[Fault]:
    """Find every kind of op that a runtime rejects or gets wrong, in one run.

    Args:
        exported: As for `bisect`. So are the other arguments.
        runtime: The runtime to examine.
        device: A device of that runtime.
        against: The runtime to trust.
        precision: "bf16" or "tf32", for a chip that rounds the operands of matmuls.

    Returns:
        What `bisect` would give for the first faulty op of each name, in the order in which they are met.

    Raises:
        VerificationError: There is no reference, the trusted runtime fails too, or no run of ops shows the fault.
        CompileError: A runtime cannot be loaded.
        ArgumentError: A runtime's name or the precision is unknown.
    """
    with progress.shown("find faults"):
        return _faults(exported, runtime, device, against, precision, limit=None)


def _faults(
    exported: Exported, runtime: Runtime, device: Any, against: Runtime | None, precision: Any, limit: int | None
) -> list[Fault]:
    find_factory(runtime)
    precision, faults = checked_precision(precision), dict[str, Fault]()
    against = against or ("reference" if runtime == "xla" and device in (None, "cpu") else "xla")
    runners = Runner(runtime, device), Runner(against, "cpu" if against == "xla" else None)
    for target in checked(exported).targets(device):
        for fault in _search(target, *runners, precision, faults):
            faults.setdefault(" ".join(fault.ops), dataclasses.replace(fault, program=target.label))
            if len(faults) == limit:
                return list(faults.values())
    return list(faults.values())


def _search(
    target: Target, suspect: Runner, trusted: Runner, precision: str | None, known: dict[str, Fault]
) -> Iterator[Fault]:
    """Yield one program's faults. The caller adds each to `known`, whose kinds are not examined again."""
    exported, failing, passes_with = target.program, [0], None
    if exported.signature.replicas > 1:
        raise ArgumentError("ops are examined on one replica: use the step for one process, and then verify this one")
    try:
        report = compare(exported, suspect.runtime, target.device, None, target.label, precision, True)
        failing, passes_with = sorted({mismatch.case for mismatch in report.mismatches}), report.passes_with
        symptom = str(report.mismatches[0]) if failing else ""
    except CompileError as error:
        symptom = str(error)
    if not failing and not precision:
        return
    if wrong := compare(exported, trusted.runtime, trusted.device, label=target.label).mismatches:
        raise VerificationError(
            f"the trusted runtime, {runtime_name(trusted.runtime)}, also differs from eager PyTorch, so the module "
            f"itself is at fault: {wrong[0]}"
        )
    assert exported.reference is not None
    with ir.opened(exported.module) as module:
        search = Search(module, exported, suspect, trusted, precision, known)
        for index in dict.fromkeys([*failing, *range(len(exported.reference.cases))]):
            yield from (dataclasses.replace(fault, passes_with=passes_with) for fault in search.op_by_op(index))
        if search.has_met_fault or not failing:
            return
        fault = search.shortest_run(failing[0])
    if fault is None:
        raise VerificationError(
            f"{runtime_name(suspect.runtime)} runs the same ops correctly in a copy of @main without `{ir.ALIAS}`, "
            f"names and locations, so look at how it handles those: {symptom}"
        )
    yield dataclasses.replace(fault, passes_with=passes_with)
