"""Whose code a line is, and how a refusal is raised."""

import contextlib
import inspect
import json
import threading

import numpy as np
import pytest
import torch

import trainhlo
from trainhlo.aten import graph, source
from trainhlo.aten.source import Line, RefusalScope, refuse


def test_files_are_told_apart_at_any_depth_of_the_library():
    modules = (trainhlo, graph, source, torch.nn, np, json)
    assert {source.written_by(module.__file__) for module in modules} == {"framework"}
    assert (source.written_by(pytest.__file__), source.written_by(__file__)) == ("package", "user")


def test_a_refusal_names_the_running_line():
    def step():
        refuse("it is wrong", "Do this.")

    with pytest.raises(trainhlo.ExportError) as caught, RefusalScope():
        step()
    assert str(caught.value).startswith(f"{__file__}:{inspect.getsourcelines(step)[1] + 1}: it is wrong.\nDo this.\n")


def test_a_refusal_outside_the_step_names_its_definition():
    with pytest.raises(trainhlo.ExportError, match=r"^mine\.py:7: late"), RefusalScope([Line("mine.py", 7, "step")]):
        refuse("late", "Do this.")


def swallow_a_refusal():
    with contextlib.suppress(Exception):
        refuse("the first cause", "Do this.")


@pytest.mark.parametrize("afterwards", [lambda: None, lambda: 1 / 0, lambda: refuse("a later cause", "Do that.")])
def test_a_refusal_that_the_step_catches_is_raised_all_the_same(afterwards):
    with pytest.raises(trainhlo.ExportError, match="the first cause"), RefusalScope():
        swallow_a_refusal()
        afterwards()


def test_a_refusal_in_a_thread_of_the_step_is_not_lost():
    with pytest.raises(trainhlo.ExportError, match="the first cause"), RefusalScope():
        thread = threading.Thread(target=swallow_a_refusal)
        thread.start()
        thread.join()


def test_an_interrupt_is_not_turned_into_a_refusal():
    with pytest.raises(KeyboardInterrupt), RefusalScope():
        swallow_a_refusal()
        raise KeyboardInterrupt
