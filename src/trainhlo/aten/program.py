"""Defines what capture hands to lowering: the graph of a whole step, and the facts about its state."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import dtype_name, type_text
from trainhlo.aten.graph import Function, Graph, Meta, Node, ancestors


@dataclass
class Program:
    """A step as a pure function, which takes the state and then the batch, and gives the state and then the outputs."""

    function: Function
    state: dict[str, torch.Tensor]  # the initial values by name, in the order of the function's parameters
    outputs: Any  # the step's result, with tensors on the meta device as leaves
    module_names: dict[int, str]  # by id, for source metadata
    aliases: dict[str, list[str]]  # this and the next four are fields of `TensorSpec`
    nonzero: set[str]
    kinds: dict[str, str]
    owners: dict[str, str]
    overwrites: dict[int, set[int]]  # by the inputs' positions
    varying: set[str]  # the paths of the Python values that are no constants of the program
    checks: list[str]  # if there are any, the last result is the number of the one that has failed, or 0
    conditions: set[Node]  # those of the step's branches
    graph: Graph
    errors: dict[str, tuple[type[BaseException], ...]]  # what eager PyTorch raises, by the message of each check
    collective_conditions: frozenset[Node] = frozenset()  # those of the branches that lead to a collective

    def written(self) -> set[str]:
        """Return the names of the state that a call may change."""
        nodes = zip(self.state, self.function.parameters, self.function.results, strict=False)
        return {name for name, before, after in nodes if after is not before}

    def read(self) -> set[str]:
        """Return the names of the state that some result is computed from."""
        count, parameters, results = len(self.state), self.function.parameters, self.function.results
        computed = [after for before, after in zip(parameters[:count], results, strict=False) if after is not before]
        needed = set(ancestors([*computed, *results[count:]]))
        return {name for name, node in zip(self.state, parameters, strict=False) if node in needed}

    def trimmed(self) -> "Program":
        """Return the program without the state that it neither reads nor writes."""
        count, used = len(self.state), self.written() | self.read()
        parameters, results = self.function.parameters, self.function.results
        rows = [row for row in zip(self.state, parameters, results, strict=False) if row[0] in used]
        function = Function(
            (*(row[1] for row in rows), *parameters[count:]), (*(row[2] for row in rows), *results[count:])
        )
        return replace(self, function=function, state={row[0]: self.state[row[0]] for row in rows})

    def __str__(self) -> str:
        """List the nodes, one to a line, and then the results. State has its own names, and other nodes numbers."""
        parameters, results = self.function.parameters, self.function.results
        names = dict(zip(parameters, [*self.state, *(f"batch.{i}" for i in range(len(parameters)))], strict=False))
        lines = []
        for number, node in enumerate(ancestor for ancestor in ancestors(results) if ancestor not in names):
            args, kwargs = tree.map_leaves(lambda operand: _Bare(names[operand]), (node.args, node.kwargs), of=Node)
            shown = ", ".join([*map(repr, args), *(f"{key}={value}" for key, value in kwargs.items())])
            types = " ".join(type_text(dtype_name(meta), meta.shape) for meta in tree.leaves(node.meta, of=Meta))
            names[node] = f"%{number}"
            lines.append(f"%{number}: {types} = {node.target}({shown})  # {node.origin.phase}")
        labels = [*self.state, *(f"outputs.{i}" for i in range(len(results)))]
        return "\n".join(lines + [f"{label} <- {names[node]}" for label, node in zip(labels, results, strict=False)])


class _Bare(str):
    """A string that is shown without quotes, also inside a tuple."""

    __repr__ = str.__str__
