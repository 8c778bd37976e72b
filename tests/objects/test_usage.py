"""An export leaves other threads, and data that the step does not use, alone."""

import collections
import datetime
import importlib
import math
import pickle
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import descend, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainhlo
from trainhlo.objects import usage
from trainhlo.objects.step import Step
from trainhlo.objects.variants import Variant

BATCH = torch.ones(8, 3), torch.ones(8, 2)


class Trainer:
    def __init__(self, during=lambda: None, **attributes):
        self.model = nn.Sequential(*mlp(), nn.Dropout(0.5))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.during = during
        vars(self).update(attributes)

    def step_fn(self, x, y):
        self.during()
        return descend(lambda x: checkpoint(self.model, x, use_reentrant=False), self.optimizer, x, y)


@pytest.fixture
def in_step():
    """`in_step(work)` gives a function that has another thread do `work` at once, through locks that nobody watches."""
    asked, answered, jobs = threading.Lock(), threading.Lock(), []
    asked.acquire(), answered.acquire()

    def serve():
        while asked.acquire() and jobs:
            jobs[0]()
            answered.release()

    def start(work):
        jobs.append(work)
        thread.start()
        return lambda: (asked.release(), answered.acquire(timeout=60))

    thread = threading.Thread(target=serve, daemon=True)
    yield start
    jobs.clear()
    asked.release()
    thread.join()


def test_what_another_thread_does_meanwhile_stays_done(in_step):
    drawn = []

    def prefetch():
        drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))
        trainer.waiting.put(len(drawn))
        trainer.buffer.append(len(drawn))
        trainer.by_number[len(drawn)] = trainer.loaded = len(drawn)

    trainer = Trainer(in_step(prefetch), waiting=queue.Queue(), buffer=collections.deque(), by_number={}, loaded=0)
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    exported = trainhlo.export(trainer.step_fn, BATCH)
    counts = list(range(1, len(drawn) + 1))
    assert list(trainer.waiting.queue) == list(trainer.buffer) == list(trainer.by_number) == counts
    assert trainer.loaded == len(drawn) > 10
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    assert drawn == [(torch.rand(()).item(), random.random(), np.random.rand()) for _ in counts]
    trainhlo.verify(exported)


def test_the_steps_own_changes_are_still_noticed_and_undone_beside_another_thread(in_step):
    class Counting(Trainer):
        def step_fn(self, x, y):
            self.calls += 1
            setattr(self, f"{self.task}_calls", self.calls)
            return super().step_fn(x, y)

    trainer = Counting(in_step(lambda: None), calls=0, task="main")
    assert "calls" in trainhlo.export(trainer.step_fn, BATCH).initial_state
    assert trainer.calls == 0 and not hasattr(trainer, "main_calls")


def test_other_threads_see_no_patch_and_none_is_left(in_step, tmp_path, monkeypatch):
    def originals():
        return math.sqrt, time.time, datetime.datetime, torch.Tensor.as_subclass, threading.Thread.start

    def look():
        now = datetime.datetime.now()
        seen.append((originals(), pickle.loads(pickle.dumps(now)) == now, max(low, high) is high))

    (tmp_path / "imported_late.py").write_text("from math import sqrt\nfrom datetime import datetime\n")
    monkeypatch.syspath_prepend(tmp_path)
    before, seen, (low, high), ask = originals(), [], (torch.tensor(0.0), torch.tensor(1.0)), in_step(look)
    trainhlo.export(Trainer(lambda: (importlib.import_module("imported_late"), ask())).step_fn, BATCH, reference=False)
    assert seen == [(before, True, True)] * 2 and originals() == before and type(math) is type(pytest)
    late = importlib.import_module("imported_late")
    assert late.sqrt is math.sqrt and late.datetime is datetime.datetime


def test_two_threads_export_at_once():
    trainers = [Trainer() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda trainer: trainhlo.export(trainer.step_fn, BATCH), trainers)
    for exported in others:
        assert exported.module == first.module
        trainhlo.verify(exported)


def test_a_data_set_is_walked_only_if_the_step_uses_it():
    rows = [{"ids": list(range(64))} for _ in range(2000)]
    steps = [Step([Variant.of(Trainer(**data).step_fn, BATCH, None)], None) for data in ({}, {"rows": rows})]
    sizes = [len(step.run(step.walk).places) for step in steps]
    assert sizes[1] == sizes[0] + 1

    class Reader(Trainer):
        def step_fn(self, x, y):
            self.rows[0][0] += 1
            return super().step_fn(x, y)

    reader = Reader(rows=[[0] for _ in range(2000)])
    assert "rows.0.0" in trainhlo.export(reader.step_fn, BATCH).initial_state
    assert reader.rows[0] == [0]


def test_a_step_that_rewinds_the_generator_itself_gets_the_same_draws_beside_another_thread(in_step):
    def step(x):
        start = torch.default_generator.get_state()
        first = torch.rand_like(x)
        torch.default_generator.set_state(start)
        return first - torch.rand_like(x)

    in_step(lambda: None)
    assert usage.other_threads()
    exported = trainhlo.export(step, BATCH[:1])
    assert not np.any(exported.compile()(exported.initial_state, BATCH[0])[1])
