"""Keeps each composite whole, on one device's share of its operands.

Its rule says which dimensions may be split. Its decomposition is partitioned in that way too, which gives the one for a
share, and shows whether the rule is true.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from trainhlo.hlo import grouped_matmul, ir
from trainhlo.hlo.excerpt import called_functions
from trainhlo.hlo.jax_private import merge_module, mlir
from trainhlo.hlo.sharding import DATA, WHOLE, Axes, Layout, Sharding, Sizes, sharding_of, size_of
from trainhlo.hlo.split_rules import NEVER, SplitRule
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.kernels import use_kernel
from trainhlo.passes.mesh import shares, standard
from trainhlo.passes.mesh.partial_sums import drop_sums
from trainhlo.passes.mesh.shardy import Shardings
from trainhlo.passes.mesh.shares import Share
from trainhlo.passes.mesh.standard import Unsplittable
from trainhlo.passes.splice import Splicer


class Composites:
    """Those of one module's `@main`. `partition` rewrites a decomposition as one device's.

    Attributes:
        inlined: By name, why a composite has been inlined.
    """

    def __init__(
        self,
        module: ir.Module,
        mesh: Sizes,
        partition: Callable[[ir.Module, Layout], ir.Module],
        kernels: Mapping[str, Callable[..., Any]],
    ) -> None:
        self._module, self._mesh, self._partition, self._kernels = module, mesh, partition, kernels
        self._shares: dict[Any, Share | Unsplittable] = {}
        self._untrue: dict[str, Unsplittable] = {}  # the forwards whose decompositions contradict their rules
        self.inlined: dict[str, str] = {}

    def _calls(self) -> list[ir.Op]:
        return [op for op in ir.walk(ir.main_function(self._module)) if op.name == "stablehlo.composite"]

    def inline_gradient_clipping(self) -> None:
        """With sharded state, it could stay whole only if every device had all the gradients."""
        for op in self._calls():
            if standard.forward_name(op) == standard.CLIP:
                self._inline(op, standard.UNSPLITTABLE[standard.CLIP])
        inline_calls(self._module)

    def inline_unsplittable(self, shardings: Shardings) -> bool:
        """Inline the composites that have a split operand or result and cannot work on shares, if there are any."""
        failures = [(op, self._share(op, shardings)) for op in self._calls()]
        failures = [(op, reason) for op, reason in failures if isinstance(reason, Unsplittable)]
        for op, reason in failures:
            self._inline(op, str(reason))
        return bool(failures and inline_calls(self._module))

    def put_on_shares(self, shardings: Shardings) -> None:
        calls, merged = [(op, self._share(op, shardings)) for op in self._calls()], dict[int, str]()
        symbols = mlir.SymbolTable(self._module.operation)
        for op, share in calls:
            if isinstance(share, Share) and share.part and id(share) not in merged:
                merged[id(share)] = merge_module(self._module, f"{ir.callee(op)}.{len(merged)}", share.part, symbols)
        splicer = Splicer(self._module)
        for op, share in calls:
            assert isinstance(share, Share)
            shares.put_on_share(op, share, merged.get(id(share)) or ir.callee(op) or "", splicer)

    def _inline(self, op: ir.Op, reason: str) -> None:
        self.inlined.setdefault(name := op.attributes["name"].value, reason)
        if name in self._kernels:
            use_kernel(Splicer(self._module), op, self._kernels[name])
        else:
            ir.call_decomposition(op)

    def _share(self, op: ir.Op, shardings: Shardings) -> Share | Unsplittable:
        given = tuple(shardings.get(value, WHOLE) for value in (*op.operands, *op.results))
        key = given, *(op.attributes[name] for name in ir.attribute_names(op))
        if key not in self._shares:
            try:
                self._shares[key] = self._find_share(op, given)
            except Unsplittable as reason:
                self._shares[key] = reason
        return self._shares[key]

    def _find_share(self, op: ir.Op, given: tuple[Sharding, ...]) -> Share:
        name, count, mesh = standard.forward_name(op), len(op.operands), self._mesh
        shapes = [value.type.shape for value in (*op.operands, *op.results)]
        is_grouped = name == grouped_matmul.NAME
        rule = standard.rule_of(op) if any(given) or is_grouped else SplitRule((), ())
        axes = _axes_by_name(mesh, rule, shapes, given, spare_for=standard.ROWS if is_grouped else None)
        if not axes:
            whole = Layout(mesh, (WHOLE,) * count, (WHOLE,) * len(op.results))
            return Share(whole, {}, [()] * len(op.results), None)
        chosen = tuple(
            sharding_of(axes.get(name, ()) if size > 1 else () for name, size in zip(names, shape, strict=True))
            for names, shape in zip(rule.operands + rule.results, shapes, strict=True)
        )
        layout = Layout(mesh, chosen[:count], chosen[count:])
        if is_grouped:
            summed = [sum((axes[name] for name in axes if name not in rule.results[0]), ())]
            part = shares.grouped_decomposition(op, self._decomposition(op), layout)
            return Share(layout, axes, summed, part)
        # The backward of a mean over the batch needs no other device, and would still be wrong on a share.
        if standard.is_backward(op) and name in self._untrue:
            raise self._untrue[name]
        try:
            part = self._partition(self._decomposition(op), layout)
            summed = drop_sums(part, mesh, checks=not standard.is_mean(op))
        except Unsplittable as reason:
            raise self._untrue.setdefault(name, reason) if not standard.is_backward(op) else reason from None
        if standard.is_mean(op):
            shares.scale_mean(op, part, size_of(mesh, axes["batch"]))
            summed = [()] * len(op.results) if standard.is_backward(op) else [axes["batch"]]
        return Share(layout, axes, summed, part)

    def _decomposition(self, op: ir.Op) -> ir.Module:
        """Return a module whose `@main` is a composite's decomposition."""
        functions, module = ir.functions(self._module), mlir.Module.create()
        with mlir.InsertionPoint(module.body):
            main, *_ = [functions[name].clone() for name in called_functions([op], functions)]
        main.attributes["sym_name"] = mlir.StringAttr.get("main")
        main.attributes["sym_visibility"] = mlir.StringAttr.get("public")
        return module


def _axes_by_name(
    mesh: Sizes, rule: SplitRule, shapes: list[list[int]], given: tuple[Sharding, ...], spare_for: str | None
) -> dict[str, Axes]:
    """Give each name of a rule the mesh's axes that split its first dimension, as far as they divide all of them."""
    tensors, sizes = list(zip(rule.operands + rule.results, shapes, given, strict=False)), dict[str, int]()
    for names, shape, _ in tensors:
        for name, size in zip(names, shape, strict=True):
            sizes[name] = sizes.get(name, 0) if size == 1 else math.gcd(sizes.get(name, 0), size)
    offers = [pair for names, _, sharding in tensors for pair in zip(names, sharding, strict=False)]
    chosen: dict[str, Axes] = {}
    for name, offered in offers + ([(spare_for, (DATA,))] if spare_for and mesh.get(DATA, 1) > 1 else []):
        for axis in offered if name != NEVER and name not in chosen and sizes[name] else ():
            more = (*chosen.get(name, ()), axis)
            if any(axis in axes for axes in chosen.values()) or sizes[name] % size_of(mesh, more):
                break
            chosen[name] = more
    return chosen
