"""The environment check: finds the recipes, and runs each for a few steps, in a process and a folder of its own."""

import ast
import contextlib
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

PACKAGE = "torch_xla.examples"
FLAGS = ("--model", "tiny", "--steps", "21")
_MINIMAL = "minimal_"  # these take no flags, and print a module
_DISTRIBUTIONS = ("trainhlo", "torch", "torch_xla", "torchvision", "jax", "jaxlib", "optax")
_DESCRIBE_DEVICE = "import torch_xla; print(', '.join(torch_xla.real_devices()))"


class Failure(Exception):
    """A recipe did not train. The message is the cause, in one line."""


def find_recipes(folder: Path = Path(__file__).parents[1]) -> dict[str, str]:
    """Return each recipe's name and summary line. Imports none, so a broken recipe is still listed."""
    paths = [*folder.glob(f"{_MINIMAL}*.py"), *folder.glob("train_*.py")]
    return {path.stem: _summary(path) for path in sorted(paths)}


def _summary(path: Path) -> str:
    try:
        return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
    except SyntaxError as error:
        return f"(cannot be read: {error.msg})"


def run_python(arguments: Sequence[str], timeout: float) -> str:
    """Run Python in a temporary folder, and return what it printed. Raises `Failure` if it fails or hangs."""
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        ) as process,
    ):
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise Failure(f"still running after {timeout:g} s (--timeout)") from None
        finally:
            # The whole group, so that no replica outlives its recipe.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode < 0:
        raise Failure(f"killed by signal {-process.returncode}: {_cause(errors)}")
    if process.returncode:
        raise Failure(_cause(errors))
    return output


def _cause(errors: str) -> str:
    lines = [line.strip() for line in errors.splitlines() if line.strip()]
    exceptions = [line for line in lines if re.match(r"[\w.]*(Error|Exception): ", line)]
    return (exceptions or lines or ["failed without a message"])[-1][:300]


def judge(output: str) -> str:
    """Return a recipe's last line if its output shows that it trained, and otherwise raise `Failure`."""
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]
    if len(losses) < 2:
        raise Failure("printed fewer than two losses")
    if not losses[-1] < losses[0]:
        raise Failure(f"the loss went from {losses[0]} to {losses[-1]}")
    last_line = output.splitlines()[-1]
    if not re.fullmatch(r"held-out \w+ [\d.]+%?", last_line):
        raise Failure(f"ended with {last_line!r}, not with a held-out result")
    return last_line


def judge_module(output: str) -> str:
    """Describe the module that a minimal recipe printed. Raises `Failure` unless it returns new weights and a loss."""
    main = re.search(r"func\.func (?:public )?@main\(.*\) -> (.*)", output)
    if not main or "stablehlo.dot" not in output:
        raise Failure("printed no StableHLO module")
    if (results := main[1].count("tensor<")) < 2:
        raise Failure("the module returns the loss alone, and no weights")
    return f"a module with {results} results"


def _try(recipe: str, timeout: float) -> str:
    if recipe.startswith(_MINIMAL):
        return judge_module(run_python(["-m", f"{PACKAGE}.{recipe}"], timeout))
    return judge(run_python(["-m", f"{PACKAGE}.{recipe}", *FLAGS], timeout))


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def smoke(recipes: Sequence[str], timeout: float) -> bool:
    """Run the recipes, print a line for each, and return whether all passed."""
    print(", ".join([f"Python {platform.python_version()}", *(f"{name} {_version(name)}" for name in _DISTRIBUTIONS)]))
    try:
        # In a child, because the process that opens an accelerator keeps it from the recipes.
        print(f"device: {run_python(['-c', _DESCRIBE_DEVICE], timeout).strip()}\n", flush=True)
    except Failure as failure:
        print(f"device: FAIL  {failure}")
        return False
    passed, width = 0, max(map(len, recipes))
    for recipe in recipes:
        started = time.monotonic()
        try:
            verdict, detail = "pass", _try(recipe, timeout)
            passed += 1
        except Failure as failure:
            verdict, detail = "FAIL", str(failure)
        print(f"{recipe:<{width}}  {verdict}  {time.monotonic() - started:4.0f} s  {detail}", flush=True)
    print(f"\n{passed} of {len(recipes)} recipes passed")
    if passed < len(recipes):
        print(f"For a failure's full output: python -m {PACKAGE}.RECIPE, for train_* with {' '.join(FLAGS)}")
    return passed == len(recipes)
