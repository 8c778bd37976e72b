"""What the checks on data add to a step's time and scratch memory, against `export(..., validate=False)`.

Run: python benchmarks/validation_cost.py [WORK...]

The two programs take turns on one state. Each pair of neighbouring steps gives a ratio, so that drift hits both alike.
"""

import argparse
import statistics
import time

import jax
import torch
from modes import export_step
from work import REAL_SIZES, WORK


def measure(name: str, pairs: int) -> str:
    torch.manual_seed(0)
    work = WORK["cpu"][name]()
    exported = [export_step(work, validate=validate) for validate in (True, False)]
    steps, state, ratios = [each.compile() for each in exported], exported[0].initial_state, []
    for turn in range(pairs + 1):
        seconds = [0.0, 0.0]
        for which in (turn % 2, 1 - turn % 2):
            began = time.perf_counter()
            state, _ = jax.block_until_ready(steps[which](state, *work.batch))
            seconds[which] = time.perf_counter() - began
        ratios.append(seconds[0] / seconds[1])
    low, median, high = statistics.quantiles(ratios[1:], n=4)
    checked, bare = (step.executable.compiled.memory_analysis().temp_size_in_bytes for step in steps)
    added = (checked - bare) / sum(spec.nbytes for spec in exported[0].signature.state)
    return f"| {name} | {len(exported[0].signature.checks)} | {median:.3f} ({low:.2f} to {high:.2f}) | {added:.1%} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORK", default=list(REAL_SIZES))
    parser.add_argument("--pairs", type=int, default=20, help="of steps")
    args = parser.parse_args()
    print("| Work | Checks | Time, with / without (quartiles) | More scratch / state |\n|---|---|---|---|")
    for name in args.names:
        print(measure(name, args.pairs), flush=True)
