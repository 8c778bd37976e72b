"""Export a whole PyTorch training step as one StableHLO program, and train from it.

`jit` runs a step function inside your own loop. `export` makes an `ExportedStep` of one, `verify` checks a runtime
against eager PyTorch, and `ExportedStep.compile` gives the function that trains. `export_steps` makes a job of several
steps over one state. `load` opens a saved step or job, also without PyTorch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainhlo.errors import ArgumentError, ArtifactError, CompileError, Error, ExportError, VerificationError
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
    from trainhlo.exported import ExportedStep as ExportedStep
    from trainhlo.exporting import export as export
    from trainhlo.exporting import export_steps as export_steps
    from trainhlo.features.composites.spec import Composite as Composite
    from trainhlo.features.composites.spec import composite as composite
    from trainhlo.features.composites.spec import standard_composites as standard_composites
    from trainhlo.jitting.function import jit as jit
    from trainhlo.job import ExportedJob as ExportedJob
    from trainhlo.job import JobStep as JobStep
    from trainhlo.job import load as load
    from trainhlo.objects.naming import named_state as named_state
    from trainhlo.objects.variants import Example as Example
    from trainhlo.reference.record import record_reference as record_reference
    from trainhlo.restoring import restore as restore
    from trainhlo.run.mesh import DataParallel as DataParallel
    from trainhlo.run.mesh import Mesh as Mesh
    from trainhlo.run.protocol import module_types as module_types
    from trainhlo.schedules import step_scheduler as step_scheduler
    from trainhlo.tools.bisection import bisect as bisect
    from trainhlo.tools.bisection import find_faults as find_faults
    from trainhlo.tools.routes.arguments import arrange_arguments as arrange_arguments
    from trainhlo.tools.routes.first_step import Update as Update
    from trainhlo.tools.routes.keyed_draws import keyed_draws as keyed_draws
    from trainhlo.tools.routes.route import Route as Route
    from trainhlo.tools.verification import verify as verify

# Imported on first use: loading, verifying and training must work where torch is not installed.
_HOMES = {
    "Case": "artifact.reference",
    "Composite": "features.composites.spec",
    "DataParallel": "run.mesh",
    "Example": "objects.variants",
    "ExportedJob": "job",
    "ExportedStep": "exported",
    "JobStep": "job",
    "Mesh": "run.mesh",
    "Reference": "artifact.reference",
    "Route": "tools.routes.route",
    "Signature": "artifact.signature",
    "TensorSpec": "artifact.signature",
    "Update": "tools.routes.first_step",
    "arrange_arguments": "tools.routes.arguments",
    "bisect": "tools.bisection",
    "check_destination": "artifact.folder",
    "composite": "features.composites.spec",
    "export": "exporting",
    "export_steps": "exporting",
    "find_faults": "tools.bisection",
    "jit": "jitting.function",
    "keyed_draws": "tools.routes.keyed_draws",
    "load": "job",
    "load_state": "artifact.state",
    "module_types": "run.protocol",
    "named_state": "objects.naming",
    "record_reference": "reference.record",
    "restore": "restoring",
    "save_state": "artifact.state",
    "standard_composites": "features.composites.spec",
    "step_scheduler": "schedules",
    "verify": "tools.verification",
}

__all__ = ["ArgumentError", "ArtifactError", "CompileError", "Error", "ExportError", "VerificationError"]
__all__ += ["StepError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainhlo' has no attribute {name!r}")
    # Importing JAX draws from NumPy's global generator, which the user's script may have seeded by now.
    generator = import_module("numpy.random")
    seeded = None if "jax" in sys.modules else generator.get_state()
    try:
        return getattr(import_module(f"trainhlo.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise Error(f"trainhlo.{name} needs PyTorch, which is not installed: pip install torch") from error
    finally:
        if seeded is not None:
            generator.set_state(seeded)


def __dir__() -> list[str]:
    return sorted(__all__)
