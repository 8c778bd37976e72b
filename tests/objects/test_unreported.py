"""Tracing hides its own calls from the profile function, and none of the user's."""

import gc
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trainhlo
from trainhlo.capture.driver import capture
from trainhlo.objects.calls import profile_function, unreported
from trainhlo.objects.step import Step
from trainhlo.objects.variants import Variant


def test_a_hidden_call_is_not_heard_and_the_next_is(monkeypatch):
    monkeypatch.setattr(sys, "gettrace", lambda: None)  # as without coverage
    heard = []

    def hidden():
        raise KeyError

    def later():
        pass

    with profile_function(lambda frame, *_: heard.append(frame.f_code.co_name)):
        with pytest.raises(KeyError):
            unreported(hidden)
        later()
    assert "later" in heard and "hidden" not in heard


class Size:
    def __index__(self):
        return Size.named_by_user_code


class Scaled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        return Size.named_by_user_code and super().__torch_function__(*args, **kwargs)


Size.named_by_user_code = 2


def with_pack_hook(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: Size.named_by_user_code and saved, lambda saved: saved):
        return x.requires_grad_().sin()


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return Size.named_by_user_code and op(*args, **kwargs or {})


def with_mode(x):
    with Mode():
        return x.sin()


@pytest.mark.parametrize(
    "step_fn", [with_pack_hook, with_mode, lambda x: x[: Size()], lambda x: x.as_subclass(Scaled).sin()]
)
def test_the_users_code_under_a_torch_function_is_heard(step_fn):
    step = Step([Variant.of(step_fn, (torch.ones(4),), None)], None)
    step.run(lambda: capture(step))
    assert step.usage.names("named_by_user_code")


def test_the_collector_is_left_as_it_was():
    before = gc.isenabled(), gc.get_threshold()
    with pytest.raises(trainhlo.ExportError):
        trainhlo.export(lambda x: x[: int(x.sum())], (torch.ones(2),))
    assert (gc.isenabled(), gc.get_threshold()) == before
