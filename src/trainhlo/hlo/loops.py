"""Reads the `stablehlo.while` ops that count from 0 to a constant, as those of RNNs and of grouped matmuls do."""

from typing import NamedTuple

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo


class Counter(NamedTuple):
    """The value with which a loop counts its rounds."""

    position: int  # among the loop's operands
    rounds: int  # at most
    may_end_early: bool  # the loop has a further condition


def _returned(region: ir.Op) -> list[ir.Value]:
    return list(list(region.blocks[0].operations)[-1].operands)


def _terms(condition: ir.Value) -> list[ir.Value]:
    """List the conditions that must all hold for this one to."""
    if ir.producer(condition) != "stablehlo.and":
        return [condition]
    return [term for operand in condition.owner.operands for term in _terms(operand)]


def counter_of(loop: ir.Op) -> Counter | None:
    """Return a loop's counter, or None for another kind of loop."""
    condition, body = loop.regions
    terms, arguments = _terms(_returned(condition)[0]), list(condition.blocks[0].arguments)
    for term in terms:
        if ir.producer(term) != "stablehlo.compare" or term.owner.operands[0] not in arguments:
            continue
        position, rounds = arguments.index(term.owner.operands[0]), ir.integer(term.owner.operands[1])
        moved = _returned(body)[position]
        counts = (
            stablehlo.ComparisonDirectionAttr(term.owner.attributes["comparison_direction"]).value == "LT"
            and ir.integer(loop.operands[position]) == 0
            and ir.producer(moved) == "stablehlo.add"
            and moved.owner.operands[0] == body.blocks[0].arguments[position]
            and ir.integer(moved.owner.operands[1]) == 1
        )
        if counts and rounds is not None:
            return Counter(position, rounds, len(terms) > 1)
    return None


def repetitions(op: ir.Op) -> int:
    """Return how often an op runs at most for one run of its function. A loop without a counter counts once."""
    count = 1
    while (op := op.parent).name != "func.func":
        count *= counter.rounds if op.name == "stablehlo.while" and (counter := counter_of(op)) else 1
    return count
