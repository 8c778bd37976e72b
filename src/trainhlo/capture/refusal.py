"""Turns an exception that the step raises while it is traced into a refusal that names the user's line."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainhlo.aten import torch_private
from trainhlo.aten.source import RefusalScope, lines_of, refuse, written_by
from trainhlo.capture.bytecode import flow_of
from trainhlo.errors import ExportError
from trainhlo.objects.usage import THREAD_WAY_OUT, Usage

UNKNOWN = "The cause is unknown; the original error is chained to this one."


def is_raised_on_purpose(error: BaseException) -> bool:
    """Return whether an exception comes from the step's own `raise` or `sys.exit`, and so is no fault of tracing."""
    entry: Any = error.__traceback__
    while entry.tb_next:
        entry = entry.tb_next
    frame = entry.tb_frame
    is_public = frame.f_globals.get("__name__", "").startswith(("torch.optim.", "torch.nn.utils."))
    is_public |= torch_private.is_assertion(frame.f_code)
    is_raise = flow_of(frame.f_code).instruction(entry.tb_lasti).opname == "RAISE_VARARGS"
    return isinstance(error, SystemExit) or (
        is_raise and (is_public or written_by(frame.f_code.co_filename) != "framework")
    )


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
