"""Export the whole step as a pure graph made with torch.func and make_fx, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export_fx
"""

from argparse import Namespace

from torch import Tensor
from torch.func import functional_call, grad_and_value
from torch.fx.experimental.proxy_tensor import make_fx
from torch_xla.examples.support.data import BATCH_NAMES, Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.fx_cures import FxCures, Tensors
from torch_xla.examples.support.output import plain_errors, where_to_look, write_mlir
from torch_xla.examples.trainer import Trainer, resnet_trainer, stateful
from tqdm import tqdm

import trainhlo


def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    # A route names the state, and records what eager PyTorch makes of the step.
    with trainhlo.Route("make_fx", trainer.step_fn, batch, state=stateful(trainer), arg_names=BATCH_NAMES) as route:
        cures = FxCures(route, trainer)

        # 1. Make the loss a pure function of the weights, since torch.func differentiates functions.
        def compute_loss(weights: Tensors, state: Tensors, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensors]:
            buffers = cures.copy_buffers(state)
            return functional_call(cures.model_and_loss, weights | buffers, (images, labels)), buffers

        # 2. Write the step as state in, new state out, since a graph cannot change a Python object.
        def step(state: Tensors, images: Tensor, labels: Tensor) -> tuple[Tensors, Tensor]:
            weights = {update.parameter: state[update.parameter] for update in route.updates()}
            gradients, (loss, buffers) = grad_and_value(compute_loss, has_aux=True)(weights, state, images, labels)
            new_state = state | buffers
            for update in route.updates():
                new_state |= cures.pure_update(update, state, gradients[update.parameter])
            return new_state, loss

        # 3. Trace it. Autograd runs meanwhile, so the backward pass becomes ordinary ATen ops.
        with cures.while_tracing():
            graph = make_fx(step, tracing_mode="fake")(cures.state, *batch)

        # 4. Lower the ATen ops to StableHLO. `carry=1` says that the first argument is the state.
        return route.finish(trainhlo.export(graph, (cures.state, *batch), carry=1, reference=False))


def train(args: Namespace) -> None:
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes)
    batches = Batches(data.train, args)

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
        train(export_flags(__doc__, output="resnet_step_fx").parse_args())
