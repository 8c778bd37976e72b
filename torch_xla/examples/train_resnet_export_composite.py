"""Export GELU's forward and backward as composites, with torch_xla's StableHLOCompositeBuilder.

Run: python -m torch_xla.examples.train_resnet_export_composite
"""

from argparse import Namespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.output import plain_errors, where_to_look, write_mlir
from torch_xla.examples.train_resnet_export import export_step
from torch_xla.examples.trainer import resnet_trainer, stateful
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder
from tqdm import tqdm

import trainhlo


class MarkedGelu(torch.autograd.Function):
    """The builder's marks have no gradient. Inside a Function they need none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        # 1. Mark the inputs and the outputs. The ops between them become one stablehlo.composite.
        ctx.save_for_backward(x)
        builder = StableHLOCompositeBuilder("composite.gelu", {"approximate": "none"})
        return builder.mark_outputs(F.gelu(builder.mark_inputs(x)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # 2. Mark the backward too, or your compiler would still need the erf in it.
        builder = StableHLOCompositeBuilder("composite.gelu_backward", {"approximate": "none"})
        x, gradient = builder.mark_inputs(*ctx.saved_tensors, gradient)
        return builder.mark_outputs(torch.ops.aten.gelu_backward(gradient, x))


class Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # 3. Mark only on the XLA device: a marked graph cannot run, and eager PyTorch must, as the reference.
        return MarkedGelu.apply(x) if x.device.type == "xla" else F.gelu(x)


def train(args: Namespace) -> None:
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes)
    batches = Batches(data.train, args)
    # 4. Put the marked layer into the model. The export is then that of train_resnet_export.
    for name, module in list(trainer.model.named_modules()):
        if isinstance(module, nn.ReLU):
            trainer.model.set_submodule(name, Gelu())

    exported = export_step(trainer, next(iter(batches)))  # raises unless it matches eager PyTorch
    exported.save(args.output)
    write_mlir(exported, args)

    exported = trainhlo.load(args.output)
    print(f"saved to {args.output}; {trainhlo.verify(exported)}")
    program, state = exported.compile(), exported.initial_state
    for step, (images, labels) in enumerate(tqdm(batches)):
        state["optimizer.param_groups.0.lr"] = args.lr * (1 - step / args.steps)  # a schedule needs no new export
        state, loss = program(state, images, labels)
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {float(loss):.4f}")

    trainhlo.restore(state, stateful(trainer))
    print(where_to_look(args))
    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    with plain_errors():
        train(export_flags(__doc__, output="resnet_step_composite").parse_args())
