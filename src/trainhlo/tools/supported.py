"""Compares a step's ops with a user's list of the ops that a runtime has."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainhlo.errors import ArgumentError, printable
from trainhlo.exported import ExportedStep
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo
from trainhlo.passes.kernels import composite_names
from trainhlo.tools.inspection import executed_ops, table
from trainhlo.tools.op_list import key_of, read_op_list

_LAYERS_SHOWN = 4


class OpList:
    """A user's file of the ops and composites that a runtime has. Call it with a name."""

    def __init__(self, path: Path, programs: Sequence[ExportedStep]) -> None:
        known = {key_of(cls.OPERATION_NAME) for cls in vars(stablehlo).values() if hasattr(cls, "OPERATION_NAME")}
        known |= set(map(key_of, (*ir.STRUCTURE, "func.call", "func", "call")))
        for program in programs:
            with ir.opened(program.module) as module:
                known |= set(map(key_of, composite_names(module)))
        names = read_op_list(path, known)
        self.path, self._listed = path, set(map(key_of, names))
        self.unknown = [name for name in dict.fromkeys(names) if key_of(name) not in known]
        if not self._listed & known:
            raise ArgumentError(f"{path} names no StableHLO op: list them as in 'add, dot_general, stablehlo.reduce'")

    def __call__(self, name: str) -> bool:
        return key_of(name) in self._listed


def find_missing(programs: Sequence[ExportedStep], path: Path) -> dict[str, Any]:
    """Find the ops that the programs need and the list lacks. A listed composite needs no decomposition."""
    has, counts, composites = OpList(path, programs), Counter[str](), Counter[str]()
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for program in programs:
        with ir.opened(program.module) as module:
            for op, origin in executed_ops(module, has_kernel=has):
                if op.name == "stablehlo.composite":
                    composites[op.attributes["name"].value] += 1
                if not has(op.name):
                    counts[op.name] += 1
                    if place := origin.layer or origin.source or origin.phase:
                        layers[op.name][place] = None
    return {
        "missing": {name: {"count": count, "layers": list(layers[name])} for name, count in sorted(counts.items())},
        "composites": dict(sorted(composites.items())),
        "unknown": has.unknown,
    }


def format_missing(found: dict[str, Any]) -> str:
    """Return what `trainhlo inspect --supported` prints for the result of `find_missing`."""

    def some(layers: list[str]) -> str:
        more = f" and {len(layers) - _LAYERS_SHOWN} more" if len(layers) > _LAYERS_SHOWN else ""
        return ", ".join(layers[:_LAYERS_SHOWN]) + more

    missing = found["missing"]
    lines = [f"Missing from the list: {len(missing)}" if missing else "The list has every op that the step needs."]
    lines += table([(name, entry["count"], some(entry["layers"])) for name, entry in missing.items()])
    if missing and not any(entry["layers"] for entry in missing.values()):
        lines.append("Export with export_node_metadata=True to see which layers need them.")
    if missing:
        lines.append("trainhlo convert --supported rewrites them with the listed ops, where it can.")
    if found["composites"]:
        lines.append("Composites without a kernel in the list, which need the ops of their decompositions:")
        lines += table(list(found["composites"].items()))
    if found["unknown"]:
        lines.append(f"Ignored, as neither StableHLO ops nor this step's composites: {', '.join(found['unknown'])}")
    return "\n".join(map(printable, lines))
