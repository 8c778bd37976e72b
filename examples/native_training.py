"""Compile one step of linear regression to an IREE file that trains with no Python at all.

Run: python examples/native_training.py [output_file] [--iree-backend llvm-cpu]

The file's `main(w, b, X, y)` returns the new `w`, the new `b` and the loss. Each run of this command is one step:

    iree-run-module --module=native_training.vmfb --function=main --device=local-task \\
        --input=@w.npy --input=@b.npy --input=@X.npy --input=@y.npy --output=@w.npy --output=@b.npy --output=-
"""

import argparse
import sys

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import trainhlo

SAMPLES, FEATURES, LEARNING_RATE = 64, 3, 0.05


def mse(w: torch.Tensor, b: torch.Tensor, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return ((X @ w + b - y) ** 2).mean()


def train_step(w: torch.Tensor, b: torch.Tensor, X: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, ...]:
    grad_w, grad_b = torch.func.grad(mse, argnums=(0, 1))(w, b, X, y)
    return w - LEARNING_RATE * grad_w, b - LEARNING_RATE * grad_b, mse(w, b, X, y)


def main(output_file: str, backend: str) -> None:
    torch.manual_seed(0)
    example = torch.zeros(FEATURES), torch.zeros(()), torch.randn(SAMPLES, FEATURES), torch.randn(SAMPLES)
    graph = make_fx(train_step)(*example)
    # The first two arguments come back updated as the first two results: they are the state.
    exported = trainhlo.export(graph, example, carry=2)
    exported.save_vmfb(output_file, backend)
    print(f"wrote {output_file}: main({', '.join(map(str, exported.signature.arguments))})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_file", nargs="?", default="native_training.vmfb")
    parser.add_argument("--iree-backend", default="llvm-cpu")
    args = parser.parse_args()
    try:
        main(args.output_file, args.iree_backend)
    except trainhlo.Error as error:
        sys.exit(str(error))
