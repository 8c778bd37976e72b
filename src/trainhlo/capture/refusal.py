"""Turns an exception that the step raises while it is traced into a refusal that names the user's line."""

import contextlib
import traceback
from collections.abc import Iterator

from trainhlo.aten.source import Line, refuse, written_by
from trainhlo.errors import ExportError


@contextlib.contextmanager
def errors_as_refusals() -> Iterator[None]:
    """Refuse the step if the block raises. An `ExportError` already explains itself, and passes."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        refuse(
            f"the step raised {type(error).__name__}: {str(error).strip().rstrip('.')}",
            "If it runs in eager PyTorch, this line needs real data, which tracing does not have.",
            [Line(f.filename, f.lineno or 0, f.name) for f in frames if written_by(f.filename) != "framework"],
            error,
        )
