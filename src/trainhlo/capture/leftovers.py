"""Turns the fake tensors that outlive tracing into real ones.

A snapshot puts back what the step can reach, but a library's cache or global may keep a fake tensor as well, and
would hand it to eager PyTorch later. Each gets the value that it would have had in a call on the example.
"""

from __future__ import annotations

import contextlib
import gc
import traceback
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.evaluate import evaluate_all
from trainhlo.aten.storage import Memory
from trainhlo.objects.attempts import Attempts


@dataclass
class _Attempt:
    """What is needed to give the fake tensors of one attempt their values, without keeping any of them alive."""

    fakes: MutableMapping[int, torch.Tensor]
    memory: Memory
    examples: Mapping[g.Node, torch.Tensor]

    def survivors(self) -> list[torch.Tensor]:
        return list(filter(self.memory.knows, map(torch_private.revived, self.fakes.values())))

    def replace_survivors(self) -> None:
        fakes = self.survivors()
        self.fakes.clear()
        with torch_private.without_modes(), torch.no_grad():
            nodes = [self.memory.read_as_left(fake) for fake in fakes]
            for fake, value in zip(fakes, self._values(nodes), strict=True):
                real = torch.empty_like(value, device=torch_private.fake_device(fake)).copy_(value)
                with contextlib.suppress(RuntimeError):  # autograd still refers to it, which is no reason to refuse
                    torch_private.make_real(fake, real, getattr(type(fake), "stands_for", torch.Tensor))

    def _values(self, nodes: list[g.Node]) -> list[torch.Tensor]:
        try:
            return evaluate_all(nodes, self.examples, torch.device("cpu"))
        except Exception:  # the step would have raised on the example; what does not depend on that is still known
            if len(nodes) > 1:
                return [self._values([node])[0] for node in nodes]
            return [torch.zeros(node.meta.shape, dtype=node.meta.dtype) for node in nodes]


class Leftovers:
    """The fake tensors of an export's attempts."""

    def __init__(self) -> None:
        self._attempts: list[_Attempt] = []
        self._is_needed_at_once = False

    def begin_attempt(self, memory: Memory, examples: Mapping[g.Node, torch.Tensor]) -> MutableMapping[int, Any]:
        """Return the mapping in which the attempt is to note its fake tensors."""
        self._attempts.append(_Attempt(weakref.WeakValueDictionary(), memory, examples))
        return self._attempts[-1].fakes

    def need_real(self, attempts: Attempts) -> None:
        if not self._is_needed_at_once:
            self._is_needed_at_once = True
            attempts.trace_again("a library has kept a fake tensor of the last attempt")

    def make_real(self, is_last: bool) -> None:
        """Replace what has outlived the attempts so far. Between two of them, that is done only if it must be."""
        attempts = self._attempts if is_last or self._is_needed_at_once else []
        for attempt in attempts:
            attempt.memory.forget_callbacks()  # they hold on to all of tracing
        # To collect is quicker than to compute what only garbage holds. The oldest generation is seldom needed.
        for generation in (1, 2):
            if not all(x.memory.storage(fake).value.is_constant for x in attempts for fake in x.survivors()):
                gc.collect(generation)
        while attempts:
            attempts.pop().replace_survivors()


@contextlib.contextmanager
def holding_nothing() -> Iterator[None]:
    """Wrap an attempt. Whatever holds its fake tensors must be a local variable of a call inside the block."""
    try:
        yield
    except BaseException as error:
        _clear_frames(error)
        raise


def _clear_frames(error: BaseException | None) -> None:
    """Drop the local variables that an exception's tracebacks keep. Their lines can still be printed."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
