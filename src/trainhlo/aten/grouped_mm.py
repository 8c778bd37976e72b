"""Makes PyTorch's grouped matmul fit to judge a program, on offsets for which its CPU kernel has no true answer.

That kernel leaves the rows past the last offset unset. On offsets that fall it does not raise, and its gradients do not
match its result. A batch that is made up for the reference can have either kind.
"""

from typing import Any

import torch

from trainhlo.aten import preconditions, schemas, torch_private

OP = torch.ops.aten._grouped_mm.default


def strictly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Call the op as a program does: it raises on bad offsets, and what is in no group is zeros."""
    result = OP(*args, **kwargs)
    for holds, cause in preconditions.of_op(OP, args, kwargs):
        if not holds.all():
            raise RuntimeError(f"{OP}: {cause}")
    named = schemas.bind(OP, args, kwargs)
    if result.ndim == 2 and len(named["offs"]):
        (result if named["self"].ndim == 2 else result.T)[int(named["offs"][-1]) :] = 0
    return result


class Strict(torch_private.PlainDispatchMode):
    """A dispatch mode that calls this op `strictly`, and all others as they are."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return strictly(args, kwargs or {}) if op is OP else op(*args, **(kwargs or {}))
