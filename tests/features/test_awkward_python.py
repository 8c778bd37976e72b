"""Steps that aim at the ways in which tracing reads Python. Each trains as eager does, or is refused."""

import collections
import contextlib
import copy
import enum
import fractions
import functools
import heapq
import math
import operator
import statistics
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import Loop, Loops, adam, assert_follows_eager, assert_is_refused, counted, network, shifted
from torch import nn
from torch.utils.checkpoint import checkpoint

loop = Loops()
REFUSED = []


def refused(cause):
    def register(make):
        REFUSED.append(pytest.param(make, cause, id=make.__name__))
        return make

    return register


@loop
def flag_in_a_match():
    def shift(n):
        match n > 4, n % 2 == 0:
            case True, False:
                return 2.0
            case True, _:
                return 1.0
        return 0.0

    return counted(shift)


@loop
def flag_in_a_tuple_of_flags():
    return counted(lambda n: 2.0 if (n > 4) in (True,) and (n > 5) is not False else 0.0)


@loop
def identity_through_operator():
    is_true = functools.partial(operator.is_, True)
    return counted(lambda n: 2.0 * sum(map(is_true, [n > 4, n > 6])))


@loop
def identity_in_a_chain():
    return counted(lambda n: 2.0 if True is (n > 4) is (n < 7) else 0.0)


@loop
def class_of_a_joined_number():
    def shift(x):
        scale = 1 if x[0, 0] > 0 else 0.5
        return 2.0 if scale.__class__ is int else 0.0

    return shifted(shift)


@loop
def joined_number_in_singledispatch():
    @functools.singledispatch
    def weight(_):
        return 0.0

    weight.register(int, lambda _: 2.0)

    def shift(x):
        scale = 1 if x[0, 0] > 0 else 0.5
        return weight(scale)

    return shifted(shift)


@loop
def joined_number_sets_a_dtype():
    def shift(x):
        scale = 3 if x[0, 0] > 0 else 2.5
        return torch.tensor(scale).new_tensor(1.75)

    return shifted(shift)


@loop
def number_or_tensor_by_duck_typing():
    def shift(x):
        extra = 0.0
        if x[0, 0] > 0:
            extra = x.mean()
        try:
            return extra.abs() + 1
        except AttributeError:
            return -1.0

    return shifted(shift)


@loop
def number_or_tensor_by_getattr():
    def shift(x):
        extra = x.mean() if x[0, 0] > 0 else 0.0
        return 1.0 if getattr(extra / 2, "shape", None) is None else 0.0

    return shifted(shift)


@loop
def number_or_tensor_added_in_place():
    def shift(x):
        first = x.mean() if x[0, 0] > 0 else 0.0
        second = first
        second += 1
        return first

    return shifted(shift)


@loop
def joined_tensor_in_a_set():
    a, b = torch.zeros(2), torch.ones(2)

    def shift(x):
        chosen = a if x[0, 0] > 0 else b
        return 2.0 if id(chosen) in {id(a)} else 0.0

    return shifted(shift)


@loop
def joined_tensor_as_a_key():
    a, b = torch.zeros(2), torch.ones(2)

    def shift(x):
        chosen = a if x[0, 0] > 0 else b
        return {a: 2.0}.get(chosen, 0.0)

    return shifted(shift)


@loop
def variable_that_one_side_sets():
    def shift(x):
        if x[0, 0] > 0:
            bonus = 2.0
        try:
            return bonus
        except NameError:
            return 0.0

    return shifted(shift)


@loop
def variable_seen_by_dir():
    def shift(x):
        if x[0, 0] > 0:
            bonus = 2.0  # noqa: F841
        return 2.0 if "bonus" in dir() else 0.0

    return shifted(shift)


@loop
def closure_made_on_each_side():
    def shift(x):
        scale = 1.0

        def read():
            return scale

        if x[0, 0] > 0:
            scale = "2"
        return float(read())

    return shifted(shift)


@loop
def finally_that_counts_the_errors():
    errors = collections.Counter()

    def shift(n):
        try:
            value = 1 / (n % 3)
        except ZeroDivisionError:
            errors["zero"] += 1
            value = 0.0
        finally:
            errors["all"] += 1
        return value + errors["zero"] / errors["all"]

    errors.update(zero=0, all=0)
    return counted(shift)


@loop
def exit_stack_that_swallows():
    def shift(x):
        value = 2.0
        with contextlib.ExitStack() as stack:
            stack.push(lambda kind, *_: kind is AssertionError)
            if not x[0, 0] > 0:
                raise AssertionError
            value = 0.0
        return value

    return shifted(shift)


