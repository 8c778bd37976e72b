"""Names a trainer's state and records its reference, in separate calls. `trainhlo.Route` does all of it in one."""

import copy
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch_xla.examples.support.data import Batch

import trainhlo

LR = "optimizer.param_groups.0.lr"


class Trains(Protocol):
    """What these helpers need of a trainer. `Trainer` has it, and so may a class of your own."""

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def step_fn(self, data: Tensor, target: Tensor) -> Tensor: ...


AnyTrainer = TypeVar("AnyTrainer", bound=Trains)


def objects(trainer: Trains) -> dict[str, nn.Module | torch.optim.Optimizer]:
    return {"model": trainer.model, "optimizer": trainer.optimizer}


def named_tensors(trainer: Trains) -> dict[str, Tensor]:
    """Return the parameters, buffers, slots and learning rates. Other hyper-parameters become constants."""
    named = trainhlo.named_state(objects(trainer))
    specs = trainhlo.Signature.from_example(named, (), outputs=None).state
    return {
        spec.name: named[spec.name] for spec in specs if spec.kind != "hyper-parameter" or spec.name.endswith(".lr")
    }


def with_slots(trainer: AnyTrainer, batch: Batch) -> AnyTrainer:
    """Copy a trainer, and give its optimizer slots of zeros. The first step is then the same graph as the later ones.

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


def eager_reference(trainer: Trains, batch: Batch, state: dict[str, Tensor]) -> trainhlo.Reference:
    """Record what the unmodified `step_fn` computes in eager PyTorch, for `verify` to judge the export by."""
    signature = trainhlo.Signature.from_example(state, batch, outputs=torch.zeros(()), arg_names=("images", "labels"))
    return trainhlo.record_reference(
        trainer.step_fn, batch, state=objects(trainer), initial_state=state, signature=signature
    )


def slot_name(parameter: str) -> str:
    """Return the state name of SGD's momentum for the parameter `model.<name>`."""
    return f"optimizer.state.{parameter.removeprefix('model.')}.momentum_buffer"
