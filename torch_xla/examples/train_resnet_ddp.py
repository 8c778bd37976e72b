"""Train replicas on different data with DistributedDataParallel, one process for each.

Run: python -m torch_xla.examples.train_resnet_ddp --replicas 2
Or:  torchrun --nnodes HOSTS --nproc-per-node DEVICES ... -m torch_xla.examples.train_resnet_ddp
"""

import os
import tempfile
from argparse import Namespace

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.xla_backend  # registers the "xla" backend
import torch_xla.experimental.pjrt_backend  # on a TPU v2 or v3, lets two replicas be threads of one process
import torch_xla.runtime as xr
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import resnet_flags, whole_number
from torch_xla.examples.support.replicas import run_or_exit
from torch_xla.examples.trainer import resnet_trainer
from tqdm import tqdm


def train(index: int, args: Namespace) -> None:
    # On CPU the xla backend gives each process a world of its own, and reduces nothing.
    if xr.device_type() != "CPU":
        if xr.addressable_device_count() > 1:  # such threads would otherwise clash over the group's name
            torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
        dist.init_process_group("xla", init_method="xla://")
    elif dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", init_method=args.meeting_point, rank=index, world_size=args.replicas)
    rank, replicas = dist.get_rank(), dist.get_world_size()
    if args.replicas not in (None, replicas):
        raise SystemExit(f"--replicas is {args.replicas}, but {replicas} were started: leave the flag out")

    device = torch_xla.device()
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes, device)
    model = trainer.model
    # DDP's own first sync fails on gloo with XLA tensors, so rank 0's weights are sent here.
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, src=0)
    # One large bucket: on gloo each all-reduce cuts the graph, and what came before it is computed again.
    # With gradient_as_bucket_view=True, the xla backend leaves the first layer's gradients unsynchronised.
    trainer.model = DistributedDataParallel(
        model, init_sync=False, broadcast_buffers=False, gradient_as_bucket_view=False, bucket_cap_mb=1024
    )
    sampler: DistributedSampler = DistributedSampler(data.train, replicas, rank, seed=args.seed, drop_last=True)
    loader = MpDeviceLoader(Batches(data.train, args, sampler), device)

    for step, (images, labels) in enumerate(tqdm(loader, disable=rank != 0)):
        loss = trainer.step_fn(images, labels)
        torch_xla.sync()
        if step % args.log_every == 0 and rank == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    if rank == 0:
        print(f"held-out accuracy {accuracy(model, data.held_out):.1%}")
    dist.destroy_process_group()


def launch(args: Namespace) -> None:
    if xr.device_type() != "CPU" or dist.is_torchelastic_launched():
        torch_xla.launch(run_or_exit, args=(train, args), debug_single_process=args.replicas == 1)
        return
    args.replicas = args.replicas or 2
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all replicas are on this machine
    with tempfile.TemporaryDirectory() as folder:
        args.meeting_point = f"file://{folder}/store"
        try:
            torch.multiprocessing.spawn(run_or_exit, args=(train, args), nprocs=args.replicas)
        except torch.multiprocessing.ProcessExitedException as error:
            raise SystemExit(f"all replicas stopped, because {error}") from None


if __name__ == "__main__":
    parser = resnet_flags(__doc__)
    parser.add_argument("--replicas", type=whole_number(1), help="without it: 2 on a CPU, else one for each device")
    launch(parser.parse_args())
