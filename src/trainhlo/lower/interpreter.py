"""Walks a graph and calls each op's lowering on JAX tracers."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import trainhlo.lower.ops  # noqa: F401  (fills the table)
from trainhlo import interrupts
from trainhlo.artifact import tree
from trainhlo.artifact.arrays import is_float8, to_numpy
from trainhlo.aten import graph as g
from trainhlo.aten.convert import numpy_dtype
from trainhlo.aten.randomness import threefry
from trainhlo.aten.randomness.draws import is_random
from trainhlo.aten.recorder import Recorder
from trainhlo.aten.recurrence import History, Layer, Operands
from trainhlo.aten.schemas import with_lists
from trainhlo.hlo import collectives
from trainhlo.lower import loops
from trainhlo.lower.conditionals import Side, scheduled
from trainhlo.lower.decompositions import find_decomposition
from trainhlo.lower.folding import folded
from trainhlo.lower.ops.arrays import cast
from trainhlo.lower.ops.matmul import grouped_mm
from trainhlo.lower.ops.registry import LOWERINGS, Unsupported

SCOPE = "trainhlo_node_"
REGION = "trainhlo_region_"
_MAX_DECOMPOSITION_DEPTH = 24
_MAKE_COMPOSITES = (grouped_mm,)  # these lowerings get `Interpreter._composite` before their other arguments


def spec_of(meta: Any) -> Any:
    """Convert a node's `meta` to the `jax.ShapeDtypeStruct`, or tuple of them, that its lowering must give."""
    return tree.map_leaves(
        lambda each: jax.ShapeDtypeStruct(each.shape, numpy_dtype(each.dtype)), meta, of=g.Meta, freeze=True
    )


class _DecompositionRecorder(Recorder):
    """Records a decomposition. It may not draw, since the step's draws are numbered by now."""

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_random(op, args, kwargs):
            raise Unsupported(f"it draws random numbers through {op}")
        return super().dispatch(op, args, kwargs)


@dataclass(frozen=True)
class _JaxBody(g.Function):
    """The body of a composite that a lowering has asked for. It is a JAX function, and has no nodes of its own."""

    compute: Callable[..., Any]  # of the operands, and then the result's dtype
    dtype: Any
    first_user: g.Node = field(compare=False)  # which gives its ops their location


