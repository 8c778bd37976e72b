"""Gives Python the value of a node when the step asks for it, and remembers what the program then assumes.

A branch on a frozen tensor or on a hyper-parameter is decided at export, as long as the step never changes that input.
Tracing cannot know this yet, so it *pins* the input to its present value, and starts again if that was wrong. A value
that does change can be had only if it is one of a few, which are then traced in turn.
"""

from __future__ import annotations

import linecache
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.aten import graph as g
from trainhlo.aten import torch_private
from trainhlo.aten.evaluate import ends_of_sample, evaluate, settled
from trainhlo.aten.graph import Node
from trainhlo.aten.source import RefusalScope, calling_frame, note, step_frames
from trainhlo.capture.feature import Feature
from trainhlo.capture.paths import Paths
from trainhlo.objects.tensors import plain

aten = torch.ops.aten
Reason = tuple[str, str]  # why Python needs a value: the cause and the way out, should the value turn out to vary

# How many elements may be computed for a step that is refused anyway: about a second's work.
_BUDGET, _SMALL = 2**27, 2**12
_MAX_CASES = 16  # of a remainder; and conditions and remainders behind one value

VALUE = (
    "Python needs the value of a tensor or a number here (for a loop bound, a size, an index into a list or an array, "
    "or a conversion), and that value changes from step to step",
    "Keep it a tensor: index a tensor in place of a list, and use a mask or torch.where in place of a size. "
    "Or compute it outside the step, and pass the result as an argument.",
)
SHAPE = (
    "the shape of a result depends on the data, and a program's shapes are fixed",
    "Keep the shape and use a mask: (losses * mask).sum() / mask.sum(), torch.where, masked_fill or ignore_index.",
)
REPORT = (
    "the step prints, logs or saves a value that only exists when the program runs",
    "Return it from the step, and log, save or print it in your loop: state, loss = step(state, ...).",
)
# These choose only the words of a refusal.
_REPORTERS = re.compile(r"logging|tqdm|tensorboard|wandb|mlflow|serialization|safetensors|pickle|json|csv|npyio|rich\b")
_REPORTING_LINE = re.compile(r"print\(|\b(logger|logging|wandb|writer|json|pickle)\.|\.(save|savez|write)\(|[\"'] % ")


