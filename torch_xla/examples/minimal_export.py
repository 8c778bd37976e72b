"""Print the StableHLO of a whole training step, through torch_xla's lazy tensors.

Run: python -m torch_xla.examples.minimal_export > step.mlir

Good for reading, not yet for training. The arguments of @main have no names, come in order of use, and include Python
numbers such as the rate. Momentum or Adam would give the graph of the first step only, BatchNorm another running_var
than PyTorch's, and dropout one mask for ever. Nothing is compared with PyTorch. train_resnet_export cures all that.
"""

import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
from torch import Tensor, nn


def main() -> None:
    device = torch_xla.device()
    torch_xla.backends.set_mat_mul_precision("highest")  # or a TPU would multiply in bfloat16
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    x, y = torch.randn(4, 8).to(device), torch.tensor([0, 1, 2, 0]).to(device)
    loss = step(x, y)  # no sync follows, so this only records the step
    print(xm.get_stablehlo([*model.parameters(), loss]))  # the graph that leads to the new weights and the loss


if __name__ == "__main__":
    main()
