"""The cures for the traps of exporting through torch.func and make_fx. docs/explanation/routes.md lists the traps."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn, optim
from torch.backends import mkldnn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_xla.examples.trainer import Trainer

import trainhlo

Tensors = dict[str, Tensor]


class FxCures:
    """Gives a trainer the pure form that torch.func needs."""

    def __init__(self, route: trainhlo.Route, trainer: Trainer) -> None:
        self._route = route
        self.model_and_loss = _ModelAndLoss(trainer)
        self.state = {name: tensor for name, tensor in route.state.items() if name != "rng"}  # export adds that itself

    def copy_buffers(self, state: Tensors) -> Tensors:
        """Copy the module's tensors that are not trained. BatchNorm writes to them, which `grad` allows for copies."""
        trained = {update.parameter for update in self._route.updates()}
        names = (spec.name for spec in self._route.signature.state if spec.kind in ("parameter", "buffer"))
        return {name: state[name].clone() for name in names if name not in trained}

    @contextlib.contextmanager
    def while_tracing(self) -> Iterator[None]:
        """Switch off the CPU's fused kernels for attention and LSTMs, which have no lowering."""
        with sdpa_kernel(SDPBackend.MATH), mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            yield

    def pure_update(self, update: trainhlo.Update, state: Tensors, gradient: Tensor) -> Tensors:
        """Return one weight and its slots after a step of the trainer's optimizer, which itself writes in place."""
        settings, weight, lr = update.settings, state[update.parameter], state[update.lr]
        if not isinstance(update.optimizer, optim.SGD | optim.Adam) or settings.get("amsgrad"):
            name = "AMSGrad" if settings.get("amsgrad") else type(update.optimizer).__name__
            self._route.refuse(f"the optimizer {name}")
        slots = {key: state[name] for key, name in update.slots.items()}
        direction = -gradient if settings["maximize"] else gradient
        if settings.get("decoupled_weight_decay"):  # AdamW
            weight = weight * (1 - lr * settings["weight_decay"])
        elif settings["weight_decay"]:
            direction = direction + settings["weight_decay"] * weight
        if isinstance(update.optimizer, optim.Adam):
            (beta1, beta2), count = settings["betas"], slots["step"] + 1
            mean = slots["exp_avg"].lerp(direction, 1 - beta1)
            square = slots["exp_avg_sq"].lerp(direction**2, 1 - beta2)
            direction = mean / (1 - beta1**count) / ((square / (1 - beta2**count)).sqrt() + settings["eps"])
            slots = {"step": count, "exp_avg": mean, "exp_avg_sq": square}
        elif momentum := settings["momentum"]:
            velocity = momentum * slots["momentum_buffer"] + (1 - settings["dampening"]) * direction
            direction = direction + momentum * velocity if settings["nesterov"] else velocity
            slots = {"momentum_buffer": velocity}
        return {update.parameter: weight - lr * direction} | {name: slots[key] for key, name in update.slots.items()}


class _ModelAndLoss(nn.Module):
    """functional_call takes one module. This one's tensors have the names that they have in the state."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self.loss_fn = trainer.model, trainer.loss_fn

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.loss_fn(self.model(images), labels)