@loop
def cholesky_with_a_fallback():
    def shift(x):
        with contextlib.suppress(torch.linalg.LinAlgError):
            return torch.linalg.cholesky(x[0, :1].diag()).sum()
        return 2.0

    return shifted(shift)


@loop
def rounding_of_negative_numbers():
    def shift(n):
        k = 4 - n
        return (k // 3 + k % 3 + (k >> 1) + round(k / 2) + int(k / 3) + abs(k) + ~k + (k < 0) + divmod(7, n)[1]) / 5

    return counted(shift)


@loop
def counter_in_a_heap_and_a_median():
    return counted(lambda n: heapq.nsmallest(2, [n, 3, 5])[1] + statistics.median([n, 2, 6]) / 2)


@refused("progress.share changes")
def fraction_that_grows():
    progress = types.SimpleNamespace(share=fractions.Fraction(0))

    def shift(_):
        progress.share += fractions.Fraction(1, 10)
        return 2.0 if progress.share > 0.5 else 0.0

    return shifted(shift)


@refused("phase")
def enum_that_moves_on_late():
    phases = enum.Enum("Phase", "WARM MAIN")
    run = types.SimpleNamespace(phase=phases.WARM)

    def shift(n):
        value = 2.0 if run.phase is phases.MAIN else 0.0
        if n == 4:
            run.phase = phases.MAIN
        return value

    return counted(shift)


@refused(r"value \('0', then '2'\)")
def closure_that_is_replaced_late():
    def constant(value):
        return lambda: value

    run = types.SimpleNamespace(rule=constant("0"))

    def shift(n):
        value = float(run.rule())
        if n == 4:
            run.rule = constant("2")
        return value

    return counted(shift)


@refused("rule")
def builtin_that_is_replaced_late():
    run = types.SimpleNamespace(rule=operator.itemgetter(0))

    def shift(n):
        value = run.rule([0.0, 2.0])
        if n == 4:
            run.rule = operator.itemgetter(1)
        return value

    return counted(shift)


@loop
def counter_on_a_function_and_in_a_default():
    def shift(_, calls=[0]):  # noqa: B006
        calls[0] += 1
        shift.calls += 1
        return 2.0 if calls[0] + shift.calls > 8 else 0.0

    shift.calls = 0
    return shifted(shift)


@loop
def counter_on_a_parameter():
    model = network()
    weight = model[0].weight
    weight.uses = 0

    def loss_of(x, y):
        weight.uses += 1
        return F.mse_loss(model(x), y + (2.0 if weight.uses > 4 else 0.0))

    return Loop(model, loss_of)


@loop
def setting_of_the_warnings_module():
    def shift(n):
        value = 2.0 if getattr(warnings, "late", False) else 0.0
        if n == 4:
            warnings.late = True
        return value

    warnings.late = False
    return counted(shift)


@loop
def counter_in_a_checkpoint_that_is_skipped():
    model = nn.ModuleList([nn.Linear(3, 3), network()])
    model.passes = 0

    def block(x):
        model.passes += 1
        return model[0](x).tanh()

    def loss_of(x, y):
        if x[0, 0] > 0:
            x = x + checkpoint(block, x, use_reentrant=False)
        return F.mse_loss(model[1](x), y + model.passes / 4)

    return Loop(model, loss_of, torch.optim.SGD(model.parameters(), 0.1))


@loop
def copy_of_the_best_weights():
    model, best = network(), types.SimpleNamespace(loss=math.inf)
    optimizer, kept = adam(model), copy.deepcopy(model)

    def update(loss):
        optimizer.step()
        if loss.item() < best.loss:
            best.loss = loss.item()
            kept.load_state_dict(model.state_dict())

    return Loop(model, None, optimizer, update, others={"kept": kept})


@refused("wraps around")
def numpy_scalar_that_wraps():
    run = types.SimpleNamespace(total=np.uint8(0))

    def shift(_):
        with np.errstate(over="ignore"):
            run.total += np.uint8(60)
        return run.total / 100

    return shifted(shift)


@pytest.mark.parametrize(("make", "options"), loop.cases())
def test_follows_eager(make, options):
    assert_follows_eager(make, **options)


@pytest.mark.parametrize(("make", "cause"), REFUSED)
def test_is_refused(make, cause):
    assert_is_refused(make, cause)
