"""Every error that trainhlo raises on purpose derives from `Error`."""

from typing import Any


def printable(text: str, keep: str = "") -> str:
    """Escape the characters with which a name from an artifact could steer a terminal, but for those in `keep`."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


class Error(Exception):
    """Base class of trainhlo's errors."""

    def __str__(self) -> str:
        return printable(Exception.__str__(self), keep="\n\t")


class ExportError(Error):
    """The step cannot become a program that trains as PyTorch does."""

    codes: frozenset[Any] = frozenset()  # the kinds of its reasons, for the library's own use


class ArtifactError(Error):
    """A saved step or state is missing, damaged or inconsistent, or cannot be written."""


class ArgumentError(Error, ValueError):
    """A batch, a state or an option is not what the step takes, or a frozen value has changed. Also a ValueError."""


class UnknownStepError(ArgumentError, KeyError):
    """A job has no step of that name. It is a `KeyError` too, since a job is a mapping."""


class CompileError(Error):
    """A runtime is unavailable, or rejects the module."""


class VerificationError(Error):
    """A runtime's results differ from eager PyTorch's, or there is no reference to compare with."""


class StepError(Error):
    """A check has failed, where the Python step would have raised. The message names your line.

    Attributes:
        state: The state as it was before the call. The dict that the call was given holds it too.
    """

    def __init__(self, message: str, state: dict[str, Any] | None = None) -> None:
        Exception.__init__(self, message)  # under `jit`, the next base is the class that eager PyTorch raises
        self.state = state
