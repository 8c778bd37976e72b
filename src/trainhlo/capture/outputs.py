"""Gives the outputs of all traces one layout, since a program returns the same kinds of thing in every call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.nesting import nesting_of
from trainhlo.aten.graph import Graph, Meta, Node
from trainhlo.aten.source import refuse
from trainhlo.capture.session import Trace
from trainhlo.objects.entries import is_number, number_dtype


def unify_outputs(graph: Graph, traces: Sequence[Trace]) -> Any:
    """Return the common outputs, and make each trace's fit them. A number that differs becomes a tensor."""
    if not _have_one_layout(traces):
        rows = list(map(_values, traces))
        if len(set(map(len, rows))) == 1:
            dtypes = [_common_dtype(column) for column in zip(*rows, strict=True)]
            for trace, row in zip(traces, rows, strict=True):
                _convert(graph, trace, row, dtypes)
    if not _have_one_layout(traces):
        refuse(
            "the step's outputs, or the items that it sets in its arguments, differ from call to call in their "
            "nesting, their shapes or a Python value",
            "Return tensors of fixed shapes, also from a branch that skips the update.",
        )
    return traces[-1].outputs


def _have_one_layout(traces: Sequence[Trace]) -> bool:
    first, *rest = (
        nesting_of(trace.outputs, "outputs", lambda _, leaf: f"{tuple(leaf.shape)} {leaf.dtype}") for trace in traces
    )
    return all(layout == first for layout in rest)


def _values(trace: Trace) -> list[Any]:
    """List the outputs' nodes and constants in their order."""
    nodes, values = iter(trace.output_nodes), list[Any]()
    tree.walk(trace.outputs, lambda *_: values.append(next(nodes)), on_other=lambda _, value: values.append(value))
    return values


def _common_dtype(column: Sequence[Any]) -> torch.dtype | None:
    """Return the dtype for one output of all traces, or None if it stays as it is."""
    nodes = [value for value in column if isinstance(value, Node)]
    numbers = [value for value in column if is_number(value)]
    if len(nodes) + len(numbers) < len(column) or (numbers and any(node.meta.shape for node in nodes)):
        return None
    if not nodes:
        return number_dtype(*numbers) if len(set(map(repr, numbers))) > 1 else None
    dtypes = [node.meta.dtype for node in nodes]
    dtypes += [number_dtype(*numbers)] if numbers and not any(dtype.is_floating_point for dtype in dtypes) else []
    return functools.reduce(torch.promote_types, dtypes)


def _convert(graph: Graph, trace: Trace, row: list[Any], dtypes: list[torch.dtype | None]) -> None:
    values = [
        value
        if dtype is None
        else graph.cast(value, dtype)
        if isinstance(value, Node)
        else graph.full(value, Meta((), dtype))
        for value, dtype in zip(row, dtypes, strict=True)
    ]
    shown = (
        torch.empty(value.meta.shape, dtype=value.meta.dtype, device="meta") if isinstance(value, Node) else value
        for value in values
    )
    trace.outputs = tree.map_leaves(lambda _: next(shown), trace.outputs, others_too=True)
    trace.output_nodes = [value for value in values if isinstance(value, Node)]
