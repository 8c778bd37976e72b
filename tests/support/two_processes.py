"""Run as two gloo processes: exports steps that communicate, and trains them in eager PyTorch for comparison."""

import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import trainhlo
from trainhlo.reference import processes

STEPS = 4


def batch(index, rank):
    generator = torch.Generator().manual_seed(2 * index + rank)
    return torch.randn(8, 3, generator=generator), torch.randn(8, 2, generator=generator)


def wrapped(*middle, **options):
    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(3, 4, False), *middle, nn.Tanh(), nn.Linear(4, 2)), **options
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return step, {"model": model, "optimizer": optimizer}


def accumulating():
    model, optimizer = wrapped(find_unused_parameters=True, gradient_as_bucket_view=True)[1].values()

    def step(x, y):
        if not x.isfinite().all():
            raise ValueError("a bad batch")
        optimizer.zero_grad()
        with model.no_sync():
            F.mse_loss(model(x[:4]), y[:4]).backward()
        (loss := F.mse_loss(model(x[4:]), y[4:])).backward()
        optimizer.step()
        all_reduce(loss := loss.detach().clone(), async_op=True).wait()
        return loss

    return step, {"model": model, "optimizer": optimizer}


def sharded():
    """Each process owns half of the weights."""
    own = nn.Linear(3, 1, False)
    own.weight.data += dist.get_rank()
    optimizer = torch.optim.SGD(own.parameters(), lr=0.1, momentum=0.9)

    def step(x, y):
        dist.all_gather(rows := [torch.empty(1, 3), torch.empty(1, 3)], own.weight.detach())
        weight = torch.cat(rows).requires_grad_()
        (loss := F.mse_loss(x @ weight.T, y)).backward()
        own.weight.grad = torch.empty(1, 3)
        dist.reduce_scatter(own.weight.grad, list(weight.grad.split(1)))
        optimizer.step()
        dist.broadcast(second := loss.detach().clone(), src=1)
        dist.all_reduce(top := x.max(), op=dist.ReduceOp.MAX)
        dist.barrier()
        return second + top

    return step, {"model": own, "optimizer": optimizer}


TRAINED = {
    "batch_norm": lambda: wrapped(nn.BatchNorm1d(4)),
    "dropout": lambda: wrapped(nn.Dropout(0.5)),
    "accumulating": accumulating,
    "sharded": sharded,
}


def by_rank(x, _):
    dist.all_reduce(total := x * (dist.get_rank() + 2))
    return total


def behind_a_branch(x, y):
    total = x.sum() if x.max() > 1 else y.sum()
    if y.max() > 1:
        dist.all_reduce(total)
    return total


def to_one(x, _):
    dist.reduce(total := x.sum(), dst=0)
    return total


def refusal(step, rank):
    try:
        trainhlo.export(step, batch(0, rank))
    except trainhlo.ExportError as error:
        return str(error)


def main(folder, rank):
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    hooked, objects = wrapped()
    objects["model"].register_comm_hook(None, fp16_compress_hook)
    refused = {step.__name__: refusal(step, rank) for step in (by_rank, behind_a_branch, to_one, hooked)}
    if rank == 0:
        patience, processes.PATIENCE = processes.PATIENCE, 0
        refused["alone"], processes.PATIENCE = refusal(by_rank, rank), patience
    dist.barrier()
    (folder / f"refused.{rank}").write_text(json.dumps(refused))
    for name, make in TRAINED.items():
        torch.manual_seed(0)
        step, objects = make()
        trainhlo.export(step, batch(0, rank), state=objects).save(folder / f"{name}.{rank}")
        losses = torch.stack([step(*batch(index, rank)) for index in range(STEPS)])
        trainhlo.save_state(trainhlo.named_state(objects) | {"losses": losses}, folder / f"{name}.{rank}.eager")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
