"""Replaces each op that a chip lacks by the first rule whose own ops it has, or can be given by further rules."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from functools import partial
from typing import Any, Protocol

import jax.numpy as jnp

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir
from trainhlo.passes.fitting import elementwise, exchanges, lookups, movement, windows  # noqa: F401  (they fill the table)
from trainhlo.passes.fitting.loops import unroll
from trainhlo.passes.fitting.rules import RULES, Unfit
from trainhlo.passes.fitting.widening import widen
from trainhlo.passes.inline import inline_calls
from trainhlo.passes.legalize import fold_empty_operands, replace_deprecated_ops
from trainhlo.passes.simplify import simplify
from trainhlo.passes.splice import as_module, specs_of

Lacking = dict[str, set[str]]  # for each op that stays, what each of its rules would need
_TIDY_MAY_ADD = [f"stablehlo.{name}" for name in ("reshape", "transpose", "broadcast_in_dim", "constant")]


class Has(Protocol):
    """Says whether a chip has an op or a composite, for all of some dtypes."""

    def __call__(self, name: str, dtypes: Collection[str] = ()) -> bool: ...


def has_kernel(has: Has, composite: ir.Op) -> bool:
    return has(composite.attributes["name"].value, ir.computed_dtypes(composite))


def absent_dtypes(has: Has, name: str, dtypes: Collection[str]) -> list[str]:
    """Return those of the dtypes for which a chip lacks an op that it has. If it lacks the whole op, return none."""
    return sorted(dtype for dtype in dtypes if not has(name, [dtype])) if has(name) else []


def fit(module: ir.Module, has: Has) -> Lacking:
    """Rewrite a module in place for a chip, and return what could not be rewritten."""
    if not all(map(has, {"stablehlo.dot", "stablehlo.broadcast"} & {op.name for op in ir.walk(module)})):
        replace_deprecated_ops(module)
    search, lacking = _Search(has), defaultdict[str, set[str]](set)
    for op in ir.walk(fold_empty_operands(module)):
        if op.name == "stablehlo.composite" and not (has(op.name, ir.computed_dtypes(op)) or has_kernel(has, op)):
            ir.call_decomposition(op)
    inline_calls(module)
    if not has("stablehlo.while"):
        _unroll_loops(module)
    functions, needed = ir.functions(module), ["main"]
    for name in needed:  # the list grows by the decompositions that the chip will run
        search.rewrite(functions[name], frozenset(), lacking)
        composites = (op for op in ir.walk(functions[name]) if op.name == "stablehlo.composite")
        callees = (ir.callee(op) or "" for op in composites if not has_kernel(has, op))
        needed += dict.fromkeys(callee for callee in callees if callee not in needed)
    for name in functions.keys() - needed:  # the chip has a kernel for these, but may look inside all the same
        search.rewrite(functions[name], frozenset(), defaultdict(set))
    dtypes = {dtype for op in ir.walk(module) for dtype in ir.computed_dtypes(op)}
    if all(has(name, dtypes) for name in _TIDY_MAY_ADD):
        simplify(module)
    return dict(lacking)


def _unroll_loops(module: ir.Module) -> None:
    loops = [op for op in ir.walk(module) if op.name == "stablehlo.while"]
    if sum(map(unroll, loops)):
        simplify(module)  # folds the positions


class _Search:
    """Tries the rules for one chip, and remembers what each gave."""

    def __init__(self, has: Has) -> None:
        self._has = has
        self._tried: dict[Hashable, tuple[ir.Module, Lacking]] = {}

    def rewrite(self, parent: ir.Op, pending: frozenset[str], lacking: Lacking) -> None:
        """Rewrite the ops in a function or in an op's regions. Those in `pending` are being rewritten further out."""
        for op in [op.operation for region in parent.regions for op in region.blocks[0].operations]:
            dtypes = ir.computed_dtypes(op)
            if op.name not in (*ir.STRUCTURE, "stablehlo.composite") and not self._has(op.name, dtypes):
                if wide := widen(op, self._has):
                    self.rewrite(wide, pending, lacking)
                    continue
                needs = set() if op.name in pending else self._replace(op, pending, lacking)
                if needs is None:
                    continue
                lacking[" ".join([op.name, *absent_dtypes(self._has, op.name, dtypes)])] |= needs
            self.rewrite(op, pending, lacking)

    def _replace(self, op: ir.Op, pending: frozenset[str], lacking: Lacking) -> set[str] | None:
        """Replace an op and return None, or return what each rule lacks."""
        if op.name in ("stablehlo.if", "stablehlo.case"):
            self.rewrite(op, pending, lacking)
            return self._compute_all_sides(op, pending)
        needs = set()
        is_empty = all(0 in ir.shape_and_dtype(result.type)[0] for result in op.results) and len(op.results)
        for make in [_nothing] if is_empty else RULES.get(op.name, ()):
            try:
                function = make(op)
            except Unfit as reason:
                needs.add(str(reason))
                continue
            if function is not None:
                if not (missing := self._splice(op, function, list(op.operands), pending)):
                    return None
                needs.add(missing)
        return needs

    def _splice(self, op: ir.Op, function: partial[Any], operands: list[ir.Value], pending: frozenset[str]) -> str:
        """Replace an op by a function, if the chip can run that. Otherwise return the ops that it cannot."""
        key = (op.name, function.func, function.args, *(value.type for value in operands), pending)
        if key not in self._tried:
            module = inline_calls(as_module(function, specs_of(operands), specs_of(op.results)))
            missing: Lacking = defaultdict(set)
            self.rewrite(ir.main_function(module), pending | {op.name}, missing)
            self._tried[key] = module, missing
        module, missing = self._tried[key]
        if not missing:
            with mlir.InsertionPoint(op):
                ir.replace(op, ir.inlined(ir.body(ir.main_function(module)), operands, op.location))
        return " and ".join(name.removeprefix("stablehlo.") for name in sorted(missing))

    def _compute_all_sides(self, op: ir.Op, pending: frozenset[str]) -> set[str] | None:
        with mlir.InsertionPoint(op):
            sides = [value for region in op.regions for value in ir.inlined(region.blocks[0], [])]
        missing = self._splice(op, partial(_chosen, len(op.regions)), [op.operands[0], *sides], pending)
        return {missing} if missing else None


def _chosen(count: int, choice: Any, *values: Any) -> list[Any]:
    size = len(values) // count
    results = list(values[-size:])  # a `case` takes its last side for any other number
    for side in range(count - 1):
        is_taken = choice if choice.dtype == bool else choice == side
        results = [jnp.where(is_taken, *pair) for pair in zip(values[side * size :], results, strict=False)]
    return results


def _nothing(op: ir.Op) -> partial[Any]:
    return partial(_zeros, tuple(ir.shape_and_dtype(result.type) for result in op.results))


def _zeros(types: Any, *_: Any) -> list[Any]:
    return [jnp.zeros(*kind) for kind in types]
