"""Export a whole PyTorch training step as one StableHLO program, and train from it.

`export` makes an `ExportedStep` of a step function, `verify` checks a runtime against eager PyTorch, and
`ExportedStep.compile` gives the function that trains. `export_steps` makes a job of several steps over one state.
`load` opens a saved step or job, also without PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainhlo.errors import ArgumentError, ArtifactError, CompileError, Error, ExportError, VerificationError
from trainhlo.errors import FrozenValueWarning as FrozenValueWarning
from trainhlo.errors import StepError as StepError
from trainhlo.version import __version__ as __version__

if TYPE_CHECKING:  # so that editors and type checkers see what `__getattr__` gives
    from trainhlo.artifact.folder import check_destination as check_destination
    from trainhlo.artifact.reference import Case as Case
    from trainhlo.artifact.reference import Reference as Reference
    from trainhlo.artifact.signature import Signature as Signature
    from trainhlo.artifact.signature import TensorSpec as TensorSpec
    from trainhlo.artifact.state import load_state as load_state
    from trainhlo.artifact.state import save_state as save_state
    from trainhlo.capture.composites.spec import Composite as Composite
    from trainhlo.capture.composites.spec import composite as composite
    from trainhlo.capture.composites.spec import standard_composites as standard_composites
    from trainhlo.diagnose.bisection import bisect as bisect
    from trainhlo.diagnose.bisection import find_faults as find_faults
    from trainhlo.diagnose.verification import verify as verify
    from trainhlo.eager.forms import Example as Example
    from trainhlo.eager.host.restore import restore as restore
    from trainhlo.eager.host.schedules import step_scheduler as step_scheduler
    from trainhlo.eager.naming import named_state as named_state
    from trainhlo.eager.reference.record import record_reference as record_reference
    from trainhlo.exported import ExportedStep as ExportedStep
    from trainhlo.exporting import export as export
    from trainhlo.exporting import export_steps as export_steps
    from trainhlo.job import ExportedJob as ExportedJob
    from trainhlo.job import JobStep as JobStep
    from trainhlo.job import load as load
    from trainhlo.routes.arguments import arrange_arguments as arrange_arguments
    from trainhlo.routes.first_step import Update as Update
    from trainhlo.routes.keyed_draws import keyed_draws as keyed_draws
    from trainhlo.routes.route import Route as Route
    from trainhlo.run.xla.parallel import DataParallel as DataParallel

# Imported on first use: loading, verifying and training must work where torch is not installed.
_HOMES = {
    "Case": "artifact.reference",
    "Composite": "capture.composites.spec",
    "DataParallel": "run.xla.parallel",
    "Example": "eager.forms",
    "ExportedJob": "job",
    "ExportedStep": "exported",
    "JobStep": "job",
    "Reference": "artifact.reference",
    "Route": "routes.route",
    "Signature": "artifact.signature",
    "TensorSpec": "artifact.signature",
    "Update": "routes.first_step",
    "arrange_arguments": "routes.arguments",
    "bisect": "diagnose.bisection",
    "check_destination": "artifact.folder",
    "composite": "capture.composites.spec",
    "export": "exporting",
    "export_steps": "exporting",
    "find_faults": "diagnose.bisection",
    "keyed_draws": "routes.keyed_draws",
    "load": "job",
    "load_state": "artifact.state",
    "named_state": "eager.naming",
    "record_reference": "eager.reference.record",
    "restore": "eager.host.restore",
    "save_state": "artifact.state",
    "standard_composites": "capture.composites.spec",
    "step_scheduler": "eager.host.schedules",
    "verify": "diagnose.verification",
}

__all__ = ["ArgumentError", "ArtifactError", "CompileError", "Error", "ExportError", "VerificationError"]
__all__ += ["FrozenValueWarning", "StepError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainhlo' has no attribute {name!r}")
    try:
        return getattr(import_module(f"trainhlo.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise Error(f"trainhlo.{name} needs PyTorch, which is not installed: pip install torch") from error


def __dir__() -> list[str]:
    return sorted(__all__)
