"""Export a whole PyTorch training step as one StableHLO program, and train from it."""

from importlib import import_module
from typing import Any

from trainhlo.errors import ArgumentError, ArtifactError, CompileError, Error, ExportError, VerificationError
from trainhlo.version import __version__ as __version__

# Imported on first use: loading, verifying and training must work where torch is not installed.
_HOMES = {
    "Case": "artifact.reference",
    "Composite": "capture.composites.spec",
    "DataParallel": "run.xla.parallel",
    "ExportedStep": "exported",
    "Reference": "artifact.reference",
    "Signature": "artifact.signature",
    "TensorSpec": "artifact.signature",
    "bisect": "diagnose.bisection",
    "composite": "capture.composites.spec",
    "export": "exporting",
    "load": "exported",
    "load_state": "artifact.state",
    "named_state": "eager.naming",
    "record_reference": "eager.record_reference",
    "restore": "eager.restore",
    "save_state": "artifact.state",
    "standard_composites": "capture.composites.spec",
    "step_scheduler": "eager.schedules",
    "verify": "diagnose.verification",
}

__all__ = ["ArgumentError", "ArtifactError", "CompileError", "Error", "ExportError", "VerificationError"]
__all__ += list(_HOMES)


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
