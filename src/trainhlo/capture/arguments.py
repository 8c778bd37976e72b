"""Refuses arguments that are more than values: those tied to the state, and those that overwrite each other."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from trainhlo.aten.graph import Node
from trainhlo.aten.source import note
from trainhlo.aten.storage import Storage
from trainhlo.capture.inputs import StateInput
from trainhlo.objects.naming import optimizers
from trainhlo.objects.step import Step
from trainhlo.objects.tensors import addresses, identity, plain, reached_leaves


def check_apart_from_state(step: Step, state: Iterable[StateInput], changed: Collection[Node]) -> None:
    """Refuse an argument that follows a tensor which the step changes or would train through it.

    The program would be given a stale value, and would send the gradient nowhere.
    """
    groups = [group for optimizer in optimizers(step.objects).values() for group in optimizer.param_groups]
    tensors = [(piece, piece.initial) for piece in state if piece.storage and piece.initial is not None]
    trained = {identity(weight) for group in groups for weight in group["params"]}
    # Without an optimizer, a step that changes anything may update by hand whatever has a gradient.
    trained |= {identity(tensor) for piece, tensor in tensors if piece.node in changed or (changed and not groups)}
    written = [(piece, addresses(tensor)) for piece, tensor in tensors if piece.node in changed]
    for name, argument in (pair for variant in step.variants for pair in variant.named_arguments().items()):
        memory = addresses(plain(argument))
        tied = [piece for piece, other in written if max(memory.start, other.start) < min(memory.stop, other.stop)]
        if argument.requires_grad:
            sources = trained.intersection(map(identity, (argument, *reached_leaves(argument))))
            tied += [piece for piece, tensor in tensors if identity(tensor) in sources]
        if tied:
            how = "is computed from" if argument.grad_fn else "shares memory with"
            note(
                f"the argument {name} {how} {tied[0].name}, which training changes",
                f"Use {tied[0].name} inside the step, and pass only data, such as the indices of its rows. "
                "If the example just happens to be tied to it, export with a detach().clone().",
            )


def overwrites(arguments: Sequence[Storage], accesses: Iterable[tuple[Storage, bool]]) -> dict[int, set[int]]:
    """Map the position of each argument that a call writes to those that it reads afterwards.

    If they shared its memory, eager PyTorch would see the write in them, and the program would not.
    """
    positions, read_after = {storage: position for position, storage in enumerate(arguments)}, dict[int, set[int]]()
    for storage, is_write in accesses:
        if (position := positions.get(storage)) is None:
            continue
        if is_write:
            read_after.setdefault(position, set())
        for written, read in read_after.items():
            if written != position and not is_write:
                read.add(position)
    return read_after
