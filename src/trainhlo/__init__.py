"""Export a whole PyTorch training step as one StableHLO program, and train from it."""

from importlib import import_module
from typing import Any

from trainhlo.errors import ArgumentError, ArtifactError, CompileError, Error, ExportError, VerificationError

__version__ = "0.1.0"

# Imported on first use: loading, verifying and training must work where torch is not installed.
_HOMES = {
    "Case": "artifact.reference",
    "Composite": "composites",
    "DataParallel": "run.parallel",
    "ExportedStep": "artifact.step",
    "Reference": "artifact.reference",
    "Signature": "artifact.signature",
    "TensorSpec": "artifact.signature",
    "bisect": "bisection",
    "composite": "composites",
    "export": "exporting",
    "load": "artifact.step",
    "load_state": "artifact.state",
    "named_state": "capture.state",
    "record_reference": "capture.reference",
    "restore": "capture.restore",
    "save_state": "artifact.state",
    "standard_composites": "composites",
    "step_scheduler": "schedules",
    "verify": "verification",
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
