"""Lists what a call does to its arguments, as *edits* that the program returns beside its outputs."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from trainhlo.artifact import tree
from trainhlo.artifact.signature import COPY, DELETE, SET, Edited


class Arguments:
    """A batch, as `(args, kwargs)`, before the step is called on it."""

    def __init__(self, batch: Any) -> None:
        self.tensors = tree.leaves(batch)
        self._containers: dict[tree.Path, tree.Container] = {}
        self._note(batch, ())

    def _note(self, value: Any, path: tree.Path) -> None:
        if (container := tree.open_container(value)) and len(path) <= tree.MAX_DEPTH:
            if len(path) > 1:  # the step gets its own `args` and `kwargs`
                self._containers[path] = container
            for key, item in container.items.items():
                self._note(item, (*path, key))

    def beside(self, outputs: Any, written: Collection[int]) -> Any:
        """Return a call's outputs, with its edits if it has made any. `written` has positions among `tensors`."""
        edits: list[tuple[str, Any, Any]] = [(COPY, position, self.tensors[position]) for position in sorted(written)]
        for path, before in self._containers.items():
            old, new = before.items, (tree.open_container(before.value) or before).items
            edits += [(SET, (*path, key), item) for key, item in new.items() if key not in old or old[key] is not item]
            edits += [(DELETE, (*path, key), None) for key in reversed(old) if key not in new]
        return Edited(outputs, edits) if edits else outputs
