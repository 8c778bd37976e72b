"""Defines how a feature plugs into capture. A plain step needs none, so a first reading can skip the hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch.optim import Optimizer

from trainhlo.aten.graph import Node, SymbolicNumber
from trainhlo.aten.program import Program
from trainhlo.objects.walk import Walk

Run = Callable[..., Any]  # `run(function, *args, **kwargs)` passes a call on to the later features, and then to PyTorch


class Backward(NamedTuple):
    """One backward pass, from `roots` to `inputs` or, if there are none, to all leaves."""

    roots: list[Any]
    inputs: list[Any]
    may_be_unused: bool
    accumulates: bool  # into `.grad`


class Marked(Protocol):
    """Nodes that a feature wants back once the traces are joined."""

    @property
    def nodes(self) -> list[Node]: ...

    def with_nodes(self, nodes: list[Node]) -> Self: ...


class Feature:
    """Hooks that do nothing. A feature lasts for one attempt, and overrides those that it needs."""

    # Around the parts of a call.

    def begin_call(self) -> None:
        """Called before the state is put in place for a call."""

    def around_call(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def after_call(self, outputs: Any) -> None:
        """Called when a call has returned, with the step's objects as it has left them."""

    def after_rewind(self, walk: Walk) -> None:
        """Called a little later, when the state that the call has left holds its inputs again."""

    def around_backward(self, backward: Backward) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def before_update(self, optimizer: Optimizer) -> None:
        """Called when an optimizer's step begins. For one of PyTorch's own, that is after its closure."""

    def after_update(self, optimizer: Optimizer) -> None:
        """Called in the reverse order of the features."""

    # Torch functions, which are above autograd, and ops, which are below it.

    def rewrite(self, run: Run, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of a torch function, or NotImplemented for a call that is none of its business."""
        return NotImplemented

    def wraps(self, function: Any) -> bool:
        """Return whether `rewrite` needs plain tensors for a function, so that a subclass must have its say first."""
        return False

    def before_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pass

    def stand_in_for(self, op: Any) -> Callable[..., Any] | None:
        """Return the function that is recorded in place of an op from outside ATen, if there is one."""
        return None

    def before_read(self, tensor: torch.Tensor) -> None:
        """Called before a tensor's node is taken."""

    def row_counts(self, tensor: torch.Tensor) -> Iterable[Node]:
        """Return the numbers of a padded tensor's real rows. Where one is 0, its values are made up."""
        return ()

    # The step's Python.

    def after_number(self, number: SymbolicNumber) -> None:
        """Called with each traced number that the step comes by."""

    def before_value(self) -> None:
        """Called before Python is given the value of a traced number or a tensor."""

    def before_branch(self) -> None:
        """Called before the step takes a branch on data."""

    def may_catch(self, errors: tuple[type[BaseException], ...]) -> bool:
        """Return whether the step might go on, if one of these were raised here."""
        return False

    # What a call leaves for the next. To make state of it ends the attempt. What is not made state is refused.

    def make_state(self, paths: Iterable[str], walks: Sequence[Walk]) -> None:
        """Make state of the numbers and tensors at these paths, as the last of the walks that has one shows them."""

    def make_tensor_state(self, tensor: torch.Tensor) -> None:
        """Make state of a real tensor that the step writes to."""

    def make_gradient_state(self, leaves: Iterable[torch.Tensor]) -> None:
        """Make state of the gradients of these tensors."""

    # From traces to programs.

    def take_marked(self) -> Sequence[Marked]:
        """Return what it has marked in the call that has just ended."""
        return ()

    def before_join(self, states: Sequence[Mapping[Any, Node | None]]) -> None:
        """Called with the state that each trace has left."""

    def before_flags(self) -> None:
        """Called if the program needs flags that say which state exists."""

    def after_join(self, results: list[Node], marked: Sequence[Any], labels: dict[Node, str]) -> list[Node]:
        return results

    def shared_failure(self, failed: Node) -> Node:
        """Return the number of the check that stops a call, given that of this process."""
        return failed

    def finish(self, program: Program, constants: Mapping[Node, Node]) -> Program:
        """Return a finished program. `constants` has replaced its pinned inputs."""
        return program
