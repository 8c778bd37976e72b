"""State in places that are easy to miss becomes state or a refusal, and is as it was after the export."""

import csv
import hashlib
import importlib
import itertools
import logging
import mmap
import sys
import threading
import types

import numpy as np
import pytest
import torch
from loops import Loop, Loops, assert_follows_eager, assert_is_refused, counted, network, normal, shifted

import trainhlo
from trainhlo.objects import opaque

loop = Loops()
COUNTER = """
class Counter:
    def __init__(self):
        self.calls = 0

    def shift(self, _):
        self.calls += 1
        return 2.0 * (self.calls > 4)
"""


@loop
def class_from_exec():
    exec(COUNTER, namespace := {})
    return shifted(namespace["Counter"]().shift)


@loop
def class_in_a_module_named_like_numpy():
    exec(COUNTER, namespace := {"__name__": "numpy_utils"})
    return shifted(namespace["Counter"]().shift)


@loop
def object_past_the_ten_thousandth_item():
    exec(COUNTER, namespace := {})
    items = [*range(12_000), namespace["Counter"]()]
    return shifted(lambda x: items[-1].shift(x))


@loop
def flag_that_is_named_training():
    phase = types.SimpleNamespace(training=True)

    def shift(_):
        phase.training = not phase.training
        return 2.0 if phase.training else 0.0

    return shifted(shift)


@loop
def generator_that_has_ended_or_is_not_used():
    ended, unused = (item for item in ()), types.SimpleNamespace(items=itertools.count())
    list(ended)
    return shifted(lambda _: sum(ended) + bool(unused))


def counting_on(get):
    get().calls = 0

    def shift(_):
        get().calls += 1
        return 2.0 * (get().calls > 4)

    return shifted(shift)


@loop
def counter_on_a_logger():
    logger = logging.Logger("steps")
    return counting_on(lambda: logger)


@loop
def counter_on_a_module_that_was_not_imported():
    settings = types.ModuleType("settings")
    return counting_on(lambda: settings)


@loop
def counter_on_a_module_in_an_attribute():
    run = types.SimpleNamespace(settings=sys.modules[__name__])
    run.settings.held_calls = 0

    def shift(_):
        run.settings.held_calls += 1
        return 2.0 * (run.settings.held_calls > 4)

    return shifted(shift)


@loop
def counter_that_is_named_by_a_string():
    globals()["named_calls"] = 0

    def shift(_):
        globals()["named_calls"] += 1
        return 2.0 * (globals()["named_calls"] > 4)

    return shifted(shift)


@pytest.mark.parametrize("beside_a_thread", [False, True])
@pytest.mark.parametrize(("make", "options"), loop.cases())
def test_follows_eager(make, options, beside_a_thread):
    timer = threading.Timer(600, int)
    timer.start() if beside_a_thread else None
    try:
        assert_follows_eager(make, **options)
    finally:
        timer.cancel()


def counting_in(make_holder, key):
    def make():
        holder = make_holder()

        def shift(_):
            holder[key] += 1
            return 2.0 if holder[key] > 4 else 0.0

        return shifted(shift)

    return make


def advancing(make_iterator, take=next):
    def make():
        values = make_iterator([0.0] * 4 + [2.0] * 60)
        return shifted(lambda _: take(values))

    return make


def object_in_a_set():
    exec(COUNTER, namespace := {})
    members = {namespace["Counter"]()}
    return shifted(lambda x: sum(member.shift(x) for member in members))


def slice_that_widens_on_the_else_side():
    run = {"columns": slice(0, 1)}

    def shift(n):
        width = len([1, 2, 3][run["columns"]])
        if n < 4:
            pass
        else:
            run["columns"] = slice(0, 3)
        return width

    return counted(shift)


def hash_that_is_updated():
    digest = hashlib.sha256()
    return shifted(lambda _: (digest.update(b"x"), digest.digest()[0] / 256)[1])


def iterator_as_a_default():
    return shifted(lambda _, values=itertools.cycle([0.0] * 4 + [2.0]): next(values))  # noqa: B008