@dataclass
class Interpreter:
    """Lowers graphs. It goes on past an op that it cannot lower, so that `failures` lists all such ops."""

    lowerings: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    conditions: Collection[g.Node] = ()  # those of branches, whose sides need not both be computed
    failures: list[tuple[g.Node, str]] = field(default_factory=list)
    nodes: dict[int, g.Node] = field(default_factory=dict)  # by the number in their name scope
    regions: list[g.Region] = field(default_factory=list)
    ops_met: set[Any] = field(default_factory=set)  # overloads and their packets, also those inside decompositions
    _decompositions: dict[Any, tuple[g.Function, Any] | None] = field(default_factory=dict)
    _recorder: Recorder = field(default_factory=lambda: _DecompositionRecorder(g.Graph()))

    def run(self, function: g.Function, arrays: Sequence[Any], depth: int = 0) -> list[Any]:
        """Return a function's results for these JAX arrays. `depth` counts the enclosing decompositions."""
        if isinstance(function, _JaxBody):
            with jax.named_scope(f"{SCOPE}{function.first_user.index}"):
                return [function.compute(*arrays, function.dtype)]
        values = dict(zip(function.parameters, arrays, strict=True))
        for item in scheduled(function, () if depth else self.conditions):
            if isinstance(item, Side):
                self._run_side(item, values)
            elif item not in values:
                values[item] = self._run_node(item, values, depth)
        return [values[node] for node in function.results]

    def _run_node(self, node: g.Node, values: Mapping[g.Node, Any], depth: int = 0) -> Any:
        args, kwargs = tree.map_leaves(values.__getitem__, (node.args, node.kwargs), of=g.Node)
        if depth:
            return self._lower(node, args, kwargs, depth)
        interrupts.check()
        self.nodes[node.index] = node
        try:
            with jax.named_scope(f"{SCOPE}{node.index}"):
                return self._lower(node, args, kwargs, depth)
        except Exception as error:
            reason = str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
            self.failures.append((node, reason))
            return _zeros(spec_of(node.meta))

    def _run_side(self, side: Side, values: dict[g.Node, Any]) -> None:
        def taken() -> list[Any]:
            inner = collections.ChainMap({}, values)
            for node in side.nodes:
                inner[node] = self._run_node(node, inner)
            return [inner[node] for node in side.results]

        def skipped() -> list[Any]:
            return [_zeros(spec_of(node.meta)) for node in side.results]

        results = lax.cond(values[side.condition], *((taken, skipped) if side.value else (skipped, taken)))
        values.update(zip(side.results, results, strict=True))

    def _lower(self, node: g.Node, args: tuple[Any, ...], kwargs: dict[str, Any], depth: int) -> Any:
        op, out = node.target, spec_of(node.meta)
        if isinstance(op, str):
            return self._lower_builtin(op, args, out)
        self.ops_met |= {op, op.overloadpacket}
        if own := self.lowerings.get(op) or self.lowerings.get(op.overloadpacket):
            return _conform(own(*args, **kwargs), out)
        if all(0 in spec.shape for spec in tree.leaves(out, of=jax.ShapeDtypeStruct)):
            return _zeros(out)
        if (value := folded(node)) is not None:
            return _conform(jnp.broadcast_to(value, out.shape), out)
        reason = f"{op} has no lowering" if depth else "no lowering"
        if lowering := LOWERINGS.get(op) or LOWERINGS.get(op.overloadpacket):
            if lowering in _MAKE_COMPOSITES:
                lowering = functools.partial(lowering, functools.partial(self._composite, node))
            try:
                return _conform(lowering(out, *args, **kwargs), out)
            except Unsupported as error:
                reason = str(error)
        decomposed = self._decompose(node) if depth < _MAX_DECOMPOSITION_DEPTH else None
        if decomposed is None:
            raise Unsupported(reason)
        function, structure = decomposed
        results = iter(self.run(function, tree.leaves((args, kwargs), of=jax.Array), depth + 1))
        return _conform(tree.map_leaves(lambda _: next(results), structure, of=g.Node, freeze=True), out)

    def _lower_builtin(self, target: str, args: tuple[Any, ...], out: Any) -> Any:
        match target:
            case g.CONSTANT:
                return jnp.asarray(to_numpy(args[0].tensor))
            case g.PICK:
                if args[0][args[1]] is None:
                    raise Unsupported(f"its result {args[1]} is used, and has no lowering")
                return args[0][args[1]]
            case g.BARRIER:
                return lax.optimization_barrier(args[0])
            case g.DRAW_KEY:
                return threefry.draw_key(jnp, *args)
            case g.NEXT_RNG:
                return threefry.next_rng(*args)
            case g.UNIFORM:
                return threefry.uniform(jnp, args[0], out.shape)
            case g.ALL_REDUCE | g.ALL_GATHER | g.REDUCE_SCATTER | g.BROADCAST:
                return getattr(collectives, target)(*args)
            case g.DYNAMIC_SLICE:
                return lax.dynamic_slice_in_dim(
                    args[0], args[2], out.shape[args[1]], args[1], allow_negative_indices=False
                )
            case g.DYNAMIC_UPDATE_SLICE:
                return lax.dynamic_update_slice_in_dim(args[0], args[3], args[2], args[1], allow_negative_indices=False)
            case g.RECURRENCE:
                return loops.forward(Layer(*args[0]), Operands(*args[1]))
            case g.RECURRENCE_BACKWARD:
                return loops.backward(Layer(*args[0]), Operands(*args[1]), History(*args[2]), args[3])
            case g.COMPOSITE:
                return self._call_region(args[0], args[1], out)
        raise Unsupported(f"a node of kind {target} is left in the graph")

    def _call_region(self, region: g.Region, operands: Sequence[Any], out: tuple[Any, ...]) -> tuple[Any, ...]:
        # A stand-in that `module.py` replaces. `lax.composite` would add the body's constants to the operands.
        if region not in self.regions:
            self.regions.append(region)
        return tuple(jax.ffi.ffi_call(f"{REGION}{self.regions.index(region)}", out)(*operands))

    def _composite(self, node: g.Node, name: str, compute: Callable[..., Any], out: Any, *operands: Any) -> Any:
        """Return `compute(*operands, out.dtype)` as the result of a composite, for the lowering of a node."""
        metas = (g.Meta(operand.shape, getattr(torch, operand.dtype.name)) for operand in operands)
        parameters = tuple(self._recorder.graph.input(index, meta) for index, meta in enumerate(metas))
        body = _JaxBody(parameters, (), compute, out.dtype, node)
        return self._call_region(g.Region(name, "{}", 0, body), operands, (out,))[0]

    def _decompose(self, node: g.Node) -> tuple[g.Function, Any] | None:
        key = (node.target, g.fingerprint(node.args, node.kwargs, lambda operand: operand.meta))
        if key not in self._decompositions:
            self._decompositions[key] = self._trace_decomposition(node)
        return self._decompositions[key]

    def _trace_decomposition(self, node: g.Node) -> tuple[g.Function, Any] | None:
        decomposition = find_decomposition(node.target)
        if decomposition is None:
            return None
        recorder = self._recorder
        parameters: list[g.Node] = []

        def parameter(operand: g.Node) -> torch.Tensor:
            parameters.append(recorder.graph.input(len(parameters), operand.meta))
            return recorder.tensor(parameters[-1])

        args, kwargs = tree.map_leaves(parameter, (node.args, node.kwargs), of=g.Node)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), recorder:
            result = decomposition(*with_lists(args), **kwargs)
        if result is NotImplemented:
            return None
        structure = tree.map_leaves(recorder.node, result, of=torch.Tensor, freeze=True)
        return g.Function(tuple(parameters), tuple(tree.leaves(structure, of=g.Node))), structure


def _zeros(out: Any) -> Any:
    return tree.map_leaves(lambda spec: jnp.zeros(spec.shape, spec.dtype), out, of=jax.ShapeDtypeStruct)


def _conform(value: Any, out: Any) -> Any:
    """Check a lowering's results against PyTorch's shapes, and give them PyTorch's dtypes."""
    if value is None or out is None:
        return None
    if isinstance(out, tuple):
        values = value if isinstance(value, (tuple, list)) else (value,)
        if len(values) != len(out):
            raise Unsupported(f"its lowering gives {len(values)} results where PyTorch gives {len(out)}")
        return tuple(_conform_one_of_several(value, spec) for value, spec in zip(values, out, strict=True))
    if np.shape(value) != out.shape:
        raise Unsupported(f"its lowering gives shape {np.shape(value)} where PyTorch gives {out.shape}")
    if isinstance(value, jax.Array) and value.dtype == out.dtype and not value.weak_type:
        return value
    return lax.convert_element_type(cast(value, out.dtype) if is_float8(out.dtype.name) else value, out.dtype)


def _conform_one_of_several(value: Any, out: Any) -> Any:
    # Kernels disagree on what a by-product that they do not need looks like, and leave it empty.
    if isinstance(out, jax.ShapeDtypeStruct) and 0 in out.shape:
        return _zeros(out)
    return _conform(value, out)
