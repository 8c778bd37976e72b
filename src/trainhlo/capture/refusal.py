"""Tells the step's own exceptions from those of tracing, and turns the latter into refusals."""

import contextlib
import re
import traceback
from collections.abc import Iterator

from trainhlo.aten import torch_private
from trainhlo.aten.source import Code, RefusalScope, is_ours, lines_of, refuse
from trainhlo.capture.assumptions import REPORT
from trainhlo.errors import Error, ExportError
from trainhlo.objects.usage import THREAD_WAY_OUT, Usage

UNKNOWN = "The cause is unknown; the original error is chained to this one."
_NOT_JSON = r"type (float|int|bool) is not JSON"  # which a real one would be
_OUR_TYPES = re.compile(rf"\b(Number|FakeTensor|_Tripwire|{_NOT_JSON})\b")


def would_raise_in_eager(error: BaseException) -> bool:
    """Return whether an exception is the step's own. A wrong answer makes a check of a refusal or the reverse."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_about_our_types = isinstance(error, (TypeError, AttributeError)) and _OUR_TYPES.search(str(error))
    if isinstance(error, Error) or (is_about_our_types and "NoneType" not in str(error)):
        return False
    return not is_ours(frame.f_code.co_filename) and not torch_private.is_internal(frame)


@contextlib.contextmanager
def errors_as_refusals(usage: Usage) -> Iterator[None]:
    """Refuse the step if the block raises. An `ExportError` already explains itself, and passes."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        RefusalScope.current().stop_if_refused()  # the error may follow from that, and is no finding of its own
        lines = lines_of(error)
        if operator := torch_private.higher_order_op(frame for frame, _ in traceback.walk_tb(error.__traceback__)):
            refuse(
                f"the step calls {operator}, which runs a function of yours in a compiler of its own",
                "For attention, use F.scaled_dot_product_attention with a mask. For a loop, use a `for` of fixed "
                "length, and keep the result of the last round that counts with torch.where.",
                lines,
                error,
            )
        cause = f"while it was traced, the step raised {type(error).__name__}: {str(error).strip().rstrip('.')}"
        if usage.handed_over_at is not None:
            refuse(f"the step hands work to another thread, and {cause}", THREAD_WAY_OUT, usage.handed_over_at, error)
        if isinstance(error, TypeError) and re.search(_NOT_JSON, str(error)):
            refuse(*REPORT, lines, error)
        refuse(cause, UNKNOWN, lines, error, Code.UNKNOWN_CAUSE)
