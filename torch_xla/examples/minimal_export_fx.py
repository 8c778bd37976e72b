"""Print the StableHLO of a whole training step, through torch.func and make_fx.

Run: python -m torch_xla.examples.minimal_export_fx > step.mlir

Good for reading, and for models as plain as this one. The update is written here, not taken from your optimizer.
The arguments of @main have no names, come in order of use, and include Python numbers such as the rate. BatchNorm,
dropout and attention are left out, and nothing is compared with PyTorch. train_resnet_export_fx cures all that.
"""

import torch
import torch_xla
import torch_xla.backends
import torch_xla.core.xla_model as xm
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value
from torch.fx.experimental.proxy_tensor import make_fx

Weights = dict[str, Tensor]


def main() -> None:
    device = torch_xla.device()
    torch_xla.backends.set_mat_mul_precision("highest")  # or a TPU would multiply in bfloat16
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))

    def compute_loss(weights: Weights, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(functional_call(model, weights, (x,)), y)

    def step(weights: Weights, x: Tensor, y: Tensor) -> tuple[Weights, Tensor]:
        gradients, loss = grad_and_value(compute_loss)(weights, x, y)
        return {name: weight - 0.1 * gradients[name] for name, weight in weights.items()}, loss

    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    x, y = torch.randn(4, 8), torch.tensor([0, 1, 2, 0])
    graph = make_fx(step)(weights, x, y)  # one list of ATen ops, the backward among them: see graph.code

    # Anything that lowers ATen ops can take it from here. torch_xla does so when the graph is called on its tensors.
    new_weights, loss = graph({name: weight.to(device) for name, weight in weights.items()}, x.to(device), y.to(device))
    print(xm.get_stablehlo([*new_weights.values(), loss]))


if __name__ == "__main__":
    main()
