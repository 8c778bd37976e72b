"""Export the whole step through torchax, jax.grad, optax and jax.export, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export_jax
"""

from argparse import Namespace

import jax
import optax
from torch_xla.examples.support.bundled_torchax import extract_jax
from torch_xla.examples.support.data import BATCH_NAMES, Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.output import plain_errors, where_to_look, write_mlir
from torch_xla.examples.support.torchax_cures import Arrays, TorchaxCures
from torch_xla.examples.trainer import Trainer, resnet_trainer, stateful
from tqdm import tqdm

import trainhlo


@jax.enable_x64(True)  # or JAX narrows the labels and BatchNorm's counters to int32
def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    # A route names the state, and records what eager PyTorch makes of the step.
    with trainhlo.Route("torchax", trainer.step_fn, batch, state=stateful(trainer), arg_names=BATCH_NAMES) as route:
        cures = TorchaxCures(route, trainer)

        # 1. Turn the model and its loss into a pure JAX function. From here on, nothing is PyTorch's.
        _, forward = extract_jax(cures.model_and_loss)

        def compute_loss(weights: Arrays, state: Arrays, *inputs: jax.Array) -> tuple[jax.Array, Arrays]:
            return forward(cures.module_tensors(state | weights), inputs, cures.random_key(state))

        def step(state: Arrays, images: jax.Array, labels: jax.Array) -> tuple[Arrays, jax.Array]:
            # 2. Let JAX write the backward pass, since torchax has translated only the forward pass.
            weights = {update.parameter: state[update.parameter] for update in route.updates()}
            (loss, buffers), gradients = jax.value_and_grad(compute_loss, has_aux=True)(weights, state, images, labels)

            # 3. Update each weight with optax, since JAX cannot trace torch.optim.
            new_state = state | buffers
            for update in route.updates():
                name, (optimizer, slots) = update.parameter, cures.optax_twin(update, state)
                change, slots = optimizer.update(gradients[name], slots, weights[name])
                new_state |= {name: optax.apply_updates(weights[name], change)} | cures.named_slots(update, slots)
            return new_state, loss

        # 4. Export the step. Whatever JAX can jit, it can write as StableHLO.
        exported = jax.export.export(cures.jit_in_order(step))(*cures.argument_types)
        return route.finish(exported.mlir_module_serialized)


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
        train(export_flags(__doc__, output="resnet_step_jax").parse_args())