class Assumptions:
    """The inputs that tracing has pinned to their values, and those that it has assumed not to be 0."""

    def __init__(self, graph: g.Graph, paths: Paths, features: Sequence[Feature]) -> None:
        self._graph, self._paths, self._features = graph, paths, features
        self.examples: dict[Node, torch.Tensor] = {}  # each input's value at export
        self._may_pin: set[Node] = set()
        self._budget = _BUDGET
        self.pinned: dict[Node, None] = {}  # a set that keeps its order
        self.nonzero: set[Node] = set()

    def declare(self, node: Node, value: torch.Tensor, may_pin: bool = False) -> None:
        """Declare that the input `node` holds `value` at export and, with `may_pin`, that it may well keep it."""
        self.examples[node] = torch.zeros((), dtype=value.dtype).expand(value.shape) if value.is_meta else plain(value)
        if may_pin and not value.is_meta:
            self._may_pin.add(node)

    def never_pin(self, node: Node) -> None:
        self._may_pin.discard(node)

    def is_fixed(self, node: Node) -> bool:
        """Return whether a node has the same value in every call, as far as is known."""
        return node.is_constant or settled(node) is not None or self._few_valued(node, lambda _: False) is not None

    def truth(self, node: Node) -> bool:
        """Answer `bool()` of a node with one element."""
        if not self.is_fixed(node):
            return self._paths.decide(self._graph.truth(node))
        self.before_value(node)
        with torch_private.without_modes():
            return bool(self.value(node))

    def before_value(self, node: Node | None = None) -> None:
        """Let the features know that Python asks for a value. They may know a way in which it need not."""
        if node is None or not (node.is_constant or settled(node) is not None):
            for feature in self._features:
                feature.before_value()

    def value(self, node: Node, reason: Reason = VALUE) -> torch.Tensor:
        """Return a node's value on the present path, and pin the inputs that it needs. Refuses if it has many."""
        with torch_private.without_modes():
            if (answer := settled(node)) is not None:
                return torch.full(node.meta.shape, answer)
            open_nodes = self._few_valued(node, lambda _: False)
            if open_nodes is None and reason is not REPORT:
                open_nodes = self._few_valued(node, lambda each: bool(self._cases(each)))
            if open_nodes is not None and len(open_nodes) <= _MAX_CASES:
                decided = {part: torch.tensor(self._decide(part), dtype=part.meta.dtype) for part in open_nodes}
                inputs = (part for part in g.ancestors([node], stop=decided) if part.target == g.INPUT)
                self.pinned |= dict.fromkeys(part for part in inputs if part not in decided)
                return self._evaluate(node, {part: value.view(part.meta.shape) for part, value in decided.items()})
            # With the example's value, tracing goes on as eager would, and finds the step's other faults too.
            reason = REPORT if reason is VALUE and _is_reporting() else reason
            note(*reason)
            if reason is REPORT and self._paths.known():  # this side may go on to raise, and then needs no value
                return torch.zeros(node.meta.shape, dtype=node.meta.dtype)
            needed = g.ancestors([node])
            metas = tree.leaves([part.meta for part in needed], of=g.Meta)
            self._budget -= sum(max(math.prod(meta.shape), _SMALL) for meta in metas)
            if self._budget < 0 or any(part.target in g.COLLECTIVES for part in needed):
                RefusalScope.current().stop_if_refused()
            return self._evaluate(node, {})

    def _evaluate(self, node: Node, decided: dict[Node, torch.Tensor]) -> torch.Tensor:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return evaluate(node, self.examples | decided if decided else self.examples)

    def _few_valued(self, node: Node, has_few: Callable[[Node], bool]) -> list[Node] | None:
        """List the nodes with few values through which alone a node depends on what varies, or return None."""
        few_valued, seen, pending = [], set(), [node]
        while pending:
            if (current := pending.pop()) not in seen and not current.is_constant:
                seen.add(current)
                if has_few(current) and not self.is_fixed(current):
                    few_valued.append(current)
                elif current.target in (g.INPUT, g.CARRIED, *g.COLLECTIVES) and current not in self._may_pin:
                    return None
                else:
                    pending += current.operands
        return few_valued

    def _cases(self, node: Node) -> Sequence[Any]:
        """List the values that a boolean, a small remainder or random index, or a number found equal to another has."""
        if not isinstance(node.meta, g.Meta) or math.prod(node.meta.shape) != 1:
            return ()
        if node.meta.dtype is torch.bool:
            return True, False
        for condition, answer in self._paths.known().items():
            is_equal = answer and condition.target is aten.eq.Tensor and condition.args[0] is node
            if is_equal and (other := g.number_in(condition.args[1])) is not None:
                return (other,)
        if (ends := ends_of_sample(node)) and ends[1] - ends[0] < _MAX_CASES:
            return range(ends[0], ends[1] + 1)
        is_remainder = getattr(node.target, "overloadpacket", None) is aten.remainder
        divisor = g.number_in(node.args[1]) if is_remainder and not node.meta.dtype.is_floating_point else None
        return range(divisor) if isinstance(divisor, int) and divisor <= _MAX_CASES else ()

    def _decide(self, node: Node) -> Any:
        graph, scalar = self._graph, self._graph.reshape(node, ())
        if node.meta.dtype is torch.bool:
            return self._paths.decide(scalar)
        *cases, last = self._cases(node)
        tests = (
            (graph.add(aten.eq.Tensor, (scalar, graph.full(case, scalar.meta)), g.BOOLEAN), case) for case in cases
        )
        return next((case for test, case in tests if self._paths.decide(test)), last)

    def pinned_value(self, node: Node) -> torch.Tensor:
        return self.examples[node]


def _is_reporting() -> bool:
    caller = calling_frame()
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno) if caller else ""
    modules = (frame.f_globals.get("__name__", "") for frame in step_frames())
    return bool(_REPORTING_LINE.search(line)) or any(map(_REPORTERS.search, modules))
