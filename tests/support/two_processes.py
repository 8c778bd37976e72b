"""Run as two gloo processes: exports steps that communicate, and trains them in eager PyTorch for comparison."""

import contextlib
import datetime
import functools
import json
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import trainhlo
from trainhlo.reference import processes

STEPS = 4


def batch(index, rank):
    generator = torch.Generator().manual_seed(2 * index + rank)
    return torch.randn(8, 3, generator=generator), torch.randn(8, 2, generator=generator)


def wrapped(*middle, loss_fn=F.mse_loss, **options):
    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(3, 4, False), *middle, nn.Tanh(), nn.Linear(4, 2)), **options
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        (loss := loss_fn(model(x), y)).backward()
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


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(_, own):
        dist.all_gather(parts := [torch.empty_like(own), torch.empty_like(own)], own)
        return tuple(parts)

    @staticmethod
    def backward(_, *gradients):
        dist.all_reduce(totals := torch.stack(gradients))
        return totals[dist.get_rank()]


def with_own_gradient(own):
    dist.all_gather(parts := [torch.empty_like(own), torch.empty_like(own)], own)
    parts[dist.get_rank()] = own
    return parts


def by_rank(z, y):
    """Contrastive losses in their three spellings, and other uses of the rank. Each gathers what depends on it."""
    rank, loss = dist.get_rank(), 0
    for gather in differentiable.all_gather, GatherLayer.apply, with_own_gradient:
        z = F.layer_norm(z + y.roll(rank, 0), (2,), eps=0.5)
        logits = z @ torch.cat(gather(z)).T
        loss = loss + F.cross_entropy(logits, torch.arange(8) + rank * 8) + logits.diagonal(8 * rank).sin().mean()
    dist.all_reduce(total := loss.detach().clone())
    return loss + total * (rank == 0) + (z.sort(0).values[0].sum() if rank else z.square().mean())


def with_other_collectives(mesh, z, y):
    """Each kind once, with each way to name a group. Old releases of PyTorch can differentiate only some."""
    world, fixed = dist.group.WORLD, z.detach()
    results = [
        differentiable.all_reduce(z),
        differentiable.broadcast(z, 1),
        differentiable.reduce_scatter(torch.empty(4, 2), list(z.chunk(2))),
        functional.all_gather_tensor_autograd(z, 0, world),
        functional.reduce_scatter_tensor_autograd(z, "sum", 0, world),
        functional.all_reduce(fixed, "avg", mesh).wait(),
        functional.wait_tensor(functional.all_reduce(fixed, "max", world.group_name)),
        functional.all_gather_tensor(fixed, 1, [0, 1]),
        functional.reduce_scatter_tensor(fixed, "min", 1, (mesh, 0)),
        functional.broadcast(fixed, 1, world),
        *functional.all_reduce_coalesced([fixed, y[0]], "product", world),
        *functional.all_gather_into_tensor_coalesced([y, y[0]], world),
        functional.wait_tensor(torch.ops._c10d_functional.all_reduce_(y.clone(), "sum", world.group_name)),
    ]
    if hasattr(functional, "broadcast_backward"):
        results += [functional.broadcast(z, 0, world), functional.all_reduce(z, "max", world)]
    return sum((x * torch.linspace(0, 1, x.numel()).view(x.shape)).sin().mean() for x in results) * (z - y).mean()


def normalized(cls):
    layers = cls(2, momentum=None, affine=False), nn.Tanh(), cls(2).eval(), nn.Tanh(), nn.Flatten(), cls(4)
    return nn.Unflatten(1, (2, 2)), *layers


def synchronized():
    step, objects = wrapped(*normalized(nn.BatchNorm1d))
    nn.SyncBatchNorm.convert_sync_batchnorm(objects["model"].module)  # only now, or DDP would refuse it on a CPU
    objects["model"].module[4].eval()
    return step, objects


TRAINED = {
    "batch_norm": lambda: wrapped(nn.BatchNorm1d(4)),
    "dropout": lambda: wrapped(nn.Dropout(0.5)),
    "accumulating": accumulating,
    "sharded": sharded,
    "by_rank": lambda: wrapped(loss_fn=by_rank),
    "others": lambda: wrapped(loss_fn=functools.partial(with_other_collectives, init_device_mesh("cpu", (2,)))),
    "synchronized": synchronized,
}
COMPOSITES = {"by_rank": trainhlo.standard_composites("layer_norm")}


def other_result(x, y):
    dist.all_reduce(first := x.sum())
    dist.all_reduce(second := y.sum())
    return [first, second][dist.get_rank()]


def other_shape(x, _):
    dist.all_reduce(total := x.sum(0))
    return total[dist.get_rank() :]


def all_to_all(x, _):
    return functional.all_to_all_single(x, None, None, dist.group.WORLD)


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


def wait_in_eager(log, rank):
    """The step's graph has no collective, so only its eager calls wait. The second process comes once that is said."""
    while rank and "in a collective" not in log.read_text():
        time.sleep(0.05)
    trainhlo.export(lambda x, _: (dist.barrier(), x * 2)[1], batch(0, 0))


def main(folder, rank):
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    hooked, objects = wrapped()
    objects["model"].register_comm_hook(None, fp16_compress_hook)
    steps = other_result, other_shape, all_to_all, behind_a_branch, to_one, hooked
    refused = {step.__name__: refusal(step, rank) for step in steps}
    alone = nn.SyncBatchNorm(3, process_group=dist.new_subgroups(1)[0])
    refused["subgroup"] = refusal(lambda x, _: functional.all_reduce(alone(x), "sum", alone.process_group), rank)
    with open(folder / f"said.{rank}", "w") as log, contextlib.redirect_stderr(log):
        if rank == 0:
            with mock.patch.multiple(processes, PATIENCE=0.3, SILENCE=0.1):
                refused["alone"] = refusal(other_result, rank)
        dist.barrier()
        with mock.patch.object(processes, "SILENCE", 0.2):
            wait_in_eager(folder / "said.0", rank)
    (folder / f"refused.{rank}").write_text(json.dumps(refused))
    for name, make in TRAINED.items():
        torch.manual_seed(0)
        step, objects = make()
        trainhlo.export(step, batch(0, rank), state=objects, composites=COMPOSITES.get(name)).save(
            folder / f"{name}.{rank}"
        )
        if name == "synchronized":  # which PyTorch cannot run here
            continue
        losses = torch.stack([step(*batch(index, rank)) for index in range(STEPS)])
        trainhlo.save_state(trainhlo.named_state(objects) | {"losses": losses}, folder / f"{name}.{rank}.eager")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
