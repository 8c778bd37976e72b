"""The cures for the traps of exporting through torchax and optax. docs/explanation/routes.md lists the traps."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from torch import Tensor, nn, optim
from torch.overrides import TorchFunctionMode
from torch_xla.examples.support.batch_norm import PlainBatchNorm
from torch_xla.examples.support.bundled_torchax import call_jax
from torch_xla.examples.trainer import Trainer

import trainhlo

Arrays = dict[str, jax.Array]
_OPTAX_FIELDS = {"momentum_buffer": "trace", "step": "count", "exp_avg": "mu", "exp_avg_sq": "nu"}


class TorchaxCures:
    """Makes torchax and optax compute what a trainer does, on its state's names."""

    def __init__(self, route: trainhlo.Route, trainer: Trainer) -> None:
        self._route = route
        self.model_and_loss = _ModelAndLoss(trainer)
        self.argument_types = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in route.signature.arguments]

    def module_tensors(self, state: Arrays) -> Arrays:
        """Pick the module's tensors. A tied weight stands under each of its names, or some uses get no gradient."""
        specs = (spec for spec in self._route.signature.state if spec.kind in ("parameter", "buffer"))
        return {name: state[spec.name] for spec in specs for name in (spec.name, *spec.aliases)}

    def random_key(self, state: Arrays) -> Arrays:
        """Pick the key for dropout, if the step has any. torchax's own would be a constant of the trace."""
        return {"rng": state["rng"]} if "rng" in state else {}

    def optax_twin(self, update: trainhlo.Update, state: Arrays) -> tuple[optax.GradientTransformation, Any]:
        """Return the optax optimizer that does to one weight what the trainer's does, and its slots from the state."""
        settings = update.settings
        if not isinstance(update.optimizer, optim.SGD | optim.Adam) or settings.get("amsgrad"):
            name = "AMSGrad" if settings.get("amsgrad") else type(update.optimizer).__name__
            self._route.refuse(f"the optimizer {name}")
        stages = [optax.add_decayed_weights(settings["weight_decay"])]
        if isinstance(update.optimizer, optim.Adam):  # AdamW is an Adam that decays afterwards
            adam = optax.scale_by_adam(settings["betas"][0], settings["betas"][1], settings["eps"])
            stages.insert(0 if settings["decoupled_weight_decay"] else 1, adam)
        elif settings["momentum"]:
            stages += [optax.scale(1 - settings["dampening"]), optax.trace(settings["momentum"], settings["nesterov"])]
        sign = optax.scale(-1 if settings["maximize"] else 1)
        twin = optax.chain(sign, *stages, optax.scale_by_learning_rate(state[update.lr]))
        slots = {_OPTAX_FIELDS[key]: state[name] for key, name in update.slots.items()}
        return twin, optax.tree.set(twin.init(state[update.parameter]), **slots)

    def named_slots(self, update: trainhlo.Update, slots: Any) -> Arrays:
        """Give optax's slots the names that they have in the state."""
        return {name: optax.tree.get(slots, _OPTAX_FIELDS[key]) for key, name in update.slots.items()}

    def jit_in_order(self, step: Callable[..., tuple[Arrays, jax.Array]]) -> Any:
        """Jit a step on flat arguments. JAX would sort a dict by its keys, and drop what is unused."""
        names = list(self._route.state)

        def flat_step(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            state, loss = step(dict(zip(names, arrays, strict=False)), *arrays[len(names) :])
            return *(state[name] for name in names), loss

        return jax.jit(flat_step, keep_unused=True)


class _ModelAndLoss(nn.Module):
    """extract_jax returns only what forward returns, so the updated BatchNorm statistics have to be among it."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self.loss_fn = copy.deepcopy(trainer.model), trainer.loss_fn

    def forward(self, images: Tensor, labels: Tensor, **key: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        with PlainBatchNorm(), _JaxMaxPool(), trainhlo.keyed_draws(key):
            loss = self.loss_fn(self.model(images), labels)
        return loss, dict(self.named_buffers()) | key


class _JaxMaxPool(TorchFunctionMode):
    """Sends max pooling to the function below, since JAX cannot differentiate torchax's own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.max_pool2d:
            return call_jax(partial(_max_pool, nn.MaxPool2d(*args[1:], **kwargs)), args[0])
        return func(*args, **(kwargs or {}))


def _max_pool(layer: Any, x: jax.Array) -> jax.Array:
    size, stride, pad = (np.broadcast_to(n, 2) for n in (layer.kernel_size, layer.stride, layer.padding))
    if np.any(np.not_equal(layer.dilation, 1)):
        raise NotImplementedError("max pooling with dilation")
    more = (size - x.shape[2:] - 2 * pad) % stride * layer.ceil_mode  # room for a last window that overhangs
    padding = [(0, 0), (0, 0), *zip(pad, np.where(pad + more < size, pad + more, pad), strict=True)]
    return jax.lax.reduce_window(x, -math.inf, jax.lax.max, (1, 1, *size), (1, 1, *stride), padding)
