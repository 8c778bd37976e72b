"""`verify` can fail, and names the tensor."""

import math

import numpy as np
import pytest
import toy_steps

import trainhlo
from trainhlo.artifact.distance import distance
from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import mlir, stablehlo
from trainhlo.run.xla.executable import XlaExecutable
from trainhlo.tools.verification import compare


@pytest.fixture(scope="module")
def exported():
    return toy_steps.regression()


def returned(module):
    return list(ir.body(ir.main_function(module)).operations)[-1].operands


def argument(module, index):
    return ir.body(ir.main_function(module)).arguments[index]


def wrong_op(module):
    update = returned(module)[1].owner.operation
    with mlir.InsertionPoint(update):
        ir.replace(update, [stablehlo.add(*update.operands)])


def swapped_argument(module):
    update = returned(module)[0].owner.operation
    update.operands[0], update.operands[1] = update.operands[1], update.operands[0]


def frozen_buffer(module):
    returned(module)[2] = argument(module, 2)


def frozen_counter(module):
    returned(module)[3] = argument(module, 3)


def test_a_correct_runtime_passes(exported):
    report = trainhlo.verify(exported)
    assert str(report).startswith("xla matches eager PyTorch\n  case 0: 6 tensors agree")
    assert len(report.comparisons) == 12


@pytest.mark.parametrize(
    ("fault", "name"),
    [(wrong_op, "scale"), (swapped_argument, "weight"), (frozen_buffer, "running_mean"), (frozen_counter, "steps")],
)
def test_a_planted_fault_is_named(exported, fault, name):
    parts = exported.signature, exported.initial_state, exported.reference
    faulty = trainhlo.ExportedStep(toy_steps.edited(exported.module, fault), *parts)
    with pytest.raises(trainhlo.VerificationError, match=f"case 0: 1 of 6 tensors differ\n    {name} is off by"):
        trainhlo.verify(faulty)


def test_a_runtime_that_swaps_two_arguments_fails(exported):
    def swapping(module):
        run = XlaExecutable(module)
        return lambda first, second, *rest: run(second, first, *rest)

    assert {found.name for found in compare(exported, swapping).mismatches} == {"weight", "scale"}


def test_a_fault_that_only_a_later_step_shows_is_found(exported):
    def forgetful(module):
        run = XlaExecutable(module)
        return lambda weight, scale, mean, *rest: run(weight, scale, np.zeros_like(mean), *rest)

    assert [(found.case, found.name) for found in compare(exported, forgetful).mismatches] == [(1, "running_mean")]


def test_there_is_no_verdict_without_a_reference(exported):
    with pytest.raises(trainhlo.VerificationError, match="no reference"):
        trainhlo.verify(trainhlo.ExportedStep(exported.module, exported.signature, exported.initial_state))


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([np.nan, 4, -np.inf], [np.nan, 1, -np.inf], 3),
        ([np.nan, 1], [1.0, 1], math.inf),
        ([1.0], [np.nan], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([2**60], [2**60 + 1], 1),
        (True, False, 1),
        (3 + 4j, 0j, 5),
    ],
)
def test_distance(got, expected, error):
    assert distance(np.array(got), np.array(expected)) == error
