"""Export the whole step through torchax, jax.grad, optax and jax.export, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export_jax
"""

import copy
import math
from argparse import Namespace
from functools import partial
from typing import Any

import jax
import optax
from torch import Tensor, nn
from torch_xla.examples.support.batch_norm import PlainBatchNorm
from torch_xla.examples.support.bundled_torchax import call_jax, extract_jax
from torch_xla.examples.support.data import Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.output import plain_errors, write_mlir
from torch_xla.examples.support.step_state import LR, eager_reference, named_tensors, objects, slot_name, with_slots
from torch_xla.examples.trainer import Trainer, resnet_trainer
from tqdm import tqdm

import trainhlo

Arrays = dict[str, jax.Array]


class LossAndBuffers(nn.Module):
    """extract_jax returns only what forward returns, so the updated BatchNorm statistics have to be among it."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self.loss_fn = copy.deepcopy(trainer.model), trainer.loss_fn
        for module in self.model.modules():
            if isinstance(module, nn.MaxPool2d):  # JAX cannot differentiate torchax's max pooling
                module.forward = partial(call_jax, partial(max_pool, module))  # type: ignore[method-assign]

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        with PlainBatchNorm():
            return self.loss_fn(self.model(images), labels), dict(self.named_buffers())


def max_pool(layer: Any, x: jax.Array) -> jax.Array:
    size, stride, pad = layer.kernel_size, layer.stride, (layer.padding, layer.padding)
    window, strides, padding = (1, 1, size, size), (1, 1, stride, stride), ((0, 0), (0, 0), pad, pad)
    return jax.lax.reduce_window(x, -math.inf, jax.lax.max, window, strides, padding)


@jax.enable_x64(True)  # or JAX narrows the labels and BatchNorm's counters to int32
def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    state = named_tensors(with_slots(trainer, batch))
    module = LossAndBuffers(trainer)
    tensors, forward = extract_jax(module)
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]

    def step(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        # Flat, because JAX sorts a dict by its keys and the signature has an order of its own.
        old, inputs = dict(zip(state, arrays, strict=False)), arrays[len(state) :]

        def compute_loss(parameters: Arrays) -> tuple[jax.Array, Arrays]:
            return forward({name: old[name] for name in tensors} | parameters, inputs)

        parameters = {name: old[name] for name in trained}
        (loss, buffers), gradients = jax.value_and_grad(compute_loss, has_aux=True)(parameters)
        sgd = optax.sgd(old[LR], momentum=trainer.optimizer.defaults["momentum"])
        slots = optax.tree.set(sgd.init(parameters), trace={name: old[slot_name(name)] for name in trained})
        updates, slots = sgd.update(gradients, slots)
        new = old | buffers | optax.apply_updates(parameters, updates)
        new |= {slot_name(name): slot for name, slot in optax.tree.get(slots, "trace").items()}
        return *new.values(), loss

    exported = jax.export.export(jax.jit(step, keep_unused=True))(*(t.numpy() for t in (*state.values(), *batch)))
    signature = trainhlo.Signature.from_example(
        state, batch, outputs=exported.out_avals[-1], arg_names=("images", "labels")
    )
    reference = eager_reference(trainer, batch, state)
    return trainhlo.ExportedStep(exported.mlir_module_serialized, signature, state, reference)


def train(args: Namespace) -> None:
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes)
    batches = Batches(data.train, args)

    exported = export_step(trainer, next(iter(batches)))
    trainhlo.verify(exported)  # raises, so a wrong program is never saved
    exported.save(args.output)
    write_mlir(exported, args)

    exported = trainhlo.load(args.output)
    print(f"saved to {args.output}; {trainhlo.verify(exported)}")
    program, state = exported.compile(), exported.initial_state
    for step, (images, labels) in enumerate(tqdm(batches)):
        state[LR] = args.lr * (1 - step / args.steps)  # the rate is state, so a schedule needs no new export
        state, loss = program(state, images, labels)
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {float(loss):.4f}")

    trainhlo.restore(state, objects(trainer))
    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    with plain_errors():
        train(export_flags(__doc__, output="resnet_step_jax").parse_args())
