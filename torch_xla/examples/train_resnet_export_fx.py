"""Export the whole step as a pure graph made with torch.func and make_fx, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export_fx
"""

from argparse import Namespace

from torch import Tensor, nn, optim
from torch.backends import mkldnn
from torch.func import functional_call, grad_and_value
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_xla.examples.support.data import Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.output import plain_errors, where_to_look, write_mlir
from torch_xla.examples.trainer import Trainer, resnet_trainer, stateful
from tqdm import tqdm

import trainhlo

Tensors = dict[str, Tensor]


def updated(route: trainhlo.Route, update: trainhlo.Update, state: Tensors, gradient: Tensor) -> Tensors:
    """Return one parameter and its slots after a step of the trainer's optimizer, written as a pure function."""
    settings, weight, lr = update.settings, state[update.parameter], state[update.lr]
    if not isinstance(update.optimizer, optim.SGD | optim.Adam) or settings.get("amsgrad"):
        route.refuse(f"the optimizer {'AMSGrad' if settings.get('amsgrad') else type(update.optimizer).__name__}")
    slots = {key: state[name] for key, name in update.slots.items()}
    direction = -gradient if settings["maximize"] else gradient
    if settings.get("decoupled_weight_decay"):  # AdamW
        weight = weight * (1 - lr * settings["weight_decay"])
    elif settings["weight_decay"]:
        direction = direction + settings["weight_decay"] * weight
    if isinstance(update.optimizer, optim.Adam):
        (beta1, beta2), count = settings["betas"], slots["step"] + 1
        mean, square = slots["exp_avg"].lerp(direction, 1 - beta1), slots["exp_avg_sq"].lerp(direction**2, 1 - beta2)
        direction = mean / (1 - beta1**count) / ((square / (1 - beta2**count)).sqrt() + settings["eps"])
        slots = {"step": count, "exp_avg": mean, "exp_avg_sq": square}
    elif momentum := settings["momentum"]:
        slots["momentum_buffer"] = velocity = (
            momentum * slots["momentum_buffer"] + (1 - settings["dampening"]) * direction
        )
        direction = direction + momentum * velocity if settings["nesterov"] else velocity
    return {update.parameter: weight - lr * direction} | {name: slots[key] for key, name in update.slots.items()}


class Loss(nn.Module):
    """functional_call takes one module. This one's tensors have the names that they have in the state."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self.loss_fn = trainer.model, trainer.loss_fn

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.loss_fn(self.model(images), labels)


def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    inputs = ("images", "labels")
    with trainhlo.Route("make_fx", trainer.step_fn, batch, state=stateful(trainer), arg_names=inputs) as route:
        module = Loss(trainer)
        in_modules = [spec.name for spec in route.signature.state if spec.kind in ("parameter", "buffer")]

        def compute_loss(parameters: Tensors, state: Tensors, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensors]:
            # BatchNorm updates its statistics in place: it gets copies, and those are returned.
            others = {name: state[name].clone() for name in in_modules if name not in parameters}
            return functional_call(module, parameters | others, (images, labels)), others

        def step(state: Tensors, images: Tensor, labels: Tensor) -> tuple[Tensors, Tensor]:
            parameters = {update.parameter: state[update.parameter] for update in route.updates()}
            gradients, (loss, others) = grad_and_value(compute_loss, has_aux=True)(parameters, state, images, labels)
            new = state | others
            for update in route.updates():
                new |= updated(route, update, state, gradients[update.parameter])
            return new, loss

        state = {name: tensor for name, tensor in route.state.items() if name != "rng"}  # export adds the key itself
        # On a CPU, attention and LSTMs would each be one fused op, with no lowering.
        with sdpa_kernel(SDPBackend.MATH), mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
            graph = make_fx(step, tracing_mode="fake")(state, *batch)
        return route.finish(trainhlo.export(graph, (state, *batch), carry=1, reference=False))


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
