"""Export the whole step to StableHLO through torch_xla's lazy tensors, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export
"""

from argparse import Namespace

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch_xla import _XLAC
from torch_xla.examples.support.batch_norm import PlainBatchNorm
from torch_xla.examples.support.data import Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.lazy_graph import arrange_arguments, copy_to_device, to_device
from torch_xla.examples.support.output import plain_errors, write_mlir
from torch_xla.examples.support.step_state import LR, eager_reference, named_tensors, objects, with_slots
from torch_xla.examples.trainer import Trainer, resnet_trainer
from tqdm import tqdm

import trainhlo


def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    device = torch_xla.device()  # first: autograd knows only the devices that were open at its first backward()
    ready = with_slots(trainer, batch)
    state = named_tensors(ready)
    lazy = copy_to_device(ready)
    inputs = {"images": to_device(batch[0]), "labels": to_device(batch[1])}
    torch_xla.sync(wait=True)
    # The graph's arguments will be unnamed and in order of use, so note which device buffer is which.
    arguments = named_tensors(lazy) | inputs
    names = {_XLAC._get_tensors_xla_device_data_node([tensor])[0][0]: name for name, tensor in arguments.items()}

    met.clear_all()
    try:
        with PlainBatchNorm():
            loss = lazy.step_fn(*inputs.values())  # no sync follows: the step is recorded, and never runs
        events = {*met.counter_names(), *met.metric_names()}
        if met.executed_fallback_ops() or events & {"CachedCompile", "UncachedCompile", "TransferFromDeviceTime"}:
            cause = ", ".join(met.executed_fallback_ops()) or "a sync or a copy to the CPU"
            raise trainhlo.ExportError(f"the step leaves the device ({cause}), which would freeze this batch's values")
        results = [*named_tensors(lazy).values(), loss]
        bytecode = xm.get_stablehlo_bytecode(results)  # type: ignore[arg-type]
        buffers, values = _XLAC._get_tensors_xla_device_data_node(results)
    finally:
        _XLAC._clear_pending_irs(str(device))

    # The other arguments are the step's Python numbers, such as the momentum. They become constants.
    sources = [names[buffer] if buffer in names else value.cpu() for buffer, value in zip(buffers, values, strict=True)]
    if _XLAC._get_seed_info_id() in buffers:
        raise trainhlo.ExportError("the step draws random numbers, and would repeat them: use trainhlo.export")
    if any(not isinstance(source, str) and source.dim() for source in sources):
        raise trainhlo.ExportError("the step reads a tensor that is not state: make it a buffer of the model")

    signature = trainhlo.Signature.from_example(state, batch, outputs=loss, arg_names=list(inputs))
    reference = eager_reference(trainer, batch, state)
    return trainhlo.ExportedStep(arrange_arguments(bytecode, sources, signature), signature, state, reference)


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
        train(export_flags(__doc__, output="resnet_step").parse_args())
