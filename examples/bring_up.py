"""Climbs a ladder of small training steps on a runtime, and says which ops unlock the next rung.

Run: python examples/bring_up.py --runtime my_runtime:make [--precision bf16] [--supported ops.txt]

Each rung is exported once, into --folder, and its faults are saved there. The exit status is 1 if a rung fails.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn, optim
from torch.nn import functional as F

import trainhlo


class Transformer(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.block = nn.TransformerEncoderLayer(
            16, 2, 32, dropout, partial(F.gelu, approximate="tanh"), batch_first=True
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        future = torch.ones(8, 8, dtype=torch.bool).triu(1)
        return self.head(self.block(self.embedding(tokens), future)).transpose(1, 2)


def layers(*middle: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Linear(16, 4))


def convolutional() -> nn.Module:
    features = (
        nn.Conv2d(3, 4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, bias=False),
        nn.BatchNorm2d(4),
    )
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(16, 4))


torch.manual_seed(0)
VECTORS, IMAGES, TOKENS = torch.randn(16, 8), torch.randn(16, 3, 8, 8), torch.randint(32, (16, 8))
TARGETS, LABELS = torch.randn(16, 4), torch.randint(4, (16,))
MOMENTUM = partial(optim.SGD, momentum=0.9)
# The model, the optimizer, the batch and its targets. Each rung needs a few more kinds of op than those before it.
LADDER: dict[str, tuple[Callable[[], nn.Module], Callable[..., optim.Optimizer], torch.Tensor, torch.Tensor]] = {
    "linear": (lambda: nn.Linear(8, 4), optim.SGD, VECTORS, TARGETS),
    "relu": (lambda: layers(nn.ReLU()), MOMENTUM, VECTORS, TARGETS),
    "classifier": (lambda: layers(nn.ReLU()), MOMENTUM, VECTORS, LABELS),
    "adam": (lambda: layers(nn.ReLU()), optim.Adam, VECTORS, LABELS),
    "layer_norm": (lambda: layers(nn.LayerNorm(16), nn.Tanh()), optim.Adam, VECTORS, LABELS),
    "convolution": (convolutional, MOMENTUM, IMAGES, LABELS),
    "attention": (lambda: Transformer(dropout=0.0), optim.Adam, TOKENS, TOKENS.roll(-1, 1)),
    "transformer": (lambda: Transformer(dropout=0.1), optim.AdamW, TOKENS, TOKENS.roll(-1, 1)),
}


def export(name: str) -> trainhlo.ExportedStep:
    make_model, make_optimizer, x, y = LADDER[name]
    torch.manual_seed(0)
    model = make_model()
    optimizer = make_optimizer(model.parameters(), lr=0.01)
    loss_fn = F.mse_loss if y.is_floating_point() else F.cross_entropy

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return trainhlo.export(step, (x, y), export_node_metadata=True)


def climb(names: list[str], args: argparse.Namespace) -> int:
    met: set[str] = set()
    for name in names:
        path = args.folder / name
        if not path.exists():
            export(name).save(path)
        if args.supported:
            command = ["convert", str(path), f"--output={path}.fitted", f"--supported={args.supported}"]
            if status := subprocess.run(
                [sys.executable, "-m", "trainhlo", *command], stdout=subprocess.DEVNULL
            ).returncode:
                return status
            path = path.with_suffix(".fitted")
        step = trainhlo.load(path)
        ops = {op.removeprefix("stablehlo.") for op in step.op_counts()}
        rung = f"{list(LADDER).index(name) + 1}. {name}"
        if faults := trainhlo.find_faults(
            step, args.runtime, args.device, precision=args.precision, timeout=args.timeout
        ):
            print(f"{rung:16}fails", *(fault.text("Fault") for fault in faults), sep="\n")
            for number, fault in enumerate(faults, 1):
                fault.save(args.folder / "faults" / f"{name}-{number}")
            needed = (f"{'add' if x.is_rejected else 'fix'} {' with '.join(x.ops)}" for x in faults)
            print(f"To unlock {name}: {', '.join(needed)}. The step is in {path}.")
            print(f"The reproducers are in {args.folder / 'faults'}.")
            return 1
        print(f"{rung:16}passes" + f", with {', '.join(sorted(ops - met))}" * bool(ops - met), flush=True)
        met |= ops
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runtime", default="xla", help="xla, iree, package.module:factory or a PJRT plugin.so")
    parser.add_argument("--device", help="the runtime's device")
    parser.add_argument("--precision", choices=("bf16", "tf32"), help="if the chip rounds the operands of products")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one compilation or run (default: 600)")
    parser.add_argument("--supported", type=Path, metavar="FILE", help="the chip's ops: rewrite the others first")
    parser.add_argument(
        "--rungs", nargs="+", choices=LADDER, default=list(LADDER), metavar="RUNG", help=", ".join(LADDER)
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("ladder"), help="where the steps are kept (default: ladder)"
    )
    arguments = parser.parse_args()
    sys.path.append(str(Path.cwd()))  # for a runtime beside you
    try:
        sys.exit(climb(arguments.rungs, arguments))
    except trainhlo.Error as error:
        parser.exit(2, f"{error}\n")