REFUSED = {
    "a long list": (counting_in(lambda: [0] * 12_000, 11_000), "holder changes"),
    "a long dict": (counting_in(lambda: dict.fromkeys(range(12_000), 0), 11_000), "holder changes"),
    "a large array": (counting_in(lambda: np.zeros(2**23 + 1), 12_345), "holder changes"),
    "a memoryview": (counting_in(lambda: memoryview(bytearray(4)), 1), "holder changes"),
    "mapped memory": (counting_in(lambda: mmap.mmap(-1, 4), 1), "holder changes"),
    "a generator": (advancing(lambda values: (value for value in values)), "advances an iterator"),
    "a slice of an iterator": (advancing(iter, lambda x: sum(itertools.islice(x, 1))), "advances an iterator"),
    "a bound __next__": (advancing(lambda values: iter(values).__next__, lambda take: take()), "advances an iterator"),
    "a file": (advancing(lambda _: open(__file__), lambda file: len(next(file)) / 80), "advances an iterator"),  # noqa: SIM115
    "a table": (advancing(lambda x: csv.DictReader(map(str, x)), lambda x: float(next(x)["0.0"])), "an iterator"),
    "a default": (iterator_as_a_default, "advances an iterator"),
    "a set": (object_in_a_set, "calls changes"),
    "a slice": (slice_that_widens_on_the_else_side, r"run\.columns\.stop"),
    "an object in C": (hash_that_is_updated, "digest.update, which is written in C"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(name):
    assert_is_refused(*REFUSED[name])


def test_a_method_that_pybind11_has_bound_is_refused(monkeypatch):
    monkeypatch.setattr(opaque, "_HARMLESS", opaque._HARMLESS - {"torch"})  # for want of another such library
    store = torch.distributed.HashStore()
    with pytest.raises(trainhlo.ExportError, match=r"store\.add, which is written in C"):
        shifted(lambda _: store.add("calls", 1)).export(reference=False)
    assert store.add("calls", 0) == 0


def test_a_refusal_blames_the_line_that_changes_this_value_and_not_its_neighbour():
    run = {"calls": 0, "phase": "a"}

    def shift(_):
        run["calls"] += 1
        run["phase"] += "a"
        return len(run["phase"]) + run["calls"]

    with pytest.raises(
        trainhlo.ExportError, match=rf":{shift.__code__.co_firstlineno + 2}: the Python value run\.phase"
    ):
        shifted(shift).export(reference=False)


LIBRARY = """
import itertools, time, torch
CALLS, SPIKED, CACHE, TOTAL, VALUES = 0, False, {}, torch.zeros(()), itertools.cycle([0.0] * 4 + [2.0])

def in_a_global(x):
    global CALLS
    CALLS += 1
    return 2.0 if CALLS > 4 else 0.0

def under_a_branch(x):
    global SPIKED
    if x[0, 0] > 0.5:
        SPIKED = True
    return 2.0 if SPIKED is True else 0.0

def in_a_tensor(x):
    return TOTAL.add_(x.mean())

def with_a_cache(x):
    return CACHE.setdefault("ramp", torch.arange(2.0))

class Meter:
    calls = 0
    def __call__(self, x):
        type(self).calls += 1
        return 2.0 if self.calls > 4 else 0.0

def scaling(factor):
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    return lambda x: factor * model(x[:, :1])

SCALINGS = scaling(1), scaling(2)
in_two_namesakes = lambda x: sum(scale(x) for scale in SCALINGS)
in_a_class = Meter()
in_an_iterator = lambda x: next(VALUES)
by_the_clock = lambda x: 2.0 * (time.time() < 0)
"""


@pytest.fixture(params=["project", "site-packages"])
def library(request, tmp_path, monkeypatch):
    """Gives a fresh import of one file, which lies in a project or is installed."""
    (folder := tmp_path / request.param).mkdir()
    (folder / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)

    def fresh():
        sys.modules.pop("some_library", None)
        return importlib.import_module("some_library")

    return fresh


@pytest.mark.parametrize("name", ["in_a_global", "under_a_branch", "in_a_tensor", "with_a_cache", "in_a_class"])
def test_state_counts_wherever_its_file_lies(library, name):
    assert_follows_eager(lambda: shifted(getattr(library(), name)), reference=True)


@pytest.mark.parametrize("library", ["site-packages"], indirect=True)
def test_a_librarys_modules_need_no_names_from_the_user(library):
    setup = shifted(library().in_two_namesakes)
    exported = trainhlo.export(setup.step, setup.batch(0))
    assert {"model.0.weight", "model_.weight", "model__.weight"} <= set(exported.initial_state)


def test_a_global_of_another_module_counts_wherever_that_lies(library):
    def make():
        module = library()

        def shift(_):
            module.CALLS += 1
            return 2.0 if module.CALLS > 4 else 0.0

        return shifted(shift)

    assert_follows_eager(make)


@pytest.mark.parametrize(("name", "cause"), [("in_an_iterator", "advances an iterator"), ("by_the_clock", "clock")])
def test_a_refusal_comes_wherever_the_file_lies(library, name, cause):
    assert_is_refused(lambda: shifted(getattr(library(), name)), cause)


class Counting(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("count", torch.tensor(0)).add_(1)
        super().step()


def test_restore_gives_a_scalar_tensor_back_as_a_tensor():
    def make():
        model, meter = network(), types.SimpleNamespace(count=None, plain=0)
        optimizer = Counting(model.parameters(), 0.1)

        def update(_):
            optimizer.step()
            meter.count, meter.plain = torch.tensor(1) if meter.count is None else meter.count + 1, meter.plain + 1

        return Loop(model, None, optimizer, update, others={"meter": meter})

    exported, fresh = make().export(), make()
    trainhlo.restore(exported.compile()(exported.initial_state, *normal(0))[0], fresh.objects)
    meter, slot = fresh.objects["meter"], fresh.optimizer.state[fresh.model[0].bias]["count"]
    assert [(type(each), int(each)) for each in (meter.count, slot, meter.plain)] == [(torch.Tensor, 1)] * 2 + [
        (int, 1)
    ]
