"""Turns a whole step's module into one device's.

Shardy works out how each value is split, and XLA's SPMD partitioner writes the collectives. The passes here only
prepare the module so that both do well, and keep the composites out of their hands.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainhlo.hlo import ir
from trainhlo.hlo.sharding import BY_BATCH, DATA, WHOLE, Layout, Sharding
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.legalize import replace_deprecated_ops
from trainhlo.passes.mesh import shardy, spmd
from trainhlo.passes.mesh.composites import Composites
from trainhlo.passes.mesh.reductions import shorten_reductions
from trainhlo.passes.mesh.sharded_state import gather_for_use, gather_twice
from trainhlo.passes.mesh.unflatten import unflatten


@dataclass
class Plan:
    """How to split a module. The passes fill in `inlined`, and the open results of `layout`."""

    layout: Layout
    # By position, for the state that is split further between its uses: the sharding that the step computes with.
    in_use: Mapping[int, Sharding] = field(default_factory=dict)
    open_results: range = range(0)  # these stay split by the batch if they are computed so, and `layout` then says so
    kernels: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # for composites that cannot stay whole
    inlined: dict[str, str] = field(default_factory=dict)  # the reason for each of those, by name


def annotate(module: ir.Module, plan: Plan) -> ir.Module:
    """Add Shardy's annotations to the whole module. Each composite is then in a manual computation, on its share."""
    inline_calls(replace_deprecated_ops(module))
    composites = Composites(module, plan.layout.mesh, functools.partial(_partition_part, plan), plan.kernels)
    shardy.declare(module, plan.layout, plan.open_results)
    if plan.in_use:
        composites.inline_gradient_clipping()
        gather_for_use(module, plan.in_use, plan.layout.arguments)
    shardings = shardy.propagate(module)
    while unflatten(module, shardings) or composites.inline_unsplittable(shardings):
        shardings = shardy.propagate(module)
    results, returned = list(plan.layout.results), ir.operations(ir.main_function(module))[-1].operands
    for position in plan.open_results:
        value = returned[position]
        is_split = shardings.get(value, WHOLE)[:1] == BY_BATCH and value.type.shape[0] % plan.layout.mesh[DATA] == 0
        results[position] = BY_BATCH if is_split else WHOLE
    plan.layout = plan.layout._replace(results=tuple(results))
    shardy.declare(module, plan.layout)
    composites.put_on_shares(shardings)
    plan.inlined.update(composites.inlined)
    return inline_calls(module)


def partition(module: ir.Module, plan: Plan) -> ir.Module:
    """Rewrite the module as one device's, in plain StableHLO with collectives."""
    spmd.partition(annotate(module, plan), plan.layout)
    return gather_twice(shorten_reductions(module, plan.layout.replicas))


def _partition_part(whole: Plan, module: ir.Module, layout: Layout) -> ir.Module:
    return partition(module, Plan(layout, kernels=whole.kernels, inlined=whole.inlined))
