"""Runs a whole loop twice, as it is and with its step under `jit`, and compares all that the loop sees."""

import contextlib
import functools
import logging

import numpy as np
import torch
import torch.nn.functional as F
from loops import network
from torch.utils import _pytree as pytree

import trainhlo


def batch(index, rows=8):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(rows, 3, generator=generator), torch.randint(2, (rows,), generator=generator)


def parts(model=None, optimizer=torch.optim.SGD, **settings):
    """A model, its optimizer and their usual step."""
    model = model or network()
    optimizer = optimizer(model.parameters(), **{"lr": 0.05} | settings)

    def step_fn(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step_fn


@contextlib.contextmanager
def reasons():
    """Collect why `jit` makes each new program."""
    logger, handler, said = logging.getLogger("trainhlo"), logging.Handler(), []
    handler.emit = lambda record: said.extend(
        record.getMessage().split(", since ", 1)[1:] * record.msg.startswith("a new")
    )
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(level or logging.INFO, logging.INFO))
    try:
        yield said
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _frozen(seen):
    leaves, layout = pytree.tree_flatten(seen)
    return layout, [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]


def observed(loop, wrap):
    torch.manual_seed(0)
    return [_frozen(seen) for seen in loop(wrap)]


def assert_sees_the_same(loop, programs, tolerance=1e-4, **options):
    """`loop(wrap)` yields what it sees. The tests trust the traced step to eager here, so `jit` need not check it."""
    expected = observed(loop, lambda step_fn: step_fn)
    with reasons() as said:
        got = observed(loop, functools.partial(trainhlo.jit, **{"reference": False} | options))
    assert expected
    for number, ((layout, leaves), (expected_layout, expected_leaves)) in enumerate(zip(got, expected, strict=True)):
        assert layout == expected_layout, number
        for leaf, wanted in zip(leaves, expected_leaves, strict=True):
            if torch.is_tensor(wanted) or isinstance(wanted, (float, np.floating)):
                assert torch.is_tensor(leaf) == torch.is_tensor(wanted), (number, leaf, wanted)
                torch.testing.assert_close(leaf, wanted, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
            else:
                assert leaf == wanted, number
    assert len(said) == programs, said
