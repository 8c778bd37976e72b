"""Every error that trainhlo raises on purpose derives from `Error`."""

from typing import Any

# The verdicts on a runtime that has not passed.
WRONG, REJECTED, CRASHED, HUNG = "wrong", "rejected", "crashed", "hung"
_LINES_SHOWN = 8  # of a runtime's stderr


def printable(text: str, keep: str = "") -> str:
    """Escape the characters with which a name from an artifact could steer a terminal, but for those in `keep`."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def last_lines(output: str) -> list[str]:
    return [line[:300] for line in output.splitlines() if line.strip()][-_LINES_SHOWN:]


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
    """A runtime is unavailable, or fails to compile or run the module.

    Attributes:
        verdict: "rejected" if it has raised, "crashed" or "hung".
        stderr: What it printed meanwhile, if it ran in a child process.
    """

    def __init__(self, message: str, verdict: str = REJECTED, stderr: str = "") -> None:
        super().__init__(message)
        self.verdict, self.stderr = verdict, stderr

    def __str__(self) -> str:
        printed = (f"\n  stderr: {printable(line)}" for line in last_lines(self.stderr))
        return super().__str__() + "".join(printed)


class VerificationError(Error):
    """A runtime's results are wrong, or there is nothing to judge them by.

    Attributes:
        verdict: "wrong", or None if the runtime could not be judged.
    """

    def __init__(self, message: str, verdict: str | None = None) -> None:
        super().__init__(message)
        self.verdict = verdict


class StepError(Error):
    """A check has failed, where the Python step would have raised. The message names your line.

    Attributes:
        state: The state as it was before the call. The dict that the call was given holds it too.
    """

    def __init__(self, message: str, state: dict[str, Any] | None = None) -> None:
        Exception.__init__(self, message)  # under `jit`, the next base is the class that eager PyTorch raises
        self.state = state
