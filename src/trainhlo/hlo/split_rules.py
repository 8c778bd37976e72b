"""Reads the rule that says along which dimensions a composite may be split, such as `"... _, _ -> ... _"`.

As in an einsum, it has a list of names for each operand and result. Dimensions with one name are split together, `_`
is never split, and `...` stands for the remaining ones, which are matched from the right as in broadcasting.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ATTRIBUTE = "trainhlo.split"  # of the op, and not among the attributes that a kernel gets
NEVER, _REST = "_", "..."

Names = tuple[str, ...]


class SplitRule(NamedTuple):
    """A name for each dimension of each operand and result."""

    operands: tuple[Names, ...]
    results: tuple[Names, ...]

    @classmethod
    def parse(cls, text: str, operand_ranks: Sequence[int], result_ranks: Sequence[int]) -> "SplitRule":
        """Tensors that the text leaves out at the end are never split. Raises `ValueError` if it does not fit."""
        operands, results = listed_names(text)
        return cls(_fitted(operands, operand_ranks, "operand"), _fitted(results, result_ranks, "result"))

    def backward(self, differentiable_results: Iterable[int], grad_operands: Iterable[int]) -> "SplitRule":
        """Return the rule of the backward composite. A gradient is split as its tensor is."""
        gradients = tuple(self.results[i] for i in differentiable_results)
        return SplitRule(self.operands + gradients, tuple(self.operands[i] for i in grad_operands))

    def __str__(self) -> str:
        return " -> ".join(", ".join(map(" ".join, side)) for side in self)


def listed_names(text: str) -> tuple[list[list[str]], list[list[str]]]:
    """Return the words for each operand and for each result. Raises `ValueError` if the text is no rule."""
    if not isinstance(text, str) or text.count("->") != 1:
        raise ValueError("it needs one -> between the operands and the results")
    operands, results = ([tensor.split() for tensor in side.split(",")] for side in text.split("->"))
    for words in (*operands, *results):
        if wrong := [word for word in words if word != _REST and not re.fullmatch(r"\w+", word, re.ASCII)]:
            raise ValueError(f"{wrong[0]!r} is no name: put spaces between a tensor's dimensions")
        if repeated := [word for word in words if word != NEVER and words.count(word) > 1]:
            raise ValueError(f"one tensor has {repeated[0]} twice")
    return operands, results


def _fitted(tensors: list[list[str]], ranks: Sequence[int], noun: str) -> tuple[Names, ...]:
    tensors = tensors if tensors != [[]] else []  # which is also a lone scalar
    if len(tensors) > len(ranks):
        raise ValueError(f"it lists {len(tensors)} {noun}s, and there are {len(ranks)}")
    fitted = []
    for position, rank in enumerate(ranks):
        words = list(tensors[position]) if position < len(tensors) else [NEVER] * rank
        if _REST in words:
            at = words.index(_REST)
            words[at : at + 1] = (f"_{i}" for i in range(rank - len(words) + 1, 0, -1))
        if len(words) != rank:
            raise ValueError(f"it gives {noun} {position} {len(words)} dimensions, and that has {rank}")
        fitted.append(tuple(words))
    return tuple(fitted)
