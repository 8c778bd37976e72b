"""Rewrites of a StableHLO module.

A pass is a plain function that takes a parsed module, changes it in place and returns it. Each has its reason in its
docstring. A runner is a list of passes, applied to a copy as it compiles: the saved module never changes.
"""

from collections.abc import Callable, Iterable

from trainhlo.hlo import ir

Pass = Callable[[ir.Module], ir.Module]


def apply_passes(bytecode: bytes, passes: Iterable[Pass]) -> bytes:
    """Parse portable bytecode, run the passes on it in order, and return the result as portable bytecode."""
    with ir.opened(bytecode) as module:
        for rewrite in passes:
            module = rewrite(module)
        return ir.serialize(module)
