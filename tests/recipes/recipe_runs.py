"""Runs a recipe as its users do: `python -m`, in another directory."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
STEPS = 12
FLAGS = ["--model", "tiny", "--data", "fake", "--image-size", "8", "--batch-size", "32", "--lr", "0.02"]
FLAGS += ["--steps", str(STEPS), "--log-every", "1"]
# Unoptimised machine code compiles four times sooner, and a tiny model needs neither better nor threads.
QUICK_COMPILE = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "OMP_NUM_THREADS": "1"}


@dataclass
class Run:
    folder: Path
    returncode: int
    stdout: str
    stderr: str

    @property
    def losses(self):
        return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", self.stdout)]

    @property
    def result(self):
        """The number in the last line."""
        return float(re.fullmatch(r"held-out (?:accuracy (\d+\.\d)%|loss (\S+))", self.last_line).expand(r"\1\2"))

    @property
    def last_line(self):
        return self.stdout.splitlines()[-1]

    def observed(self, rank=0):
        return torch.load(self.folder / f"observed-{rank}.pt")

    def assert_learned(self):
        assert self.returncode == 0, self.stderr
        assert self.losses[-1] < 0.9 * self.losses[0]
        assert self.result > 0


def run_command(folder, command, **environment):
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=900
    )
    return Run(folder, done.returncode, done.stdout, done.stderr)


def run_python(folder, *arguments, observe=False, **environment):
    if observe:
        environment["PYTHONPATH"] = str(Path(__file__).parent / "observer")
    return run_command(folder, [sys.executable, *map(str, arguments)], **environment)


def run_recipe(folder, name, *flags, observe=True, **environment):
    command = ["-m", f"torch_xla.examples.{name}", *FLAGS, *flags]
    return run_python(folder, *command, observe=observe, **QUICK_COMPILE, **environment)
