"""Writes and reads where an op came from in the PyTorch program, which is kept in its location.

In full that is one name, a JSON object and the ATen op, as `lower/metadata.py` and torch_xla write it. Most of it is
two stacks, which differ from op to op only at their ends. So a saved location has each stack as a chain of names,
innermost first, and MLIR stores each link once. Around it all is a path, such as `backward/model/mlp/aten.mm`, by
which viewers fold the graph.
"""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir

_FRAMES, _LAYERS = "stack_trace", "nn_module_stack"


@dataclass(frozen=True)
class Origin:
    """An op's layer and source line. All fields are empty unless the export had `export_node_metadata=True`."""

    layer: str = ""  # the innermost module's path
    layer_type: str = ""
    source: str = ""  # file and line
    code: str = ""
    phase: str = ""
    aten: str = ""

    @staticmethod
    def of(op: ir.Op) -> "Origin":
        return _parse(full_name(op.location))

    def __bool__(self) -> bool:
        return any(vars(self).values())


def _fields(name: str) -> tuple[dict[str, Any], str]:
    """Split a name into its JSON object, which is empty if there is none, and the rest."""
    try:
        metadata, end = json.JSONDecoder().raw_decode(name)
    except (ValueError, RecursionError):
        return {}, name
    return (metadata, name[end:]) if isinstance(metadata, dict) else ({}, name)


@functools.lru_cache(maxsize=4096)
def _parse(name: str) -> Origin:
    metadata, aten = _fields(name)
    if not metadata:
        return Origin()
    modules = metadata.get(_LAYERS)
    layer, layer_type = list(modules.items())[-1] if modules and isinstance(modules, dict) else ("", "")
    frames = re.findall(r'File "(.*)", line (\d+).*(?:\n +(?!File ")(\S.*))?', str(metadata.get(_FRAMES) or ""))
    file, line, code = frames[-1] if frames else ("", "", "")
    return Origin(layer, str(layer_type), file and f"{file}:{line}", code, str(metadata.get("phase") or ""), aten)


def path_of(name: str) -> str:
    """Return the phase, the layers and the op in a full name, between slashes. Another name has no path."""
    metadata, aten = _fields(name)
    layers, parts, outer = metadata.get(_LAYERS), [str(metadata.get("phase") or "")], ""
    for layer in layers if isinstance(layers, dict) else ():
        parts.append(layer.removeprefix(f"{outer}."))
        outer = layer
    parts.append(aten.replace("__", ".", 1))
    return "/".join(re.sub("[/;]", "_", part) for part in parts if part) if metadata else ""


def written(name: str, shares_stacks: bool) -> Any:
    """Return the location for a full name."""
    location = _shared(name) if shares_stacks else mlir.Location.name(name)
    path = path_of(name).encode(errors="replace").decode()
    return mlir.Location.name(path, location) if path else location


def _shared(name: str) -> Any:
    metadata, aten = _fields(name)
    frames, layers = metadata.get(_FRAMES), metadata.get(_LAYERS)
    if not (isinstance(frames, str) and isinstance(layers, dict)):
        return mlir.Location.name(name)
    stacks = {_FRAMES: re.split(r'(?m)^(?= *File ")', frames), _LAYERS: layers.items()}
    chains = []
    for key, items in stacks.items():
        chain: Any = mlir.Location.unknown()
        for item in filter(None, items):
            chain = mlir.Location.name(json.dumps(item), chain)
        chains.append(mlir.Location.name(key, chain))
    return mlir.Location.name(json.dumps(metadata | {_FRAMES: "", _LAYERS: {}}) + aten, mlir.Location.fused(chains))


def full_name(location: Any) -> str:
    """Return a location as one name, however it was `written`."""
    location = ir.innermost(location)
    if ir.location_name(location) and ir.location_name(location.child_loc).startswith("{"):
        location = location.child_loc
    name = ir.location_name(location)
    chains = getattr(location.child_loc, "locations", ()) if name.startswith("{") else ()
    if list(map(ir.location_name, chains)) != [_FRAMES, _LAYERS]:
        return name
    metadata, aten = _fields(name)
    try:
        frames, layers = (json.loads(f"[{', '.join(reversed(_links(chain)))}]") for chain in chains)
        return json.dumps(metadata | {_FRAMES: "".join(frames), _LAYERS: dict(layers)}) + aten
    except (ValueError, TypeError):  # another tool has written something else there
        return name


def _links(chain: Any) -> list[str]:
    names = []
    while name := ir.location_name(chain := chain.child_loc):
        names.append(name)
    return names


def full_names(ops: list[ir.Op]) -> list[str]:
    """Return the `full_name` of each op's location."""
    locations = {op.location.attr: op.location for op in ops}
    names = {key: full_name(location) for key, location in locations.items()}
    return [names[op.location.attr] for op in ops]
