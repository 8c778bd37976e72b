"""The location of an op: a JSON object followed by the ATen name, as torch_xla writes it."""

from __future__ import annotations

import json
from collections.abc import Mapping

from trainhlo.aten import graph as g


def module_stack(node: g.Node, module_names: Mapping[int, str]) -> dict[str, str]:
    """Each running module's name in the state, and its class; outermost first."""
    return {
        module_names.get(id(module)) or type(module).__name__: f"{type(module).__module__}.{type(module).__qualname__}"
        for module in node.origin.modules
    }


def location_name(node: g.Node, module_names: Mapping[int, str]) -> str:
    origin, modules = node.origin, module_stack(node, module_names)
    fields = {
        "stack_trace": "\n".join(map(str, origin.stack)),
        "nn_module_stack": modules,
        "source_fn_stack": [*list(modules.values())[-1:], *origin.functions],
        "torch_fn": origin.functions[-1] if origin.functions else "",
        "phase": origin.phase,
    }
    op = node.args[0].target if node.target == g.PICK else node.target
    return json.dumps(fields) + (
        f"trainhlo__{op}" if isinstance(op, str) else f"{op.namespace}__{op.overloadpacket.__name__}"
    )
