"""Train replicas with torch_xla.launch and xm.optimizer_step, with the all-reduce inside the step's graph.

Run: python -m torch_xla.examples.train_resnet_xla_ddp --replicas 2
"""

from argparse import Namespace
from concurrent.futures.process import BrokenProcessPool

import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils.data import DistributedSampler
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import resnet_flags, whole_number
from torch_xla.examples.support.replicas import one_compilation, run_or_exit, thread_lock, use_cpu_replicas
from torch_xla.examples.trainer import resnet_trainer
from tqdm import tqdm


def train(index: int, args: Namespace) -> None:
    rank, replicas = xr.global_ordinal(), xr.world_size()
    if args.replicas not in (None, replicas):
        raise SystemExit(f"--replicas is {args.replicas}, but {replicas} were started: leave the flag out")

    device = torch_xla.device()
    data = load_data(args)
    with thread_lock:  # replicas can be threads that share a generator, and all must draw the same weights
        trainer = resnet_trainer(args, data.classes, device)
    sampler: DistributedSampler = DistributedSampler(data.train, replicas, rank, seed=args.seed, drop_last=True)
    loader = MpDeviceLoader(Batches(data.train, args, sampler), device)

    for step, (images, labels) in enumerate(tqdm(loader, disable=rank != 0)):
        trainer.optimizer.zero_grad()
        loss = trainer.loss_fn(trainer.model(images), labels)
        loss.backward()
        xm.optimizer_step(trainer.optimizer)  # averages the gradients, then steps
        # CPU replicas are threads. They deadlock if each compiles for itself, and also if one of them frees a
        # buffer of its running step, because it then blocks while it holds the GIL.
        with one_compilation():
            torch_xla.sync(wait=xr.device_type() == "CPU")
        if step % args.log_every == 0 and rank == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    if rank == 0:
        print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


def launch(args: Namespace) -> None:
    if dist.is_torchelastic_launched():
        raise SystemExit("under torchrun these replicas would never meet: run this with python, or train_resnet_ddp")
    if xr.device_type() == "CPU":
        use_cpu_replicas(args.replicas or 2)
    try:
        torch_xla.launch(run_or_exit, args=(train, args), debug_single_process=args.replicas == 1)
    except BrokenProcessPool:
        raise SystemExit("all replicas stopped, because one of them died") from None


if __name__ == "__main__":
    parser = resnet_flags(__doc__)
    parser.add_argument("--replicas", type=whole_number(1), help="without it: 2 on a CPU, else one for each device")
    launch(parser.parse_args())
