"""Export the whole step through torchax, jax.grad, optax and jax.export, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export_jax
"""

import copy
import math
from argparse import Namespace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from torch import Tensor, nn, optim
from torch.overrides import TorchFunctionMode
from torch_xla.examples.support.batch_norm import PlainBatchNorm
from torch_xla.examples.support.bundled_torchax import call_jax, extract_jax
from torch_xla.examples.support.data import Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.output import plain_errors, where_to_look, write_mlir
from torch_xla.examples.trainer import Trainer, resnet_trainer, stateful
from tqdm import tqdm

import trainhlo

Arrays = dict[str, jax.Array]
OPTAX_FIELDS = {"momentum_buffer": "trace", "step": "count", "exp_avg": "mu", "exp_avg_sq": "nu"}


class LossAndBuffers(nn.Module):
    """extract_jax returns only what forward returns, so the updated BatchNorm statistics have to be among it."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self.loss_fn = copy.deepcopy(trainer.model), trainer.loss_fn

    def forward(self, images: Tensor, labels: Tensor, **key: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        with PlainBatchNorm(), JaxMaxPool(), trainhlo.keyed_draws(key):
            loss = self.loss_fn(self.model(images), labels)
        return loss, dict(self.named_buffers()) | key


class JaxMaxPool(TorchFunctionMode):
    """Sends max pooling to the function below, since JAX cannot differentiate torchax's own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.max_pool2d:
            return call_jax(partial(max_pool, nn.MaxPool2d(*args[1:], **kwargs)), args[0])
        return func(*args, **(kwargs or {}))


def max_pool(layer: Any, x: jax.Array) -> jax.Array:
    size, stride, pad = (np.broadcast_to(n, 2) for n in (layer.kernel_size, layer.stride, layer.padding))
    if np.any(np.not_equal(layer.dilation, 1)):
        raise NotImplementedError("max pooling with dilation")
    more = (size - x.shape[2:] - 2 * pad) % stride * layer.ceil_mode  # room for a last window that overhangs
    padding = [(0, 0), (0, 0), *zip(pad, np.where(pad + more < size, pad + more, pad), strict=True)]
    return jax.lax.reduce_window(x, -math.inf, jax.lax.max, (1, 1, *size), (1, 1, *stride), padding)


def optax_twin(route: trainhlo.Route, update: trainhlo.Update, lr: jax.Array) -> optax.GradientTransformation:
    """Build the optax optimizer that does to one parameter what the trainer's does."""
    settings = update.settings
    if not isinstance(update.optimizer, optim.SGD | optim.Adam) or settings.get("amsgrad"):
        route.refuse(f"the optimizer {'AMSGrad' if settings.get('amsgrad') else type(update.optimizer).__name__}")
    stages = [optax.add_decayed_weights(settings["weight_decay"])]
    if isinstance(update.optimizer, optim.Adam):  # AdamW is an Adam that decays afterwards
        adam = optax.scale_by_adam(settings["betas"][0], settings["betas"][1], settings["eps"])
        stages.insert(0 if settings["decoupled_weight_decay"] else 1, adam)
    elif settings["momentum"]:
        stages += [optax.scale(1 - settings["dampening"]), optax.trace(settings["momentum"], settings["nesterov"])]
    return optax.chain(optax.scale(-1 if settings["maximize"] else 1), *stages, optax.scale_by_learning_rate(lr))


@jax.enable_x64(True)  # or JAX narrows the labels and BatchNorm's counters to int32
def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    inputs = ("images", "labels")
    with trainhlo.Route("torchax", trainer.step_fn, batch, state=stateful(trainer), arg_names=inputs) as route:
        _, forward = extract_jax(LossAndBuffers(trainer))
        in_modules = [spec for spec in route.signature.state if spec.kind in ("parameter", "buffer")]

        def compute_loss(parameters: Arrays, old: Arrays, images: jax.Array, labels: jax.Array) -> Any:
            values = old | parameters
            tensors = {name: values[spec.name] for spec in in_modules for name in (spec.name, *spec.aliases)}
            return forward(tensors, (images, labels), {name: old[name] for name in old if name == "rng"})

        def step(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            # Flat, because JAX sorts a dict by its keys and the signature has an order of its own.
            old = dict(zip(route.state, arrays, strict=False))
            parameters = {update.parameter: old[update.parameter] for update in route.updates()}
            (loss, buffers), gradients = jax.value_and_grad(compute_loss, has_aux=True)(parameters, old, *arrays[-2:])
            new = old | buffers
            for update in route.updates():
                twin, name = optax_twin(route, update, old[update.lr]), update.parameter
                fields = {OPTAX_FIELDS[key]: slot for key, slot in update.slots.items()}
                slots = optax.tree.set(twin.init(old[name]), **{field: old[slot] for field, slot in fields.items()})
                change, slots = twin.update(gradients[name], slots, old[name])
                new[name] = optax.apply_updates(old[name], change)
                new |= {slot: optax.tree.get(slots, field) for field, slot in fields.items()}
            return *(new[name] for name in route.state), loss

        arrays = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in route.signature.arguments]
        return route.finish(jax.export.export(jax.jit(step, keep_unused=True))(*arrays).mlir_module_serialized)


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
