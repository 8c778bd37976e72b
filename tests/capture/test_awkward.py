"""No step trains wrongly in silence: each is right, or is refused or warned of for its true cause."""

import functools
import logging
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from awkward_steps import OPTIONS, STEPS, outcome
from harness import around, descend, mlp, seeded, supervised
from torch import nn

import trainhlo
from trainhlo.reference import self_check

ON_IREE = ("cosine_of_an_item", "floor_of_a_quotient", "entropy_with_a_subnormal_floor", "odd_power_of_a_residual")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("name", "runtime"), [(name, "xla") for name in STEPS] + [(name, "iree") for name in ON_IREE])
def test_awkward_step(name, runtime):
    maker, expected = STEPS[name]
    said = outcome(maker, runtime, **OPTIONS.get(name, {}))
    assert re.search(expected, said), said


def on_another_path(model, optimizer):
    return lambda x, y: descend(model, optimizer, x, y, 1.0 if type(x) is torch.Tensor else 1.01)


def test_the_self_check_names_the_first_tensor_that_differs():
    with pytest.raises(trainhlo.ExportError, match=r"\.py:\d+: .* in call 1: outputs .* is off by"):
        around(on_another_path).export()


@pytest.mark.parametrize("option", ["check", "reference"])
def test_the_self_check_can_be_skipped(option):
    exported = around(on_another_path).export(**{option: False})
    with pytest.raises(trainhlo.VerificationError, match="differs" if option == "check" else "no reference"):
        trainhlo.verify(exported)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_memory_that_nothing_wrote_is_no_difference(dtype):
    def make_step(model, optimizer):
        def step(x, y):
            log = torch.empty(64, dtype=dtype)
            log[0] = descend(model, optimizer, x, y).detach()
            return log

        return step

    # This fills unset memory with NaN or the largest integer, where chance might give zeros.
    torch.use_deterministic_algorithms(True)
    try:
        exported = around(make_step).export()
    finally:
        torch.use_deterministic_algorithms(False)
    assert exported.reference.cases[0].expected["outputs"][1] != 0


def test_breaking_ties_otherwise_is_no_draw_of_the_step():
    def make_step(model, optimizer):
        def step(x, y):
            return descend(model, optimizer, torch.dropout(x, 0.5, True), y), x.round().topk(2).indices

        return step

    assert trainhlo.verify(around(make_step).export()).comparisons


def test_a_check_that_cannot_run_warns_and_does_not_refuse(monkeypatch):
    monkeypatch.setattr(self_check, "evaluate_all", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="could not check itself.*ZeroDivisionError"):
        trainhlo.verify(supervised(mlp()).export())


def test_independent_refusals_are_listed_together():
    calls, norm = [], nn.BatchNorm1d(3)

    def make_step(model, optimizer):
        def step(x, y):
            x = x * x.numpy().sum()
            calls.append(1)
            x = norm(x)
            return descend(model, optimizer, torch.special.bessel_j0(x), y)

        return step

    with pytest.raises(trainhlo.ExportError, match="3 more reasons") as caught:
        around(make_step).export()
    for cause in ("needs the value", "calls changes", "changes the tensor norm.", "special_bessel_j0"):
        assert cause in str(caught.value)
    assert (calls, norm.num_batches_tracked) == ([], 0)


def test_an_unknown_cause_is_called_unknown_and_chained():
    with pytest.raises(trainhlo.ExportError, match=r"(?s)cause is unknown.*runs in eager PyTorch") as caught:
        trainhlo.export(lambda x: x * x.untyped_storage()[0], (torch.ones(2),))
    assert isinstance(caught.value.__cause__, NotImplementedError)
    with pytest.raises(trainhlo.ExportError, match=r"fails in eager PyTorch.*shapes cannot be multiplied"):
        trainhlo.export(lambda x: x @ x, (torch.ones(2, 3),))


def test_the_slots_of_a_wrapped_optimizer_are_named_by_its_attribute_or_its_own_key():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    model = mlp()
    setup = supervised(model, Wrapper(torch.optim.SGD(model.parameters(), 0.1, 0.9)))
    for key, state in (("optimizer.inner", {}), ("inner", {"inner": setup.objects["optimizer"].inner})):
        trainhlo.verify(exported := setup.export(state=setup.objects | state))
        assert f"{key}.state.0.bias.momentum_buffer" in exported.initial_state


def test_a_subnormal_setting_is_refused():
    model = mlp()
    with pytest.raises(trainhlo.ExportError, match="eps is 1e-40, which devices flush to zero"):
        supervised(model, torch.optim.Adam(model.parameters(), eps=1e-40)).export()


@pytest.mark.parametrize(("returns_a_gradient", "count"), [(False, 1), (True, 0)])
def test_a_micro_step_is_warned_of(returns_a_gradient, count):
    model = mlp()

    def step(x, y):
        model.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return model[0].bias.grad.norm() if returns_a_gradient else loss

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainhlo.export(step, supervised(model).batch())
    assert [(each.filename, "neither applies" in str(each.message)) for each in said] == [(__file__, True)] * count


@pytest.mark.parametrize("is_refused", [False, True])
def test_no_fake_tensor_is_left_in_a_cache_that_the_step_cannot_reach(is_refused):
    namespace = {
        "torch": torch,
        "cache": functools.lru_cache,
        "kept": logging.Filter(),
    }  # whose private attributes no walk sees
    library = "@cache\ndef ramp(n): return torch.arange(n) * 2.0\ndef log(x): kept._last = x.detach() + 1"
    library += "\ndef ramp_of_three(): return ramp(3)"
    exec(compile(library, "/lib/site-packages/library.py", "exec"), namespace)
    ramp, log = namespace["ramp_of_three"], namespace["log"]

    def make_step(model, optimizer):
        return lambda x, y: (
            log(x),
            descend(model, optimizer, x + ramp(), y, y.numpy().sum() if is_refused else float(y.sum())),
        )

    setup = around(make_step)
    if is_refused:
        with pytest.raises(trainhlo.ExportError, match="needs the value"):
            setup.export()
    else:
        setup.export(reference=False)
    assert type(ramp()) is torch.Tensor and ramp().tolist() == [0, 2, 4]
    assert namespace["kept"]._last.equal(setup.batch()[0] + 1)


def test_adams_count_needs_no_float64_but_arithmetic_on_a_loss_has_it():
    def make():
        model = mlp()
        return supervised(model, torch.optim.Adam(model.parameters()))

    setup = seeded(make)
    assert "f64" not in trainhlo.export(lambda x, y: setup.step_fn(x, y).item(), setup.batch()).mlir_module()
    doubled = trainhlo.export(lambda x, y: setup.step_fn(x, y).item() * 2, setup.batch())
    assert doubled.signature.outputs[0].dtype == "float64"
