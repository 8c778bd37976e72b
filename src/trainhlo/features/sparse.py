"""Rewrites what is sparse: an embedding's gradient as a dense one, and a constant matrix as a gather and a scatter."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainhlo.artifact import tree
from trainhlo.aten import per_thread, torch_private
from trainhlo.aten.graph import Node
from trainhlo.aten.recorder import Recorder
from trainhlo.aten.source import calling_frame, refuse
from trainhlo.capture.feature import Feature, Run
from trainhlo.capture.tracer import Tracer
from trainhlo.features.branches.gradients import Gradients
from trainhlo.features.selections.padding import Paddings
from trainhlo.objects.tensors import is_sparse_constant

_MATMULS = ("_sparse_mm", "mm", "spmm", "matmul", "__matmul__", "mv")
_READ_ONLY = {"__get__", "size", "dim", "t", "transpose", "to", "float", "double", "coalesce", "detach", "cpu"}
_READ_ONLY |= {"to_dense", "to_sparse", "to_sparse_csr", "indices", "values", "_indices", "_values", "is_coalesced"}
_IS_SPARSE, _LAYOUT = Tensor.is_sparse.__get__, Tensor.layout.__get__  # type: ignore[attr-defined]
# What PyTorch's code in these modules is told of a sparse gradient. It then does what it does in eager.
_SEEMS_SPARSE = dict.fromkeys(("torch.optim.sgd", "torch.optim.adagrad", "torch.amp.grad_scaler"), False)
_SEEMS_SPARSE["torch.optim.sparse_adam"] = True


class _Lookup(NamedTuple):
    """One call of a sparse embedding."""

    indices: Node
    padding_index: int | None
    passes: list[bool]  # for each backward pass through it, whether the weight had no gradient before


class Sparse(Feature):
    """Knows the lookups of the present call."""

    def __init__(self, tracer: Tracer, gradients: Gradients, paddings: Paddings) -> None:
        self._tracer, self._gradients, self._paddings = tracer, gradients, paddings
        self._lookups: dict[Tensor, list[_Lookup]] = {}  # by the weight

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is torch.embedding and len(args) == 5 and args[4]:
            return self._track(run(function, *args[:4], False), *args[:3])
        if function is torch.embedding_bag and len(args) > 5 and args[5]:
            result = run(function, *args[:5], False, *args[6:])
            return self._track(result[0], args[0], args[1], args[8] if len(args) > 8 else None), *result[1:]
        if (
            self._lookups
            and function in (_IS_SPARSE, _LAYOUT)
            and any(args[0] is weight.grad for weight in self._lookups)
        ):
            return self._seems_sparse(function)
        if not any(isinstance(argument, Tensor) and argument.layout != torch.strided for argument in args):
            return NotImplemented
        name, tensors = getattr(function, "__name__", ""), tree.leaves((args, kwargs), of=Tensor)
        if name in _READ_ONLY and all(map(is_sparse_constant, tensors)):
            with torch_private.without_modes():
                return function(*args, **kwargs)
        is_matmul = name in _MATMULS and len(args) == 2 and not kwargs and is_sparse_constant(args[0])
        if is_matmul and args[1].layout == torch.strided and args[1].ndim <= 2 and len(args[1]) == args[0].shape[1]:
            return _matmul(*args)
        return NotImplemented

    def begin_call(self) -> None:
        self._lookups = {}

    def around_call(self) -> AbstractContextManager[None]:
        return per_thread.replaced([(*torch_private.sparse_adam_home(), self._sparse_adam)])

    def _track(self, result: Tensor, weight: Tensor, indices: Tensor, padding_index: int | None) -> Tensor:
        if result.requires_grad and weight.is_leaf:
            lookup = _Lookup(Recorder.node(self._tracer, indices), padding_index, [])
            self._lookups.setdefault(weight, []).append(lookup)
            result.register_hook(lambda _: lookup.passes.append(weight.grad is None))
        return result

    def _rows(self, weight: Tensor) -> Tensor:
        """Return which rows a weight's sparse gradient has."""
        lookups = [lookup for lookup in self._lookups.get(weight, ()) if lookup.passes]
        is_one_pass = lookups and all(lookup.passes == [True] for lookup in lookups) and self._gradients.passes == 1
        if not is_one_pass or self._gradients.has_joins or self._paddings.views:
            refuse(
                "SparseAdam updates the rows that were looked up, which are known only after one plain pass",
                "Call zero_grad() and then backward() once before each update, or use a dense optimizer.",
            )
        rows = torch.zeros(len(weight), 1, dtype=torch.bool, device=weight.device)
        for indices, padding_index, _ in lookups:
            used = torch.zeros_like(rows).index_fill(
                0, self._tracer.tensor(indices, weight.device).flatten().long(), True
            )
            rows |= used if padding_index in (None, -1) else used.index_fill(0, torch.tensor(padding_index), False)
        return rows

    def _sparse_adam(self, weights: Any, gradients: Any, means: Any, squares: Any, counts: Any, **options: Any) -> None:
        for weight, gradient, mean, square, count in zip(weights, gradients, means, squares, counts, strict=True):
            rows, gradient = self._rows(weight), -gradient if options["maximize"] else gradient
            mean.copy_(torch.where(rows, mean + (gradient - mean) * (1 - options["beta1"]), mean))
            square.copy_(torch.where(rows, square + (gradient**2 - square) * (1 - options["beta2"]), square))
            rate = options["lr"] * (1 - options["beta2"] ** count) ** 0.5 / (1 - options["beta1"] ** count)
            weight.sub_(torch.where(rows, mean / (square.sqrt() + options["eps"]) * rate, 0))

    def _seems_sparse(self, function: Any) -> Any:
        frame = calling_frame()
        module = frame.f_globals.get("__name__", "") if frame else ""
        if function != _IS_SPARSE or module not in _SEEMS_SPARSE:
            refuse(
                "this code treats a sparse gradient in its own way, and the program has a dense one",
                "Use SGD, Adagrad or SparseAdam, or nn.Embedding(..., sparse=False).",
            )
        return _SEEMS_SPARSE[module]


def _matmul(matrix: Tensor, dense: Tensor) -> Tensor:
    with torch_private.without_modes():
        entries = matrix.to_sparse_coo().coalesce()
        rows, columns, values = (part.clone() for part in (*entries.indices(), entries.values()))
    terms = dense.index_select(0, columns) * values.view(-1, *[1] * (dense.ndim - 1))
    return terms.new_zeros(len(matrix), *dense.shape[1:]).index_add(0, rows, terms)
