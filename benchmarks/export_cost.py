"""What an export costs in time and bytes, each as a ratio to a peer in the same run.

Run: python benchmarks/export_cost.py [WORK...] [--rows ROW...]

Each row has a process of its own. An MLP is exported there first, so that no import counts, except for the first steps.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from work import WORK, Batch, Work, adamw, make_step, seconds_of

import trainhlo

ROUNDS = 3
StepFn = Callable[..., Any]


def new_work(name: str) -> Work:
    torch.manual_seed(0)
    return WORK["cpu"][name]()


def plain_step(name: str, make_optimizer: Any = None) -> tuple[StepFn, Batch]:
    work = new_work(name)
    return make_step(work.model, (make_optimizer or work.make_optimizer)(work.model.parameters()), False), work.batch


def full_step(name: str) -> tuple[StepFn, Batch]:
    """A step with a loss scaler, accumulation, clipping, a schedule, and an average of the weights with a warm-up."""
    work, calls, updates = new_work(name), 0, 0
    model, optimizer, scaler = work.model, work.make_optimizer(work.model.parameters()), torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)
    averages = [weight.detach().clone() for weight in model.parameters()]

    def step_fn(data: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        nonlocal calls, updates
        loss = F.cross_entropy(model(data), target)
        scaler.scale(loss / 2).backward()
        calls += 1
        if calls % 2 == 0:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            updates += 1
            decay = min(0.999, (1 + updates) / (10 + updates))
            with torch.no_grad():
                for average, weight in zip(averages, model.parameters(), strict=True):
                    average.lerp_(weight, 1 - decay)
        return loss.detach()

    return step_fn, work.batch


def export_seconds(made: tuple[StepFn, Batch], clock: Callable[[], float] = time.perf_counter, **options: Any) -> float:
    return seconds_of(lambda: trainhlo.export(*made, **options), clock)


def best_ratio(ours: Callable[[], float], peer: Callable[[], float], rounds: int = ROUNDS) -> tuple[float, float]:
    trainhlo.export(*plain_step("mlp"))
    times = [(ours(), peer()) for _ in range(rounds)]
    return min(time for time, _ in times), min(time for _, time in times)


def default_export(name: str) -> tuple[float, float]:
    """A default export / an eager step, in CPU seconds"""
    step_fn, batch = plain_step(name)

    def eager_step() -> float:
        return min(seconds_of(lambda: step_fn(*batch), time.process_time) for _ in range(4))

    return best_ratio(lambda: export_seconds(plain_step(name), time.process_time), eager_step)


def artifact(name: str) -> tuple[float, float]:
    """The artifact with AdamW / the weights, in MB"""
    with tempfile.TemporaryDirectory() as folder:
        trainhlo.export(*plain_step(name, adamw)).save(Path(folder, "step"))
        size = sum(file.stat().st_size for file in Path(folder, "step").iterdir())
    return size / 1e6, sum(weight.nbytes for weight in new_work(name).model.parameters()) / 1e6


def full_export(name: str) -> tuple[float, float]:
    """The export of the full step / of the plain one, in seconds"""
    return best_ratio(lambda: export_seconds(full_step(name)), lambda: export_seconds(plain_step(name)), rounds=2)


def bare_export(name: str) -> tuple[float, float]:
    """`reference=False` / one `make_fx` trace, in seconds"""

    def trace() -> float:
        step_fn, batch = plain_step(name)
        step_fn(*batch)  # so that the slots exist
        return seconds_of(lambda: make_fx(step_fn, _error_on_data_dependent_ops=False)(*batch))  # Adam reads its count

    return best_ratio(lambda: export_seconds(plain_step(name), reference=False), trace)


def first_step(name: str, is_ours: bool, caches: str) -> float:
    """Time the first call in a new process, which keeps its caches in a folder."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRAINHLO_CACHE=caches)
    work = new_work(name)
    model, batch, optimizer = work.model, work.batch, work.make_optimizer(work.model.parameters())
    if is_ours:
        return seconds_of(lambda: trainhlo.jit(make_step(model, optimizer, autocast=False))(*batch))
    return seconds_of(lambda: make_step(torch.compile(model), optimizer, autocast=False)(*batch))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def first_steps(name: str) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as caches:
        ours, peer, ours_again, peer_again = (in_new_process(first_step, name, i % 2 == 0, caches) for i in range(4))
    return {
        "The first step of `jit` / of `torch.compile`, in seconds": (ours, peer),
        "`jit` in a second process / `torch.compile` in its first": (ours_again, peer),
        "`jit` in a second process / `torch.compile` in its second": (ours_again, peer_again),
    }


ROWS = {row.__name__: row for row in (default_export, artifact, full_export, bare_export)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORK", default=["llama", "resnet18"])
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "first_steps"], default=[*ROWS, "first_steps"])
    args = parser.parse_args()
    print(f"| | {' | '.join(args.names)} |\n{'|---' * (len(args.names) + 1)}|")
    for row in args.rows:
        columns = [
            {str(ROWS[row].__doc__): in_new_process(ROWS[row], name)} if row in ROWS else first_steps(name)
            for name in args.names
        ]
        for title in columns[0]:
            cells = (f"{ours / peer:.3g} ({ours:.3g} / {peer:.3g})" for ours, peer in (x[title] for x in columns))
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
