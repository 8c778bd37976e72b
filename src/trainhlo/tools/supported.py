"""Compares a step's ops with a user's list of the ops that a runtime has."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from trainhlo.errors import ArgumentError, printable
from trainhlo.exported import ExportedStep
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import stablehlo
from trainhlo.passes.fitting.search import absent_dtypes, has_kernel
from trainhlo.passes.kernels import composite_names
from trainhlo.tools.inspection import executed_ops, table
from trainhlo.tools.op_list import key_of, read_op_list

_LAYERS_SHOWN = 4


class OpList:
    """A user's file of the ops and composites that a runtime has. Call it with a name, and perhaps with dtypes."""

    def __init__(self, path: Path, programs: Sequence[ExportedStep]) -> None:
        known = {key_of(cls.OPERATION_NAME) for cls in vars(stablehlo).values() if hasattr(cls, "OPERATION_NAME")}
        known |= set(map(key_of, (*ir.STRUCTURE, "func.call", "func", "call")))
        for program in programs:
            with ir.opened(program.module) as module:
                known |= set(map(key_of, composite_names(module)))
        entries = read_op_list(path, known)
        self.path, self._dtypes = path, defaultdict[str, set[str | None]](set)
        for name, dtype in entries:
            self._dtypes[key_of(name)].add(dtype)
        self.unknown = list(dict.fromkeys(name for name, _ in entries if key_of(name) not in known))
        if not self._dtypes.keys() & known:
            raise ArgumentError(f"{path} names no StableHLO op: list them as in 'add, dot_general, stablehlo.reduce'")

    def __call__(self, name: str, dtypes: Collection[str] = ()) -> bool:
        listed = self._dtypes.get(key_of(name), set())
        return bool(listed) and (None in listed or listed.issuperset(dtypes))


def find_missing(programs: Sequence[ExportedStep], path: Path) -> dict[str, Any]:
    """Find the ops that the programs need and the list lacks. A listed composite needs no decomposition."""
    has, counts, composites = OpList(path, programs), Counter[str](), Counter[str]()
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    dtypes: dict[str, set[str]] = defaultdict(set)  # that a listed op lacks
    for program in programs:
        with ir.opened(program.module) as module:
            for op, origin in executed_ops(module, has_kernel=lambda op: has_kernel(has, op)):
                if op.name == "stablehlo.composite":
                    composites[op.attributes["name"].value] += 1
                if not has(op.name, needed := ir.computed_dtypes(op)):
                    counts[op.name] += 1
                    dtypes[op.name].update(absent_dtypes(has, op.name, needed))
                    if place := origin.layer or origin.source or origin.phase:
                        layers[op.name][place] = None
    return {
        "missing": {
            name: {"count": count, "layers": list(layers[name])}
            | ({"dtypes": sorted(dtypes[name])} if dtypes[name] else {})
            for name, count in sorted(counts.items())
        },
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
    lines += table(
        [
            (" ".join([name, *entry.get("dtypes", ())]), entry["count"], some(entry["layers"]))
            for name, entry in missing.items()
        ]
    )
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
