"""Reads where an op came from in the PyTorch program. `lower/metadata.py` wrote that into its location."""

import functools
import json
import re
from dataclasses import dataclass

from trainhlo.hlo import ir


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
        return _parse(ir.location_name(op.location))

    def __bool__(self) -> bool:
        return any(vars(self).values())


@functools.lru_cache(maxsize=4096)
def _parse(name: str) -> Origin:
    try:
        metadata, end = json.JSONDecoder().raw_decode(name)
    except ValueError:
        return Origin()
    if not isinstance(metadata, dict):
        return Origin()
    modules = metadata.get("nn_module_stack")
    layer, layer_type = list(modules.items())[-1] if modules and isinstance(modules, dict) else ("", "")
    frames = re.findall(r'File "(.*)", line (\d+).*(?:\n +(?!File ")(\S.*))?', str(metadata.get("stack_trace") or ""))
    file, line, code = frames[-1] if frames else ("", "", "")
    return Origin(layer, str(layer_type), file and f"{file}:{line}", code, str(metadata.get("phase") or ""), name[end:])
