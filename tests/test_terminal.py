"""What a person at a terminal expects: a line of progress there and nowhere else, and a Ctrl-C that does no harm."""

import io
import signal
import sys
import threading
import time
import types

import pytest
import torch
from harness import assert_same_state, seeded
from toy_jobs import Job, export_for, rows

import trainhlo
from trainhlo import progress
from trainhlo.objects.snapshot import Snapshot


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("place", ["terminal", "notebook", "pipe"])
def test_progress_shows_the_stage_where_someone_looks(place, monkeypatch):
    def note(*args, original=progress.note):
        original(*args)
        if (line := progress._line.get()) is not None:
            line.refresh()

    monkeypatch.setattr(sys, "stderr", stream := Terminal() if place == "terminal" else io.StringIO())
    if place == "notebook":
        shell = types.SimpleNamespace(kernel=object())
        monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(progress, "note", note)
    threads = set(threading.enumerate())
    job = export_for(Job(), "train:8 evaluate:6")
    trainhlo.verify(job)
    trainhlo.bisect(job["evaluate"], "xla")
    stages = ["export: tracing train", "export: comparing evaluate", "verify: compiling train", "bisect: running"]
    assert [stage in stream.getvalue() for stage in stages] == [place != "pipe"] * 4
    assert set(threading.enumerate()) <= threads


def test_a_line_appears_by_itself_once_a_stage_takes_long(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal())
    monkeypatch.setattr(progress, "DELAY", 3600)
    with progress.shown("quick"):
        progress.note("working")
    assert not stream.getvalue()
    monkeypatch.setattr(progress, "DELAY", 0.01)
    with progress.shown("slow"):
        progress.note("compiling")
        for _ in range(3000):
            time.sleep(0.01 * ("compiling" not in stream.getvalue()))
    assert "slow: compiling" in stream.getvalue() and stream.getvalue().endswith("\r")


def assert_interrupted_and_untouched(ours):
    eager, generator = seeded(Job), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        export_for(ours, "train:8 evaluate:6")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same_state(ours.objects, eager.objects, rtol=0, atol=0)
    assert ours.model.training and all(each.grad is None for each in ours.model.parameters())
    assert torch.get_rng_state().equal(generator) and torch.is_grad_enabled()
    assert Job.train(ours, *rows(8)) == eager.train(*rows(8))


@pytest.fixture(autouse=True)
def usual_handler():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process ignores the signal
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.parametrize("when", ["traced", "eager"])
def test_ctrl_c_in_the_step_leaves_the_model_as_it_was(when):
    class Interrupted(Job):
        def train(self, x, y):
            loss = super().train(x, y)
            if (type(loss) is torch.Tensor) == (when == "eager"):
                signal.raise_signal(signal.SIGINT)
            return loss

    assert_interrupted_and_untouched(seeded(Interrupted))


def test_ctrl_c_waits_while_the_model_is_put_back(monkeypatch):
    def leave(self, *error, original=Snapshot.__exit__):
        if self._values:  # after the eager calls
            signal.raise_signal(signal.SIGINT)
        original(self, *error)

    monkeypatch.setattr(Snapshot, "__exit__", leave)
    assert_interrupted_and_untouched(seeded(Job))
