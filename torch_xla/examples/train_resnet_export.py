"""Export the whole step to StableHLO through torch_xla's lazy tensors, and train from the export.

Run: python -m torch_xla.examples.train_resnet_export
"""

import copy
from argparse import Namespace

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch import Tensor
from torch_xla import _XLAC
from torch_xla.examples.support.batch_norm import PlainBatchNorm
from torch_xla.examples.support.data import Batch, Batches, accuracy, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.lazy_graph import copy_to_device, to_device
from torch_xla.examples.support.output import plain_errors, where_to_look, write_mlir
from torch_xla.examples.trainer import Trainer, resnet_trainer, stateful
from tqdm import tqdm

import trainhlo


def export_step(trainer: Trainer, batch: Batch) -> trainhlo.ExportedStep:
    device = torch_xla.device()  # first: autograd knows only the devices that were open at its first backward()
    inputs = ("images", "labels")
    with trainhlo.Route("lazy-tensor", trainer.step_fn, batch, state=stateful(trainer), arg_names=inputs) as route:
        ready = copy.deepcopy(trainer)
        trainhlo.restore(route.state, stateful(ready))  # gives it slots: the first step is then like the later ones
        lazy, (images, labels) = copy_to_device(ready), map(to_device, batch)
        key = {name: to_device(tensor) for name, tensor in route.state.items() if name == "rng"}
        torch_xla.sync(wait=True)

        def device_state() -> dict[str, Tensor]:
            tensors = trainhlo.named_state(stateful(lazy)) | key
            return {name: tensors[name] for name in route.state}

        # The graph's arguments will be unnamed and in order of use, so note which device buffer is which.
        arguments = device_state() | {"images": images, "labels": labels}
        names = {_XLAC._get_tensors_xla_device_data_node([tensor])[0][0]: name for name, tensor in arguments.items()}

        def check_on_device(what: str) -> None:
            events = {*met.counter_names(), *met.metric_names()}
            if met.executed_fallback_ops() or events & {"CachedCompile", "UncachedCompile", "TransferFromDeviceTime"}:
                cause = ", ".join(met.executed_fallback_ops()) or "a sync or a copy to the CPU"
                route.refuse(f"{what} that leaves the device ({cause}), which would freeze this batch's values")

        lazy.optimizer.register_step_pre_hook(lambda *_: check_on_device("a step"))
        lazy.optimizer.register_step_post_hook(lambda own, *_: check_on_device(f"an optimizer, {type(own).__name__},"))
        met.clear_all()
        try:
            with PlainBatchNorm(), trainhlo.keyed_draws(key):
                loss = lazy.step_fn(images, labels)  # no sync follows: the step is recorded, and never runs
            check_on_device("a step")
            results = [*device_state().values(), loss]
            bytecode = xm.get_stablehlo_bytecode(results)  # type: ignore[arg-type]
            buffers, values = _XLAC._get_tensors_xla_device_data_node(results)
        finally:
            _XLAC._clear_pending_irs(str(device))

        # The other arguments are the step's Python numbers, such as the momentum. They become constants.
        sources = [names.get(buffer) or value.cpu() for buffer, value in zip(buffers, values, strict=True)]
        if _XLAC._get_seed_info_id() in buffers:
            route.refuse("random numbers that only the device draws, which would repeat at each step")
        if any(not isinstance(source, str) and source.dim() for source in sources):
            route.refuse("a tensor that is not state, as a buffer of the model would be")
        return route.finish(trainhlo.arrange_arguments(bytecode, sources, route.signature))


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
