"""Scores a runtime on twenty real architectures: which pass, which ops stop the others, and which op to do next.

Run: python examples/zoo.py --runtime my_runtime:make [--precision bf16] [--models llama vit]

It needs the library's extra `zoo`. Each model's training step is exported once, into --folder, and each fault is saved
there too. The exit status is 1 if a model does not pass.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from zoo_models import MODELS

import trainhlo


def export(name: str) -> trainhlo.ExportedStep:
    torch.manual_seed(0)
    model, loss_fn, batch = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step(**batch: Any) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_fn(**batch)
        loss.backward()
        optimizer.step()
        return loss

    return trainhlo.export(step, (), batch, export_node_metadata=True)


def find_faults(name: str, args: argparse.Namespace) -> dict[str, str]:
    """Return the verdict on each op that stops a model."""
    if not (path := args.folder / name).exists():
        export(name).save(path)
    options = {"precision": args.precision, "timeout": args.timeout}
    faults = trainhlo.find_faults(trainhlo.load(path), args.runtime, args.device, **options)
    for number, fault in enumerate(faults, 1):
        fault.save(args.folder / "faults" / f"{name}-{number}")
    kinds = (fault.ops if len(fault.ops) < 3 else (fault.ops[0], "...", fault.ops[-1]) for fault in faults)
    return {" + ".join(ops).replace("stablehlo.", ""): fault.verdict for ops, fault in zip(kinds, faults, strict=True)}


def ranking(stops: dict[str, dict[str, str]]) -> list[tuple[str, int, int]]:
    """List each op with the number of models that it alone stops, and that it stops at all. The best comes first."""
    alone = Counter(op for ops in stops.values() if len(ops) == 1 for op in ops)
    at_all = Counter(op for ops in stops.values() for op in ops)
    return sorted(((op, alone[op], count) for op, count in at_all.items()), key=lambda row: row[1:], reverse=True)


def score(args: argparse.Namespace) -> int:
    names, stops = list(dict.fromkeys(args.models)), {}
    for name in names:
        try:
            stops[name] = find_faults(name, args)
            result = ", ".join(f"{op} ({verdict})" for op, verdict in stops[name].items()) or "passed"
        except ModuleNotFoundError as error:
            result = f"not exported: pip install {error.name}"
        except trainhlo.ExportError as error:
            result = f"not exported: {str(error).splitlines()[0]}"
        except trainhlo.VerificationError as error:
            result = f"failed: {str(error).splitlines()[0]}"
        print(f"{name:16}{result}", flush=True)
    passed = sum(not ops for ops in stops.values())
    print(f"\n{passed} of {len(names)} pass on {args.runtime}.")
    if rows := ranking(stops):
        print(f"\n{'op':28}unlocks  stops", *(f"{op:28}{alone:7}{count:7}" for op, alone, count in rows), sep="\n")
        print(f"\nDo {rows[0][0]} next. The reproducers are in {args.folder / 'faults'}.")
    return int(passed < len(names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runtime", default="xla", help="xla, iree, package.module:factory or a PJRT plugin.so")
    parser.add_argument("--device", help="the runtime's device")
    parser.add_argument("--precision", choices=("bf16", "tf32"), help="if the chip rounds the operands of matmuls")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one compilation or run (default: 600)")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL", help=", ".join(MODELS)
    )
    parser.add_argument("--folder", type=Path, default=Path("zoo"), help="where the steps are kept (default: zoo)")
    arguments = parser.parse_args()
    sys.path.append(str(Path.cwd()))  # for a runtime beside you
    try:
        sys.exit(score(arguments))
    except trainhlo.Error as error:
        parser.exit(2, f"{error}\n")
