"""The keys of `lowerings=`: one that matches no op in the step gives a warning."""

import warnings

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import trainhlo

aten = torch.ops.aten
X = torch.tensor([[1.0, 2.0]])


@pytest.mark.parametrize("key", [aten.cos, aten.linear.default, aten.mul.Scalar, aten.sin_], ids=str)
def test_a_key_that_matches_nothing_is_named_at_the_callers_line(key):
    def step_fn(x):
        return F.linear(x, x).sin_() * x

    with pytest.warns(UserWarning, match=rf"lowerings= has torch\.ops\.{key}, which matches no op") as caught:
        trainhlo.export(step_fn, (X,), lowerings={key: jnp.cos, aten.sin: jnp.sin}, reference=False)
    assert [warning.filename for warning in caught if "lowerings=" in str(warning.message)] == [__file__]


@pytest.mark.parametrize(
    ("step_fn", "key"),
    [
        (torch.exp, aten.exp),
        (torch.exp, aten.exp.default),
        (trainhlo.composite("my.exp")(lambda x: x.exp()), aten.exp),
        (torch.special.entr, aten.log),  # only inside its decomposition
    ],
)
def test_a_key_that_is_used_gives_no_warning(step_fn, key):
    used = []

    def lowering(x, *others, **options):
        used.append(key)
        return x

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "lowerings=")
        trainhlo.export(step_fn, (X,), lowerings={key: lowering}, reference=False)
    assert used
