"""Export the whole step as a pure graph made with torch.func and make_fx, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export_fx
"""

from argparse import Namespace

from torch import Tensor
from torch.func import functional_call, grad_and_value
from torch.fx.experimental.proxy_tensor import make_fx
from torch_xla.examples.support.data import Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.output import plain_errors, write_mlir
from torch_xla.examples.support.step_state import LR, eager_reference, named_tensors, objects, slot_name, with_slots
from torch_xla.examples.trainer import Trainer, resnet_trainer
from tqdm import tqdm

import trainhlo

Tensors = dict[str, Tensor]


def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    state = named_tensors(with_slots(trainer, batch))
    trained = [name for name, parameter in trainer.model.named_parameters("model") if parameter.requires_grad]
    momentum = trainer.optimizer.defaults["momentum"]

    def compute_loss(parameters: Tensors, others: Tensors, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensors]:
        # BatchNorm updates its statistics in place: it gets copies, and those are returned.
        others = {name: tensor.clone() for name, tensor in others.items()}
        tensors = {name.removeprefix("model."): tensor for name, tensor in (parameters | others).items()}
        return trainer.loss_fn(functional_call(trainer.model, tensors, (images,)), labels), others

    def step(state: Tensors, images: Tensor, labels: Tensor) -> tuple[Tensors, Tensor]:
        parameters = {name: state[name] for name in trained}
        others = {name: state[name] for name in state if name.startswith("model.") and name not in parameters}
        gradients, (loss, others) = grad_and_value(compute_loss, has_aux=True)(parameters, others, images, labels)
        new = state | others
        for name, gradient in gradients.items():  # torch.optim.SGD, as a pure function
            new[slot_name(name)] = momentum * state[slot_name(name)] + gradient
            new[name] = state[name] - state[LR] * new[slot_name(name)]
        return new, loss

    graph = make_fx(step, tracing_mode="fake")(state, *batch)
    # The reference comes from the Trainer, not from the graph, so verify also judges the SGD written above.
    reference = eager_reference(trainer, batch, state)
    return trainhlo.export(graph, (state, *batch), carry=1, reference=reference)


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
        train(export_flags(__doc__, output="resnet_step_fx").parse_args())
