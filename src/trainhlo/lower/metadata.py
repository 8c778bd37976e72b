"""Writes where an op came from as its location: a JSON object and the ATen name, in torch_xla's format."""

from __future__ import annotations

import json
from collections.abc import Mapping

from trainhlo.aten import graph as g


def module_stack(node: g.Node, module_names: Mapping[int, str]) -> dict[str, str]:
    """Map the name of each `nn.Module` that was running at a node to its class, outermost first."""
    return {
        module_names.get(id(module)) or type(module).__name__: f"{type(module).__module__}.{type(module).__qualname__}"
        for module in node.origin.modules
    }


def location_name(node: g.Node, module_names: Mapping[int, str]) -> str:
    """Return the text that becomes the location of a node's ops."""
    origin, modules = node.origin, module_stack(node, module_names)
    fields = {
        "stack_trace": "\n".join(line.portable() for line in origin.stack),
        "nn_module_stack": modules,
        "source_fn_stack": [*list(modules.values())[-1:], *origin.functions],
        "torch_fn": origin.functions[-1] if origin.functions else "",
        "phase": origin.phase,
    }
    op = node.args[0].target if node.target == g.PICK else node.target
    return json.dumps(fields) + (
        f"trainhlo__{op}" if isinstance(op, str) else f"{op.namespace}__{op.overloadpacket.__name__}"
    )
