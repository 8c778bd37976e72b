"""Shard the parameters too, with FSDPv2, so that each device holds only its share.

Run: python -m torch_xla.examples.train_resnet_fsdp
"""

import os
from argparse import Namespace

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import resnet_flags, whole_number
from torch_xla.examples.trainer import resnet_trainer
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from tqdm import tqdm


def train(args: Namespace) -> None:
    os.environ["CPU_NUM_DEVICES"] = str(args.cpu_devices)
    xr.use_spmd()  # before the first tensor: from here on, one logical device stands for all of them
    devices = xr.global_runtime_device_count()
    if args.batch_size % devices:
        raise SystemExit(f"--batch-size {args.batch_size} does not divide among {devices} devices")
    mesh = xs.Mesh(list(range(devices)), (devices,), ("fsdp",))

    device = torch_xla.device()
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes, device)
    # Shards each parameter in place along its longest axis, so the optimizer still holds the right tensors.
    trainer.model = SpmdFullyShardedDataParallel(trainer.model, mesh=mesh)
    loader = MpDeviceLoader(Batches(data.train, args), device)

    for step, (images, labels) in enumerate(tqdm(loader)):
        xs.mark_sharding(images, mesh, ("fsdp", None, None, None))
        xs.mark_sharding(labels, mesh, ("fsdp",))
        loss = trainer.step_fn(images, labels)
        torch_xla.sync()
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    parser = resnet_flags(__doc__)
    parser.add_argument("--cpu-devices", type=whole_number(1), default=2, help="virtual devices, on a CPU only")
    train(parser.parse_args())
