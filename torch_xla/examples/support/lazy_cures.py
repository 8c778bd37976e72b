"""The cures for the traps of exporting through lazy tensors. docs/explanation/routes.md lists the traps."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch_xla
import torch_xla.debug.metrics as met
from torch import Tensor, nn
from torch_xla import _XLAC
from torch_xla.examples.support.batch_norm import PlainBatchNorm
from torch_xla.examples.support.data import Batch
from torch_xla.examples.trainer import Trainer, stateful

import trainhlo


class LazyCures:
    """Makes the graph that torch_xla records one that can train. Its block discards what is still pending."""

    def __init__(self, route: trainhlo.Route) -> None:
        self._route = route

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        _XLAC._clear_pending_irs(str(torch_xla.device()))

    def copy_to_device(self, trainer: Trainer, batch: Batch) -> tuple[Trainer, Tensor, Tensor]:
        """Copy a trainer and a batch, so that each of their tensors becomes an argument of the graph."""
        ready = copy.deepcopy(trainer)
        trainhlo.restore(self._route.state, stateful(ready))  # gives it slots, so the first step is like the later ones
        self._trainer, (images, labels) = _trainer_on_device(ready), map(_to_device, batch)
        self._key = {name: _to_device(tensor) for name, tensor in self._route.state.items() if name == "rng"}
        torch_xla.sync(wait=True)
        # The graph's arguments will have no names, so note which buffer of the device is which.
        arguments = zip(self._route.signature.arguments, [*self.new_state(), images, labels], strict=True)
        self._names = {_buffers([tensor])[0][0]: spec.name for spec, tensor in arguments}
        return self._trainer, images, labels

    @contextlib.contextmanager
    def while_recording(self) -> Iterator[None]:
        """Correct BatchNorm and dropout, and refuse a step that cuts the graph."""
        optimizer = self._trainer.optimizer
        optimizer.register_step_pre_hook(lambda *_: self._check_on_device("a step"))
        optimizer.register_step_post_hook(
            lambda *_: self._check_on_device(f"an optimizer, {type(optimizer).__name__},")
        )
        met.clear_all()
        with PlainBatchNorm(), trainhlo.keyed_draws(self._key):
            yield
        self._check_on_device("a step")

    def new_state(self) -> list[Tensor]:
        """List the state as it is on the device now, in the signature's order."""
        tensors = trainhlo.named_state(stateful(self._trainer)) | self._key
        return [tensors[name] for name in self._route.state]

    def arrange_arguments(self, bytecode: bytes, results: list[Tensor]) -> str:
        """Give @main the signature's arguments. torch_xla lists them in order of use, among the Python numbers."""
        buffers, values = _buffers(results)
        sources = [self._names.get(buffer) or value.cpu() for buffer, value in zip(buffers, values, strict=True)]
        if _XLAC._get_seed_info_id() in buffers:
            self._route.refuse("random numbers that only the device draws, which would repeat at each step")
        if any(not isinstance(source, str) and source.dim() for source in sources):
            self._route.refuse("a tensor that is not state, as a buffer of the model would be")
        return trainhlo.arrange_arguments(bytecode, sources, self._route.signature)  # the numbers become constants

    def _check_on_device(self, what: str) -> None:
        events = {*met.counter_names(), *met.metric_names()}
        if met.executed_fallback_ops() or events & {"CachedCompile", "UncachedCompile", "TransferFromDeviceTime"}:
            cause = ", ".join(met.executed_fallback_ops()) or "a sync or a copy to the CPU"
            self._route.refuse(f"{what} that leaves the device ({cause}), which would freeze this batch's values")


def _buffers(tensors: list[Tensor]) -> tuple[list[int], list[Tensor]]:
    """Return the ids and the values of the device's buffers that these tensors are computed from."""
    return _XLAC._get_tensors_xla_device_data_node(tensors)


def _to_device(tensor: Tensor) -> Tensor:
    """Move a tensor. A scalar travels with an axis, or torch_xla would make it a constant or share its buffer."""
    if tensor.dim():
        return tensor.detach().to(torch_xla.device())
    return tensor.detach()[None].to(torch_xla.device())[0].clone()


def _trainer_on_device(trainer: Trainer) -> Trainer:
    """Copy the model and the optimizer together, since `model.to` would leave the optimizer with the old weights."""
    modules = nn.ModuleList(part for part in stateful(trainer).values() if isinstance(part, nn.Module))
    slots = (slot for slots in trainer.optimizer.state.values() for slot in slots.values() if torch.is_tensor(slot))
    moved: dict[int, Any] = {id(tensor): _to_device(tensor) for tensor in itertools.chain(modules.buffers(), slots)}
    moved |= {id(p): nn.Parameter(_to_device(p), p.requires_grad) for p in modules.parameters()}
    lazy = copy.deepcopy(trainer, memo=moved)
    for group in lazy.optimizer.param_groups:
        # SGD reads a tensor's learning rate back to the host, unless it requires a gradient.
        group["lr"] = _to_device(torch.tensor(float(group["lr"]))).requires_grad_()
        # Adam reads its step count back unless it is capturable, and the kernels for lists of tensors read `lr`.
        settings = {"capturable": True, "foreach": False, "fused": False}
        group.update({name: value for name, value in settings.items() if name in group})
    return lazy
