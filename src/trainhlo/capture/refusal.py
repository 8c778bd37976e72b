"""Turns an exception that the step raises while it is traced into a refusal that names the user's line."""

import contextlib
from collections.abc import Iterator

from trainhlo.aten.source import RefusalScope, lines_of, refuse
from trainhlo.eager.usage import THREAD_WAY_OUT, Usage
from trainhlo.errors import ExportError

UNKNOWN = "The cause is unknown; the original error is chained to this one."


@contextlib.contextmanager
def errors_as_refusals(usage: Usage) -> Iterator[None]:
    """Refuse the step if the block raises. An `ExportError` already explains itself, and passes."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        RefusalScope.current().stop_if_refused()  # the error may follow from that, and is no finding of its own
        cause = f"while it was traced, the step raised {type(error).__name__}: {str(error).strip().rstrip('.')}"
        if usage.handed_over_at is not None:
            refuse(f"the step hands work to another thread, and {cause}", THREAD_WAY_OUT, usage.handed_over_at, error)
        refuse(cause, UNKNOWN, lines_of(error), error)
