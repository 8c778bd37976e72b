"""Reads the `stablehlo.while` ops that count from 0 to a constant, as those of RNNs do."""

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo


def _returned(region: ir.Op) -> list[ir.Value]:
    return list(list(region.blocks[0].operations)[-1].operands)


def counter_of(loop: ir.Op) -> tuple[int, int] | None:
    """Return the position of a loop's counter and the number of its rounds, or None for another kind of loop."""
    condition, body = loop.regions
    (goes_on,), arguments = _returned(condition), list(condition.blocks[0].arguments)
    if ir.producer(goes_on) != "stablehlo.compare" or goes_on.owner.operands[0] not in arguments:
        return None
    position, rounds = arguments.index(goes_on.owner.operands[0]), ir.integer(goes_on.owner.operands[1])
    moved = _returned(body)[position]
    counts = (
        stablehlo.ComparisonDirectionAttr(goes_on.owner.attributes["comparison_direction"]).value == "LT"
        and ir.integer(loop.operands[position]) == 0
        and ir.producer(moved) == "stablehlo.add"
        and moved.owner.operands[0] == body.blocks[0].arguments[position]
        and ir.integer(moved.owner.operands[1]) == 1
    )
    return (position, rounds) if counts and rounds is not None else None


def repetitions(op: ir.Op) -> int:
    """Return how often an op runs for one run of its function. A loop of unknown length counts once."""
    count = 1
    while (op := op.parent).name != "func.func":
        count *= counter[1] if op.name == "stablehlo.while" and (counter := counter_of(op)) else 1
    return count
