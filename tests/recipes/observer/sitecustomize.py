"""Watches an unmodified recipe from inside each of its processes: Python imports this file at start-up.

Writes `observed-<rank>.pt` into the working directory at exit.
`FAULT=kill|raise:RANK:STEP` and `FAULT=save` plant a death.
"""

import os
import sys


def observe():
    import atexit
    import signal

    import torch
    import torch.distributed as dist
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met
    import torch_xla.runtime as xr
    from torch_xla import _XLAC
    from torch_xla.examples.trainer import Trainer

    fault = os.environ.get("FAULT", "")
    replicas = {}
    initialize, save = Trainer.__init__, torch.save

    def count(metric):
        return (met.metric_data(metric) or [0])[0]

    def watch(trainer, model, optimizer, loss_fn):
        initialize(trainer, model, optimizer, loss_fn)
        rank = dist.get_rank() if dist.is_initialized() else xr.global_ordinal()
        seen = {"compilations": [], "executions": [], "rates": []}
        replicas[rank] = model, optimizer, seen

        def before_forward(model, inputs):
            if model.training and torch.is_grad_enabled():
                seen["batch"] = inputs[0]

        def after_update(optimizer, *_):
            step = len(seen["compilations"])
            if fault == f"kill:{rank}:{step}":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == f"raise:{rank}:{step}":
                raise RuntimeError("a planted fault")
            if xr.world_size() == 1:  # a replica must not wait for the others' devices
                xm.wait_device_ops()
            seen["compilations"].append(count("CompileTime"))
            seen["executions"].append(count("ExecuteTime"))
            if step == 2:
                seen["graph"] = _XLAC._get_xla_tensors_hlo(list(model.parameters()))
            if torch.is_tensor(rate := optimizer.param_groups[0]["lr"]):
                seen["rates"].append(rate.clone())

        if xr.is_spmd():
            model.register_forward_pre_hook(before_forward)
        optimizer.register_step_post_hook(after_update)

    def die_in_the_second_save(contents, file):
        save(contents, file)
        if contents["steps_done"] > 4:
            file.truncate(1000)
            os.kill(os.getpid(), signal.SIGKILL)

    def on_devices(tensor):
        return [shard for shard, _ in _XLAC._get_local_shards([tensor])[0]]

    def write():
        for rank, (model, _, seen) in replicas.items():
            if xr.is_spmd():
                seen["batch_shards"] = [tuple(shard.shape) for shard in on_devices(seen.pop("batch"))]
                seen["shards"] = {name: on_devices(parameter) for name, parameter in model.named_parameters()}
            seen["rates"] = [rate.cpu().item() for rate in seen["rates"]]
            seen["fallbacks"] = {name: met.counter_value(name) for name in met.executed_fallback_ops()}
            seen["state"] = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
            save(seen, f"observed-{rank}.pt")

    Trainer.__init__ = watch
    if fault == "save":
        torch.save = die_in_the_second_save
    atexit.register(write)


if not any("resource_tracker" in word or word == "torch.distributed.run" for word in sys.orig_argv):
    observe()
