"""Export the whole step to StableHLO through torch_xla's lazy tensors, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export
"""

from argparse import Namespace

import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.examples.support.data import BATCH_NAMES, Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.lazy_cures import LazyCures
from torch_xla.examples.support.output import plain_errors, where_to_look, write_mlir
from torch_xla.examples.trainer import Trainer, resnet_trainer, stateful
from tqdm import tqdm

import trainhlo


def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    torch_xla.device()  # first: autograd knows only the devices that were open at its first backward()
    # A route names the state, and records what eager PyTorch makes of the step.
    route = trainhlo.Route("lazy-tensor", trainer.step_fn, batch, state=stateful(trainer), arg_names=BATCH_NAMES)
    with route, LazyCures(route) as cures:
        # 1. Copy the trainer to the XLA device, where an op is recorded and does not run until a sync.
        lazy, images, labels = cures.copy_to_device(trainer, batch)

        # 2. Take one ordinary step. No sync follows, so forward, backward and update stay one graph.
        with cures.while_recording():
            loss = lazy.step_fn(images, labels)

        # 3. Ask for the graph that leads to the new state and the loss. That is the training step.
        results = [*cures.new_state(), loss]
        bytecode = xm.get_stablehlo_bytecode(results)  # type: ignore[arg-type]

        # 4. Put its arguments in the state's order, so that one call's results can feed the next.
        return route.finish(cures.arrange_arguments(bytecode, results))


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
        train(export_flags(__doc__, output="resnet_step").parse_args())
