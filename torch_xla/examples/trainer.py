"""The trainer that every recipe shares: a model, an optimizer, a loss and one ordinary step."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch_xla.examples.support.models import build_resnet


@dataclass
class Trainer:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss_fn: Callable[[Tensor, Tensor], Tensor]

    def step_fn(self, data: Tensor, target: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss_fn(self.model(data), target)
        loss.backward()
        self.optimizer.step()
        return loss


def stateful(trainer: Trainer) -> dict[str, nn.Module | torch.optim.Optimizer]:
    """Return what holds a trainer's tensors, by the keys that begin their names. A loss may hold class weights."""
    loss_fn = getattr(trainer, "loss_fn", None)  # a class of your own may have none
    loss = {"loss_fn": loss_fn} if isinstance(loss_fn, nn.Module) else {}
    return {"model": trainer.model, **loss, "optimizer": trainer.optimizer}


def resnet_trainer(args: Namespace, classes: int, device: torch.device | str = "cpu") -> Trainer:
    torch.manual_seed(args.seed)
    # Moving to an XLA device makes new parameters, so the optimizer is built after the move.
    model = build_resnet(args.model, classes, args.image_size).to(device)
    return Trainer(model, torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9), nn.CrossEntropyLoss())
