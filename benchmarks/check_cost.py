"""What the reference and the self-check add to the time of an export.

Run: python benchmarks/check_cost.py [WORK...]
"""

import argparse
import time

import torch
from work import WORK, make_step

import trainhlo

ROUNDS = 3
MODES = [{"reference": False}, {"check": False}, {}]


def seconds(name: str, options: dict[str, bool]) -> float:
    torch.manual_seed(0)
    work = WORK["cpu"][name]()
    step_fn = make_step(work.model, work.make_optimizer(work.model.parameters()), autocast=False)
    began = time.perf_counter()
    trainhlo.export(step_fn, work.batch, **options)  # type: ignore[arg-type]
    return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORK", default=["mlp", "gpt", "resnet18"])
    names = parser.parse_args().names
    print(
        "| Model | `reference=False`, s | `check=False`, s | Default, s | The self-check adds |\n|---|---|---|---|---|"
    )
    for name in names:
        rounds = [[seconds(name, options) for options in MODES] for _ in range(ROUNDS)]
        bare, unchecked, default = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {bare:.1f} | {unchecked:.1f} | {default:.1f} | {default / unchecked - 1:.0%} |", flush=True)
