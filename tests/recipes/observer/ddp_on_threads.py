"""Runs the DDP recipe's `train` on the `xla` backend, with CPU replicas that are threads, as on a TPU v2 or v3."""

import sys
import types
from unittest import mock

import torch_xla
import torch_xla.runtime as xr
from torch_xla._internal import tpu
from torch_xla.distributed import xla_backend
from torch_xla.examples.support import replicas
from torch_xla.examples.support.flags import resnet_flags

with mock.patch.object(tpu, "num_available_chips", return_value=1), mock.patch.object(tpu, "version", return_value=3):
    from torch_xla.examples import train_resnet_ddp as recipe

sync, make_trainer = torch_xla.sync, recipe.resnet_trainer


def sync_together():
    with replicas.one_compilation():
        sync(wait=True)


def same_trainer(*arguments):
    with replicas.thread_lock:
        return make_trainer(*arguments)


recipe.xr = types.SimpleNamespace(**vars(xr) | {"device_type": lambda: "TPU"})
recipe.torch_xla = types.SimpleNamespace(device=torch_xla.device, sync=sync_together)
# CPU replicas meet only if they run one executable, and a broadcast is another graph on each. They start equal instead.
recipe.resnet_trainer = same_trainer
xla_backend.ProcessGroupXla.broadcast = lambda self, tensors, options: xla_backend._ret_work(tensors)

if __name__ == "__main__":
    args = resnet_flags(None).parse_args(sys.argv[1:])
    args.replicas = 2
    replicas.use_cpu_replicas(2)
    torch_xla.launch(replicas.run_or_exit, args=(recipe.train, args))
