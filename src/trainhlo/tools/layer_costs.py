"""Shares a step's FLOPs and bytes out among its layers, by the locations of its ops."""

from collections import Counter, defaultdict
from typing import Any

from trainhlo.artifact.arrays import scaled
from trainhlo.artifact.state_names import PARAMETER
from trainhlo.errors import ArgumentError
from trainhlo.exported import Target
from trainhlo.hlo import ir
from trainhlo.hlo.lifetimes import bytes_moved
from trainhlo.hlo.loops import repetitions
from trainhlo.tools.inspection import executed_ops, flops_of, table

_COLUMNS = {
    "flops": ("FLOPs", "FLOP"),
    "backward_flops": ("of them backward", "FLOP"),
    "bytes": ("read and written", "B"),
    "weight_bytes": ("weights", "B"),
}
_NO_LAYER = "(no layer)"


def by_layer(target: Target) -> list[dict[str, Any]]:
    """Return a row for each layer, in the order in which they first run. It leaves out the layers inside that one."""
    costs: dict[str, Counter[str]] = defaultdict(Counter)
    with ir.opened(target.program.module) as module:
        ops = [(op, origin) for op, origin in executed_ops(module) if op.parent.name in ir.CONTROL_FLOW]
        if ops and not any(origin for _, origin in ops):
            raise ArgumentError("the step does not know its layers: export it with export_node_metadata=True")
        for op, origin in ops:
            layer = origin.layer or ("(optimizer)" if origin.phase == "optimizer" else _NO_LAYER)
            rounds = repetitions(op)
            flops = flops_of(op) * rounds
            costs[layer].update(flops=flops, bytes=bytes_moved(op) * rounds)
            costs[layer].update(backward_flops=flops if origin.phase == "backward" else 0)
    for spec in target.program.signature.state:
        if spec.kind == PARAMETER:  # its own module may never be called, as attention's output projection is not
            owners = (layer for layer in costs if spec.name.startswith(f"{layer}."))
            costs[max(owners, key=len, default=_NO_LAYER)]["weight_bytes"] += target.program.signature.share(
                spec
            ).nbytes
    return [
        {"step": target.label, "layer": layer} | {key: cost[key] for key in _COLUMNS} for layer, cost in costs.items()
    ]


def format_rows(rows: list[dict[str, Any]]) -> str:
    """Return what `trainhlo inspect --by-layer` prints."""
    lines = []
    for step in dict.fromkeys(row["step"] for row in rows):
        own = [row for row in rows if row["step"] == step]
        own.append({"layer": "total"} | {key: sum(row[key] for row in own) for key in _COLUMNS})
        cells = [[row["layer"], *(scaled(row[key], unit) for key, (_, unit) in _COLUMNS.items())] for row in own]
        lines += table([[step or "layer", *(heading for heading, _ in _COLUMNS.values())], *cells])
    return "\n".join(lines)
