"""Rewrites a step with the ops on a user's list, and checks the result."""

from trainhlo.errors import ArgumentError, VerificationError
from trainhlo.exported import ExportedStep
from trainhlo.hlo import ir
from trainhlo.passes.fitting.search import Lacking, fit
from trainhlo.tools.inspection import table
from trainhlo.tools.supported import OpList
from trainhlo.tools.verification import compare

MAX_CHECKED_REPLICAS = 8  # each has a copy of the state on this machine


def fitted(program: ExportedStep, has: OpList) -> ExportedStep:
    """Return a program that has only listed ops. Raises `ArgumentError` for those that cannot be rewritten."""
    with ir.opened(program.module) as module:
        if lacking := fit(module, has):
            raise ArgumentError(_cannot_rewrite(lacking, has))
        result = program.with_module(ir.serialize(module))
    is_checked = program.reference and program.signature.replicas <= MAX_CHECKED_REPLICAS
    if is_checked and (wrong := compare(result, "xla", "cpu").mismatches):
        cause = "already before the rewrite" if compare(program, "xla", "cpu").mismatches else "after the rewrite"
        raise VerificationError(f"on XLA, the step differs from eager PyTorch {cause}: {wrong[0]}")
    return result


def _cannot_rewrite(lacking: Lacking, has: OpList) -> str:
    rows = [
        (name, f"would need {', or '.join(sorted(needs, key=len))}" if needs else "has no rewrite in this form")
        for name, needs in sorted(lacking.items())
    ]
    ignored = [f"Ignored in the list, as no ops: {', '.join(has.unknown)}"] if has.unknown else []
    advice = ["--narrow replaces the 64-bit types."] if any(name.endswith("64") for name in lacking) else []
    heading = f"these ops are not in {has.path}, and cannot be written with those that are:"
    return "\n".join([heading, *table(rows), *ignored, *advice])
