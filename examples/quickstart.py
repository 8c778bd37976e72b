"""The short way: export an ordinary, unmodified training step, and train from the export.

Run: python examples/quickstart.py [OUTPUT]
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import trainhlo


class Trainer:
    def __init__(self) -> None:
        self.model = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10)
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.loss_fn = nn.CrossEntropyLoss()

    def step_fn(self, data: Tensor, target: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss_fn(self.model(data), target)
        loss.backward()
        self.optimizer.step()
        return loss


def main(output: str = "quickstart_step") -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    held_out, train = torch.randperm(len(labels)).tensor_split([360])
    trainer = Trainer()

    batch = (images[train[:32]], labels[train[:32]])
    trainhlo.export(trainer.step_fn, batch).save(output)

    exported = trainhlo.load(output)
    print(trainhlo.verify(exported))
    program, state = exported.compile(), exported.initial_state
    for step in range(200):
        rows = train[torch.randint(len(train), (32,))]
        state, loss = program(state, images[rows], labels[rows])
        if step % 50 == 0:
            print(f"step {step}: loss {float(loss):.4f}")

    trainhlo.restore(state, {"model": trainer.model, "optimizer": trainer.optimizer})
    predictions = trainer.model.eval()(images[held_out]).argmax(dim=1)
    print(f"held-out accuracy {(predictions == labels[held_out]).float().mean():.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
