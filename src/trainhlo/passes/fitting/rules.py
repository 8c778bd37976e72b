"""Holds the table of rules. A rule states one op as a JAX function of its operands, which may use any other op."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from trainhlo.hlo import ir

# Returns None for an op that it does not apply to. The arguments of the `partial` are hashable, so that equal ops
# share the work.
Rule = Callable[[ir.Op], "partial[Any] | None"]

RULES: dict[str, list[Rule]] = defaultdict(list)  # by op, the best first


class Unfit(Exception):
    """A rule would apply, but for the reason that this gives."""


def rule(name: str) -> Callable[[Rule], Rule]:
    """Add a rule for the StableHLO op of this name."""

    def add(function: Rule) -> Rule:
        RULES[f"stablehlo.{name}"].append(function)
        return function

    return add


def ints(op: ir.Op, name: str, default: int = 1) -> tuple[int, ...]:
    """Return an attribute that has one integer for each dimension of the first operand, if it is there at all."""
    return tuple(ir.ints(op.attributes[name])) if name in op.attributes else (default,) * op.operands[0].type.rank
