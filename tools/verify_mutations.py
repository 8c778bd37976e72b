"""Measures `verify`: how many planted faults it catches, and how often it blames a correct runtime.

    python tools/verify_mutations.py --seeds 50

Each fault wraps XLA and spoils its arguments or results in a way that a real runtime might.
"""

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu")

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim

import trainhlo

Arrays = dict[str, np.ndarray]
Made = tuple[nn.Module, optim.Optimizer, tuple[torch.Tensor, torch.Tensor]]


def regression() -> Made:
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
    return model, optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-4), (torch.randn(8, 6), torch.randn(8, 3))


def tiny_rate() -> Made:
    model, _, batch = regression()
    return model, optim.SGD(model.parameters(), 1e-9, weight_decay=1e-4), batch


def convolutional() -> Made:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
    model = nn.Sequential(*layers)
    batch = torch.randn(8, 3, 8, 8), torch.randint(5, (8,))
    return model, optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4), batch


def transformer(rate: float = 1e-3, dropout: float = 0.0) -> Made:
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
    model, ids = (
        nn.Sequential(nn.Embedding(40, 16), layer, nn.Linear(16, 40), nn.Flatten(0, 1)),
        torch.randint(40, (4, 9)),
    )
    return model, optim.AdamW(model.parameters(), rate), (ids[:, :-1], ids[:, 1:])


def large() -> Made:
    """Its artifact has sketches, and it takes fewer runs for its noise."""
    model = nn.Sequential(nn.Linear(64, 1200), nn.GELU(), nn.Linear(1200, 1200), nn.GELU(), nn.Linear(1200, 5))
    return model, optim.AdamW(model.parameters()), (torch.randn(8, 64), torch.randint(5, (8,)))


# Each with whether it runs under bfloat16 autocast.
STEPS: dict[str, tuple[Callable[[], Made], bool]] = {
    "MLP, SGD": (regression, False),
    "MLP, rate 1e-9": (tiny_rate, False),
    "CNN with BatchNorm, SGD": (convolutional, False),
    "Transformer, AdamW from rate 0, dropout": (lambda: transformer(0.0, 0.1), False),
    "Transformer, AdamW, bfloat16": (transformer, True),
    "MLP of 1.5 million weights, AdamW": (large, False),
}


def export(name: str, seed: int) -> trainhlo.ExportedStep:
    torch.manual_seed(seed)
    make, is_half = STEPS[name]
    model, optimizer, batch = make()

    def step_fn(x: torch.Tensor, y: torch.Tensor) -> Any:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            scores = model(x)
            loss = F.mse_loss(scores, y) if y.is_floating_point() else F.cross_entropy(scores, y.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach(), scores.argmax(-1)

    with tempfile.TemporaryDirectory() as folder:
        trainhlo.export(step_fn, batch, state={"model": model, "optimizer": optimizer}).save(f"{folder}/step")
        return trainhlo.load(f"{folder}/step")  # type: ignore[return-value]


def faults(exported: trainhlo.ExportedStep) -> dict[str, Callable[[Arrays, Callable[[Arrays], Arrays]], Arrays]]:
    """Return the faults that this step can have, each as a function of the arguments and of the correct runtime."""
    assert exported.reference is not None
    first, state = exported.initial_state | exported.reference.cases[0].inputs, exported.signature.state
    weights, buffers, slots = ([s.name for s in state if s.kind == kind] for kind in ("parameter", "buffer", "slot"))
    rate, decay = (f"optimizer.param_groups.0.{key}" for key in ("lr", "weight_decay"))

    def given(change: Callable[[Arrays], Arrays]) -> Any:
        # The hyper-parameters come back unharmed, so that the fault must be seen in what it does.
        return lambda args, run: run(args | change(args)) | {key: args[key] for key in (rate, decay)}

    def returned(change: Callable[[Arrays, Arrays], Arrays]) -> Any:
        return lambda args, run: (results := run(args)) | change(args, results)

    def update_times(factor: float, names: list[str]) -> Any:
        return returned(lambda old, new: {name: old[name] + factor * (new[name] - old[name]) for name in names})

    found = {
        "never updates the weights": update_times(0, weights),
        "skips one weight": update_times(0, weights[-1:]),
        "one update is 5% too large": update_times(1.05, weights[-2:-1]),
        "drops weight decay": given(lambda args: {decay: 0 * args[decay]}),
        "bakes in the rate": given(lambda args: {rate: first[rate]}),
        "bakes in the data": given(lambda args: {"x": first["x"]}),
        "bakes in the targets": given(lambda args: {"y": first["y"]}),
        "keeps weights in bfloat16": returned(lambda _, new: {k: new[k].astype(ml_dtypes.bfloat16) for k in weights}),
        "the loss is 10% too large": returned(lambda _, new: {"outputs.0": 1.1 * new["outputs.0"]}),
        "argmax is off by one": returned(lambda _, new: {"outputs.1": new["outputs.1"] + 1}),
    }
    if slots:
        found["forgets the optimizer's slots"] = given(lambda args: {name: first[name] for name in slots})
    if buffers:
        found["never updates the buffers"] = update_times(0, buffers)
    if "rng" in first:
        found["repeats its random draws"] = lambda args, run: (
            run(args | {"rng": first["rng"]}) | {"rng": run(args)["rng"]}
        )
    return found


def passes(exported: trainhlo.ExportedStep, executable: Any, fault: Any) -> bool:
    signature = exported.signature

    def run(args: Arrays) -> Arrays:
        results = executable(*(np.array(args[spec.name], spec.dtype) for spec in signature.arguments))
        return {spec.name: np.asarray(result) for spec, result in zip(signature.results, results, strict=True)}

    def faulty(*arrays: np.ndarray) -> list[np.ndarray]:
        results = fault({spec.name: array for spec, array in zip(signature.arguments, arrays, strict=True)}, run)
        return [np.array(results[spec.name], spec.dtype) for spec in signature.results]

    try:
        trainhlo.verify(exported, lambda _: faulty)
    except trainhlo.VerificationError:
        return False
    return True


def measure(name: str, seeds: int, runtime: str = "xla") -> tuple[int, Counter[str], int]:
    """Return the number of faults planted, those that were missed, and the number of false alarms."""
    planted, missed, false_alarms, executable = 0, Counter[str](), 0, None
    for seed in range(seeds):
        exported = export(name, seed)
        executable = executable or exported.compile(runtime).executable  # the module does not depend on the seed
        false_alarms += not passes(exported, executable, lambda args, run: run(args))
        for label, fault in faults(exported).items():
            planted += 1
            missed.update([label] if passes(exported, executable, fault) else [])
    return planted, missed, false_alarms


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--runtime", default="xla")
    options = parser.parse_args()
    print("| Step | Faults caught | Missed | False alarms |\n|---|---|---|---|")
    for name in STEPS:
        planted, missed, false_alarms = measure(name, options.seeds, options.runtime)
        which = ", ".join(f"{label} ({count})" for label, count in missed.items())
        print(
            f"| {name} | {planted - missed.total()} of {planted} | {which} | {false_alarms} of {options.seeds} |",
            flush=True,
        )
