"""What `trainhlo.jit` costs beside `exported.compile()`: in time for each step, in memory, and for a second shape.

Run: python benchmarks/jit_cost.py [WORK...]

Both run the same program in turns. The overhead is the median difference in their time outside the runtime's call.
"""

import argparse
import copy
import gc
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import torch
from work import WORK, make_step, seconds_of

import trainhlo
from trainhlo.run.xla.executable import compile_for_xla


class TimedXla:
    """XLA as a runtime that waits for its results, and keeps the seconds of its latest call."""

    seconds = 0.0

    def __call__(self, module: bytes) -> Callable[..., Any]:
        executable = compile_for_xla(module)

        def run(*arrays: Any) -> Any:
            began = time.perf_counter()
            results = jax.block_until_ready(executable(*arrays))
            self.seconds = time.perf_counter() - began
            return results

        return run


def bytes_in_tensors() -> int:
    """Count the memory of all arrays of JAX and PyTorch in this process, without bringing a tensor home."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = {id(storage := tensor.untyped_storage()): storage for tensor in tensors if not tensor.is_meta}
    return sum(array.nbytes for array in jax.live_arrays()) + sum(each.nbytes() for each in storages.values())


def measure(name: str, seconds: float) -> str:
    torch.manual_seed(0)
    before, work, runtime = bytes_in_tensors(), WORK["cpu"][name](), TimedXla()
    step = trainhlo.jit(
        make_step(work.model, work.make_optimizer(work.model.parameters()), work.autocast), runtime=runtime
    )
    first = seconds_of(lambda: step(*work.batch))
    memory = bytes_in_tensors() - before - sum(tensor.nbytes for tensor in work.batch)
    halves = [tensor[: len(tensor) // 2] for tensor in work.batch]
    second = seconds_of(lambda: step(*halves))

    model = copy.deepcopy(work.model)
    exported = trainhlo.export(
        make_step(model, work.make_optimizer(model.parameters()), work.autocast), work.batch, reference=False
    )
    exported.watch = None  # as for a step that was loaded
    compiled, state = exported.compile(runtime), exported.initial_state
    added, times, end = list[float](), list[float](), time.monotonic() + seconds
    while len(added) < 6 or time.monotonic() < end:
        began = time.perf_counter()
        state, loss = compiled(state, *work.batch)
        float(loss)
        times.append(time.perf_counter() - began)
        around_compiled = times[-1] - runtime.seconds
        added.append(seconds_of(lambda: step(*work.batch).item()) - runtime.seconds - around_compiled)
    overhead, usual = statistics.median(added[1:]), statistics.median(times[1:])
    share = memory / sum(spec.nbytes for spec in exported.signature.state)
    return (
        f"| {name} | {overhead * 1e6:.0f} | {overhead / usual:.2%} | {share:.2f} | {first:.0f} | {second / first:.2f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORK", default=["mlp", "resnet50_224", "gpt2"])
    parser.add_argument("--seconds", type=float, default=10, help="of steps, for each")
    args = parser.parse_args()
    os.environ["TRAINHLO_CACHE"] = ""  # so that each run is a first one
    print("| Work | Overhead, µs | / a step | Tensors' memory / state | First call, s | A second shape / the first |")
    print("|---|---|---|---|---|---|")
    for name in args.names:
        print(measure(name, args.seconds), flush=True)
