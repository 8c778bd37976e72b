"""Where a jitted step runs, what that costs, and what is left when it is stopped."""

import copy
import gc
import io
import os
import signal
import subprocess
import sys
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from loops import network
from torch import nn
from toy_chip import chip
from wrapped import assert_sees_the_same, batch, parts, reasons

import trainhlo
from trainhlo.jitting import situation
from trainhlo.objects.away import Away
from trainhlo.objects.step import Step
from trainhlo.run.xla.executable import XlaExecutable

jit = trainhlo.jit(reference=False)


def two_shapes(wrap):
    model, optimizer, step_fn = parts(optimizer=torch.optim.Adam)
    step = wrap(step_fn)
    yield [step(*batch(i, rows)) for i, rows in enumerate((8, 5, 8))], model.state_dict(), optimizer.state_dict()


def test_iree_trains():
    assert_sees_the_same(two_shapes, programs=2, runtime="iree")


def test_the_first_use_draws_nothing_and_data_parallel_takes_a_batch_that_does_not_divide():
    code = """
import numpy, trainhlo
numpy.random.seed(0), trainhlo.jit
assert numpy.random.rand() == numpy.random.RandomState(0).rand()

import test_running as t
t.assert_sees_the_same(t.two_shapes, 2, device=trainhlo.DataParallel(shard_state=True), reference=True)
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | flags, check=True)


class Remote:
    """A runtime with memory of its own, which notes the shapes that cross. It calls `before` in each call."""

    def __init__(self, before=lambda: None):
        self.crossed, self.before = [], before

    def __call__(self, module):
        program, crossed = chip()(module), self.crossed

        class Array(types.SimpleNamespace):
            def __array__(self, dtype=None, copy=None):
                crossed.append(self.shape)
                return self.value.copy()

        def run(*arrays):
            self.before()
            crossed.extend(array.shape for array in arrays if isinstance(array, np.ndarray))
            results = program(*(getattr(array, "value", array) for array in arrays))
            return [Array(value=np.array(x), shape=x.shape, dtype=x.dtype) for x in results]

        return run


def test_weights_slots_and_gradients_stay_on_the_runtime(tmp_path):
    safetensors.torch.save_model(network(), tmp_path / "pretrained")
    (model := network()).load_state_dict(safetensors.torch.load_file(tmp_path / "pretrained"), assign=True)
    remote, (_, optimizer, _) = Remote(), parts(model, torch.optim.Adam)
    wrap = trainhlo.jit(runtime=remote, reference=False)
    accumulate, apply = wrap(lambda x: model(x).square().sum().backward()), wrap(lambda: optimizer.step())
    for i in range(4):
        remote.crossed.clear()
        accumulate(batch(i)[0]), accumulate(batch(i)[0]), apply(), optimizer.zero_grad()
        assert sum(weight.numel() for weight in model.parameters() if weight.requires_grad) == 26
        if not i:
            model[0].weight.detach().numpy()
    assert set(remote.crossed) == {(), (8, 3)}
    with torch._C.DisableTorchFunction():
        assert not any(weight.untyped_storage().nbytes() for weight in model.parameters())


def test_a_tensor_comes_home_for_whatever_reads_it():
    def pickled(model):
        torch.save(model, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0].weight

    reads = [
        pickled,
        lambda model: copy.deepcopy(model)[0].weight,
        lambda model: copy.copy(model[0].weight),
        lambda model: nn.Parameter(model[0].weight),
        lambda model: type(model[0].weight)(torch.ones(1)),
        lambda model: torch.tensor(model[0].weight.tolist()),
        lambda model: nn.utils.parameters_to_vector(model.parameters()),
        lambda model: torch.stack(torch._foreach_norm(list(model.parameters()))),
        lambda model: torch.autograd.grad(model(batch(0)[0]).sum(), model[0].weight)[0],
        lambda model: torch.vmap(model)(batch(0)[0]),
        lambda model: trainhlo.named_state({"model": model})["model.0.weight"],
        lambda model: model.double().float()[0].weight,
        lambda model: torch.compile(model, backend="eager")(batch(0)[0]),
    ]

    def loop(wrap):
        model, _, step_fn = parts()
        step = wrap(step_fn)
        for read in reads:
            step(*batch(0))
            assert isinstance(model[0].weight, Away) == (step is not step_fn)
            model.zero_grad()
            value = read(model)
            yield type(value), value.detach().clone()
            del value
            gc.collect()

    assert_sees_the_same(loop, programs=1)


def test_a_second_shape_takes_no_search_and_no_probe():
    _, _, step_fn = parts()
    meter = {"count": 0}
    step = trainhlo.jit(lambda x, y: (meter.update(count=meter["count"] + 1), step_fn(x, y))[1])
    counts = []
    for rows in (8, 5):
        with mock.patch.object(Step, "call", autospec=True, side_effect=Step.call) as call:
            step(*batch(0, rows))
        traced = sum(each.kwargs.get("is_traced", False) for each in call.call_args_list)
        counts.append((traced, call.call_count - traced))
    # One case in place of three. Each takes five calls, and up to two more if small nudges leave its loss as it is.
    assert counts[1][0] < counts[0][0] and counts[1][1] <= 7 < 15 <= counts[0][1] and meter["count"] == 2


def test_many_programs_give_one_warning_with_the_cure():
    step = jit(lambda x: x.sum())
    with pytest.warns(UserWarning, match="pad_to_multiple_of") as caught:
        for length in range(1, 12):
            step(torch.ones(length))
    assert [each.filename for each in caught] == [__file__]


def test_a_global_hook_and_a_setting_of_installed_code_are_followed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "tempering.py").write_text(
        "SETTINGS = {'scale': 1.0}\nclass Layer:\n    shift = 0.0\n"
        "    def __call__(self, x):\n        return x * SETTINGS['scale'] + self.shift\n"
    )
    monkeypatch.syspath_prepend(folder)
    library, identity = __import__("tempering"), nn.Identity()
    layer = library.Layer()
    step, one = jit(lambda x: layer(identity(x))), torch.ones(())
    assert step(one) == 1
    library.SETTINGS["scale"] = 2.0
    assert step(one) == 2
    library.Layer.shift = 1.0
    assert step(one) == 3
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 2):
        assert step(one) == 5


def test_what_the_step_does_not_name_costs_no_program():
    import transformers

    sizes = {"vocab_size": 8, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 4, "use_cache": False}

    class Learner:
        def __init__(self):
            self.model, self.history = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), []

        @jit
        def loss(self, ids):
            return self.model(ids, labels=ids).loss.item()

    learner = Learner()
    with reasons() as said:
        for _ in range(3):
            learner.history.append(learner.loss(torch.ones(1, 4, dtype=torch.int64)))
    assert len(said) == 1, said


@pytest.mark.parametrize("moment", ["in the runtime", "twice in the write-back", "twice after XLA's call"])
def test_ctrl_c_leaves_a_whole_step(moment, monkeypatch):
    def loop(wrap):
        model, optimizer, step_fn = parts(optimizer=torch.optim.Adam)
        step = wrap(step_fn)
        try:
            step(*batch(0))
        except KeyboardInterrupt:
            stopped.append(True)
        yield model.state_dict(), optimizer.state_dict()

    def press():
        signal.raise_signal(signal.SIGINT)

    stopped, assign = [], situation.Situation._assign
    runtime, call = Remote(press if moment == "in the runtime" else lambda: None), XlaExecutable.__call__
    if moment == "twice in the write-back":
        monkeypatch.setattr(situation.Situation, "_assign", lambda *args: press() or press() or assign(*args))
    elif moment == "twice after XLA's call":
        runtime = "xla"
        monkeypatch.setattr(XlaExecutable, "__call__", lambda *args: (call(*args), press(), press())[0])
    assert_sees_the_same(loop, programs=1, runtime=runtime)
    assert stopped == [True]


def test_a_faulty_runtime_is_caught_before_it_trains():
    model, optimizer, step_fn = parts(optimizer=torch.optim.Adam)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(trainhlo.VerificationError, match="verify=False"):
        trainhlo.jit(step_fn, runtime=chip(wrong={"tanh": 1.05}))(*batch(0))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_a_bad_first_batch_raises_what_eager_does():
    x, y = batch(0)
    with pytest.raises(IndexError):
        trainhlo.jit(parts()[2])(x, y + 2)


def test_memory_that_the_loop_comes_to_share_is_refused():
    model, _, step_fn = parts(nn.Linear(3, 8))
    step, (x, y) = jit(step_fn), batch(0)
    step(x, y)
    with pytest.raises(trainhlo.ArgumentError, match="share memory"):
        step(model.weight.detach(), y)


def test_a_replaced_model_is_let_go():
    step = jit(lambda step_fn, x, y: step_fn(x, y))
    models = []
    for _ in range(3):
        model, _, step_fn = parts(optimizer=torch.optim.Adam)
        step(step_fn, *batch(0))
        models.append(weakref.ref(model[0].weight))
    gc.collect()
    assert [each() is None for each in models] == [True, True, False]


def test_the_calls_so_far_are_a_job_that_goes_on_from_the_present_state():
    _, _, step_fn = parts(optimizer=torch.optim.Adam)

    @jit
    def train(index, x, y, *, mode):
        return step_fn(x * (1 + index) if mode == "scaled" else x, y)

    with pytest.raises(trainhlo.ExportError, match="not been called"):
        train.export()
    for i, mode in enumerate(["scaled", "scaled", "plain", "scaled"]):
        train(i, *batch(i), mode=mode)
    job = train.export()
    _, loss = job["train"].compile()(job.initial_state, 7, *batch(5), mode="scaled")
    assert len(job["train"].programs) == 2 and float(loss) == pytest.approx(train(7, *batch(5), mode="scaled").item())


def test_export_and_restore_take_objects_that_are_on_the_runtime():
    model, optimizer, step_fn = parts(optimizer=torch.optim.Adam)
    step = jit(step_fn)
    step(*batch(0))
    exported = trainhlo.export(step, batch(0))
    expected = step(*batch(1))
    trainhlo.restore(exported.initial_state, {"model": model, "optimizer": optimizer})
    assert step(*batch(1)) == expected
    assert float(exported.compile()(exported.initial_state, *batch(1))[1]) == pytest.approx(expected.item())


@pytest.mark.parametrize("options", [{"runtime": "nothing"}, {"runtime": "iree", "device": trainhlo.DataParallel()}])
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(trainhlo.ArgumentError, match="xla"):
        trainhlo.jit(abs, **options)
