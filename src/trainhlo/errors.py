"""Every error that trainhlo raises on purpose derives from `Error`."""


class Error(Exception):
    """Base class of trainhlo's errors."""


class ExportError(Error):
    """The step cannot become a program that trains as PyTorch does."""


class ArtifactError(Error):
    """A saved step or state is missing, damaged or inconsistent, or cannot be written."""


class ArgumentError(Error, ValueError):
    """A batch, a state or an option is not what the step takes."""


class CompileError(Error):
    """A runtime is unavailable, or rejects the module."""


class VerificationError(Error):
    """A runtime's results differ from eager PyTorch's, or there is no reference to compare with."""


class FrozenValueWarning(UserWarning):
    """A Python value that the step reads has changed since the export, and the program goes on with the old one."""
