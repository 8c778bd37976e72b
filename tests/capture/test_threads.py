"""A traced number does not get to another thread, and does no harm to one that finds it."""

import queue
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import trainhlo

X = torch.ones(3)


@pytest.mark.parametrize("item", [lambda x: "a step", lambda x: {"loss": x.sum().item()}])
def test_a_writers_queue_gets_nothing(item):
    """TensorBoard's writer is such a queue and its thread."""
    events = queue.Queue()
    with pytest.raises(trainhlo.ExportError, match=r"hands something to another thread \(events\).\n.* in your loop"):
        trainhlo.export(lambda x: events.put(item(x)) or x, (X,))
    assert events.empty() and events.unfinished_tasks == 0


def by_argument(work, number):
    threading.Thread(target=work, args=([number],)).start()


def by_closure(work, number):
    threading.Timer(0, lambda: work(number)).start()


def by_pool(work, number):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work, number)


@pytest.mark.parametrize("hand_over", [by_argument, by_closure, by_pool])
def test_a_new_thread_gets_no_traced_number(hand_over):
    received = []
    with pytest.raises(trainhlo.ExportError, match="hands another thread a number"):
        trainhlo.export(lambda x: hand_over(received.append, x.sum().item()) or x, (X,))
    assert not received


def test_a_helper_that_finds_one_cannot_freeze_it():
    def step(x):
        shared = types.SimpleNamespace(loss=x.sum().item())
        (helper := threading.Thread(target=lambda: setattr(shared, "factor", 1 / shared.loss))).start()
        helper.join()
        return x * shared.factor

    with pytest.raises(trainhlo.ExportError, match="hands another thread a number"):
        trainhlo.export(step, (X,), reference=False)


def test_a_monitor_sees_plain_behaviour():
    stats, lines, is_done = types.SimpleNamespace(steps=0, loss=0.0), set(), threading.Event()
    looked = threading.Lock()

    def monitor():
        while not is_done.wait(0.001):
            with looked:
                steps, loss = stats.steps, stats.loss
                lines.add(f"{loss / max(steps, 1):.1f} {int(steps) > -1} {np.isfinite(loss)} {steps * 0.0}")

    def step(x):
        stats.steps += 1
        stats.loss += x.sum().item()
        time.sleep(0.05)
        return x * stats.steps

    (thread := threading.Thread(target=monitor, daemon=True)).start()
    exported = trainhlo.export(step, (X,), reference=False)
    assert thread.is_alive() and "3.0 True True 0.0" in lines
    is_done.set()
    assert exported.compile()(exported.initial_state | {"stats.steps": 4}, X)[1][0] == 5
