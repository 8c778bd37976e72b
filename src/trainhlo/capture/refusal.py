"""Turns an exception that the step raises while it is traced into a refusal that names the user's line."""

import contextlib
from collections.abc import Iterator

from trainhlo.aten.source import lines_of, refuse
from trainhlo.errors import ExportError


@contextlib.contextmanager
def errors_as_refusals() -> Iterator[None]:
    """Refuse the step if the block raises. An `ExportError` already explains itself, and passes."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        refuse(
            f"the step raised {type(error).__name__}: {str(error).strip().rstrip('.')}",
            "If it runs in eager PyTorch, this line needs real data, which tracing does not have.",
            lines_of(error),
            error,
        )
