"""Exports every entry of PyTorch's OpInfo database, forward and gradient, and compares it with eager PyTorch.

    python tools/opinfo_sweep.py            # goes on where an earlier run stopped
    python tools/opinfo_sweep.py --page     # also writes docs/reference/coverage.md
    python tools/opinfo_sweep.py --again nn.functional.conv2d sort

Importing the database freezes `torch.backends` and seeds the generators, so tests run this in a process of its own.
"""

import argparse
import functools
import json
import os
import random
import sys
import time
import warnings
from collections import deque
from pathlib import Path

os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu")
# Each kernel runs once, so optimizing its machine code would only double the time to compile.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1")

import jax
import torch
from against_eager import Call, mismatches
from coverage_page import FAULTS, Result, left_out, read_results, summary, write_page
from torch.testing._internal import common_methods_invocations as database

import trainhlo

ROOT = Path(__file__).parents[1]
ENTRIES = {entry.full_name: entry for entry in database.op_db}
SAMPLES_PER_PROGRAM = 32

# The database seeds the generator inside each random op's call, and export refuses a step that does.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@functools.cache
def calls_of(name: str, dtype: torch.dtype, seed: int) -> list[Call]:
    entry = ENTRIES[name]
    torch.manual_seed(0)
    samples = entry.sample_inputs("cpu", dtype, requires_grad=entry.supports_autograd and dtype.is_floating_point)
    calls = [Call(entry.op, (sample.input, *sample.args), sample.kwargs) for sample in samples]
    random.Random(seed).shuffle(calls)
    return calls


def check(calls: list[Call], runtime: str, faults: dict[str, list[str]]) -> None:
    """Compare calls, and add to `faults`. A program that fails is split, so its other samples are still compared."""
    try:
        faults["wrong"] += mismatches(calls, runtime)
    except Exception as error:
        if len(calls) == 1:
            kind = "refused" if isinstance(error, trainhlo.ExportError) else "crashed"
            faults[kind].append(f"{calls[0]}: {type(error).__name__}: {error}")
        else:
            for call in calls:
                check([call], runtime, faults)


def chosen_calls(name: str, options: argparse.Namespace) -> list[Call]:
    return calls_of(name, getattr(torch, options.dtype), options.seed)[: options.samples]


def not_started(name: str, options: argparse.Namespace) -> Result:
    counts = {"samples": 0, "eager_raises": 0, "remaining": len(chosen_calls(name, options))}
    return {"name": name, "status": "unchecked", **counts, "faults": dict.fromkeys(FAULTS, 0), "examples": []}


def advance(so_far: Result, options: argparse.Namespace) -> Result:
    """Run an entry's next few samples, and return its updated result."""
    calls = chosen_calls(so_far["name"], options)[so_far["samples"] + so_far["eager_raises"] :]
    turn = calls[:SAMPLES_PER_PROGRAM]
    usable = list(filter(Call.runs_in_eager, turn))
    faults: dict[str, list[str]] = {kind: [] for kind in FAULTS}
    if usable:
        check(usable, options.runtime, faults)
    jax.clear_caches()
    counts = {kind: so_far["faults"][kind] + len(faults[kind]) for kind in FAULTS}
    samples = so_far["samples"] + len(usable)
    status = next((kind for kind in FAULTS if counts[kind]), "passed" if samples else "unchecked")
    return {
        "name": so_far["name"],
        "status": status,
        "samples": samples,
        "eager_raises": so_far["eager_raises"] + len(turn) - len(usable),
        "remaining": len(calls) - len(turn),
        "faults": counts,
        "examples": faults.get(status, [])[:3] or so_far["examples"],
    }


def chosen_entries(options: argparse.Namespace) -> list[str]:
    dtype = getattr(torch, options.dtype)
    names = [
        name
        for name, entry in ENTRIES.items()
        if entry.supports_autograd != options.without_autograd and dtype in entry.supported_dtypes("cpu")
    ]
    if unknown := set(options.names) - set(names):
        sys.exit(f"no such entries: {', '.join(sorted(unknown))}")
    if options.entries:
        return random.Random(options.seed).sample([name for name in names if not left_out(name)], options.entries)
    return options.names or names


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ENTRY", help="only these entries")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "opinfo", help="folder for the results")
    parser.add_argument("--again", action="store_true", help="repeat the named entries, or all that did not pass")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no entry after this long")
    parser.add_argument("--entries", type=int, help="a random choice of this many entries")
    parser.add_argument("--samples", type=int, help="a random choice of at most this many samples for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runtime", default="xla")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--without-autograd", action="store_true", help="the entries that have no gradient instead")
    parser.add_argument(
        "--page", action="store_true", help="write docs/reference/coverage.md from the folder's whole sweeps"
    )
    return parser.parse_args()


def results_file(options: argparse.Namespace) -> Path:
    """Return where results go. Only whole float32 sweeps on XLA are named `whole-...`, and reach the page."""
    variant = (options.runtime, options.dtype, options.samples, options.without_autograd)
    kind = "whole" if variant == ("xla", "float32", None, False) else "-".join(map(str, (*variant, options.seed)))
    return options.results / f"{kind}-torch-{torch.__version__.split('+')[0]}-jax-{jax.__version__}.jsonl"


def main() -> bool:
    options, began = parse_options(), time.monotonic()
    warnings.simplefilter("ignore")
    names, path = chosen_entries(options), results_file(options)
    path.parent.mkdir(parents=True, exist_ok=True)
    known = read_results(path)

    def keep(result: Result) -> None:
        known[result["name"]] = result
        with path.open("a") as file:
            print(json.dumps(result), file=file)

    for name in names:
        if name not in known or (options.again and (options.names or known[name]["status"] != "passed")):
            keep(not_started(name, options))
    # In turns, so that a few entries with a thousand samples each do not hold up the others.
    names.sort(key=lambda name: (known[name]["samples"], bool(left_out(name))))
    waiting = deque(name for name in names if known[name]["remaining"])
    while waiting and time.monotonic() - began < options.seconds:
        name = waiting.popleft()
        keep(result := advance(known[name], options))
        if result["remaining"]:
            waiting.append(name)
        elif result["status"] != "passed":
            print(name, result["status"], result["faults"], *result["examples"][:1], flush=True)
    results = [known[name] for name in names]
    print(summary(results), f"{len(waiting)} still to run.")
    if options.page:
        write_page(ROOT / "docs/reference/coverage.md", sorted(options.results.glob("whole-*.jsonl")))
    return bool(waiting) or any(result["status"] in ("wrong", "crashed") for result in results)


if __name__ == "__main__":
    sys.exit(main())
