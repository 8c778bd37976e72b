"""Runs the captured graph with PyTorch's own kernels, and refuses the step if eager PyTorch computed something else.

That turns each fault of capture that no guard foresaw into a refusal.
"""

from __future__ import annotations

import math
import warnings

import torch

from trainhlo.artifact import tree
from trainhlo.artifact.arrays import is_exact, to_numpy
from trainhlo.artifact.distance import distance
from trainhlo.artifact.signature import TensorSpec
from trainhlo.aten import graph as g
from trainhlo.aten.evaluate import evaluate_all
from trainhlo.aten.program import Program
from trainhlo.aten.source import refuse, user_level
from trainhlo.objects.tensors import is_same, norm, plain, widened
from trainhlo.objects.usage import THREAD_WAY_OUT
from trainhlo.reference.call import Call

# A false alarm breaks a program that worked. So a difference must outlast more and more runs that measure the noise.
_NOISE_RUNS = (4, 16)
_MARGIN = 2
_WAY_OUT = (
    "The cause is unknown. Look for code that takes another path when it is traced (type(x) is Tensor, "
    "is_compiling()), and for state outside Python, in a file or a C extension. If you find none, report this as a "
    "bug of trainhlo; export(..., check=False) skips the comparison."
)


def check_call(program: Program, call: Call) -> None:
    """Refuse the step if the program, from the same state and batch, differs from `call` by more than noise."""
    specs = call.signature.results
    arguments = [*(call.before[name] for name in program.state), *map(plain, tree.leaves(call.batch))]
    devices = (tensor.device for tensor in (*program.state.values(), *arguments) if tensor.device.type != "cpu")
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = evaluate_all(
                program.function.results,
                dict(zip(program.function.parameters, arguments, strict=True)),
                next(devices, torch.device("cpu")),
            )
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"the export could not check itself, so run trainhlo.verify on it ({reason})", stacklevel=user_level()
        )
        return
    errors = {
        spec.name: _error(spec, got.cpu(), call.expected[spec.name]) for spec, got in zip(specs, results, strict=True)
    }
    wrong = [name for name, error in errors.items() if error and error > call.tolerance(name)]
    for runs in _NOISE_RUNS:
        if call.runner.processes.anywhere(bool(wrong)):
            call.measure_noise(runs)
            wrong = [name for name in wrong if errors[name] > _MARGIN * call.tolerance(name)]
    unset = call.unset(wrong) if call.runner.processes.anywhere(bool(wrong)) else ()
    if wrong := [name for name in wrong if name not in unset]:
        nodes = dict(zip((spec.name for spec in specs), program.function.results, strict=True))
        _refuse(call, wrong, errors, nodes, set(program.function.parameters))


def _error(spec: TensorSpec, got: torch.Tensor, expected: torch.Tensor) -> float:
    """Measure a difference as `Call.tolerance` does."""
    if got.shape != expected.shape:
        return math.inf
    if got.dtype == expected.dtype and is_same(got, expected):
        return 0.0
    if is_exact(spec.dtype):
        return float((to_numpy(got) != to_numpy(expected)).sum())
    gap = widened(got) - widened(expected)
    return norm(gap) if math.isfinite(abs(gap.sum())) else distance(to_numpy(got), to_numpy(expected))


def _refuse(
    call: Call, wrong: list[str], errors: dict[str, float], nodes: dict[str, g.Node], inputs: set[g.Node]
) -> None:
    # First is what the step computes first: a loss before the weights that it spoils.
    name = min(wrong, key=lambda name: (nodes[name] in inputs, nodes[name].index))
    if math.isinf(errors[name]):
        how = "has another shape, or NaN or infinity in other places"
    elif nodes[name] in inputs:
        how = "changes in eager PyTorch, and not in the program"
    else:
        how = f"is off by {errors[name]:.3g}, where noise explains {call.tolerance(name):.3g}"
    others = f" (and {len(wrong) - 1} more)" if wrong[1:] else ""
    which = f"call {call.position.calls + 1}" + f", which is of {call.variant.name!r}" * call.runner.step.is_job
    cause = f"the traced step differs from eager PyTorch in {which}: {name}{others} {how}"
    if handed_over_at := call.runner.step.usage.handed_over_at:
        refuse(f"the step hands work to another thread, and {cause}", THREAD_WAY_OUT, handed_over_at)
    refuse(cause, _WAY_OUT, nodes[name].origin.stack)
