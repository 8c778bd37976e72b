"""The state that the export recipes share, so that all of them write the same signature."""

import copy

import torch
from torch import Tensor, nn
from torch_xla.examples.support.data import Batch
from torch_xla.examples.trainer import Trainer

import trainhlo

LR = "optimizer.param_groups.0.lr"


def objects(trainer: Trainer) -> dict[str, nn.Module | torch.optim.Optimizer]:
    return {"model": trainer.model, "optimizer": trainer.optimizer}


def named_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """Parameters, buffers, optimizer slots and learning rates. Other hyper-parameters become constants."""
    named = trainhlo.named_state(objects(trainer))
    return {name: tensor for name, tensor in named.items() if ".param_groups." not in name or name.endswith(".lr")}


def with_slots(trainer: Trainer, batch: Batch) -> Trainer:
    """A copy whose optimizer has its slots already. It makes them in its first step, which is then another graph.

    Zero is the right start for Adam, and for SGD without dampening. Where it is not, `verify` fails.
    """
    ready = copy.deepcopy(trainer)
    if not ready.optimizer.state:
        ready.step_fn(*batch)
        ready.optimizer.zero_grad()
        ready.model.load_state_dict(trainer.model.state_dict())
        for slots in ready.optimizer.state.values():
            for slot in slots.values():
                slot.zero_()
    return ready


def eager_reference(trainer: Trainer, batch: Batch, state: dict[str, Tensor]) -> trainhlo.Reference:
    """What the unmodified `step_fn` computes in eager PyTorch, for `verify` to judge the export by."""
    signature = trainhlo.Signature.from_example(state, batch, outputs=torch.zeros(()), arg_names=("images", "labels"))
    return trainhlo.record_reference(
        trainer.step_fn, batch, state=objects(trainer), initial_state=state, signature=signature
    )


def slot_name(parameter: str) -> str:
    """The state name of SGD's momentum for the parameter `model.<name>`."""
    return f"optimizer.state.{parameter.removeprefix('model.')}.momentum_buffer"
