"""Under `validate=False`, an index that is out of range gives NaN: the program never wraps or clamps it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import trainhlo


def gradient(loss_fn):
    def function(x, index):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss_fn(x, index).sum(), x)[0]

    return function


def bag(mode):
    return lambda x, index: F.embedding_bag(index[None], x, mode=mode)


def ctc(x, index):
    return F.ctc_loss(x.repeat(3, 1)[:, None].log_softmax(-1), index[None], [9], [3], blank=2)


# Each takes a 3 x 3 matrix and three indices.
COUNT_FROM_THE_END = {
    "index": lambda x, index: x[index],
    "index on two axes": lambda x, index: x[index.new_zeros(3), index],
    "index_put": lambda x, index: x.index_put((index,), x, accumulate=True),
    "index_fill": lambda x, index: x.index_fill(0, index, 1.0),
    "index gradient": gradient(lambda x, index: x[index]),
}
NEVER_NEGATIVE = {
    "embedding": lambda x, index: F.embedding(index, x),
    "embedding gradient": gradient(lambda x, index: F.embedding(index, x)),
    "embedding_bag sum": bag("sum"),
    "embedding_bag max": bag("max"),
    "embedding_bag gradient": gradient(bag("mean")),
    "embedding_bag max gradient": gradient(bag("max")),
    "index_select": lambda x, index: x.index_select(1, index),
    "index_add": lambda x, index: x.index_add(0, index, x),
    "gather": lambda x, index: x.gather(1, index[:, None]),
    "scatter": lambda x, index: x.scatter(1, index[:, None], 1.0),
    "scatter_reduce": lambda x, index: x.scatter_reduce(1, index[:, None], x, "amax"),
    "cross_entropy": F.cross_entropy,
    "cross_entropy with smoothing": lambda x, index: F.cross_entropy(x, index, x[0].abs(), label_smoothing=0.1),
    "cross_entropy gradient": gradient(F.cross_entropy),
    "multi_margin_loss": F.multi_margin_loss,
    "multi_margin_loss gradient": gradient(F.multi_margin_loss),
    "ctc_loss": ctc,
    "ctc_loss gradient": gradient(ctc),
}
FUNCTIONS = COUNT_FROM_THE_END | NEVER_NEGATIVE
MATRIX = torch.arange(9.0).reshape(3, 3).sin()


@pytest.fixture(scope="module")
def run():
    def everything(x, index):
        integers = x.long()
        results = {name: function(x, index) for name, function in FUNCTIONS.items()}
        results["one_hot"] = F.one_hot(index, 3)
        return results | {"integers read": integers[index], "integers written": integers.index_fill(0, index, 1)}

    exported = trainhlo.export(everything, (MATRIX, torch.tensor([0, 1, 0])), reference=False, validate=False)
    step = exported.compile()
    return lambda *index: {name: np.asarray(x) for name, x in step({}, MATRIX, torch.tensor(index))[1].items()}


def with_nan(results):
    return {name for name in FUNCTIONS if np.isnan(results[name]).any()}


def test_good_indices_match_eager(run):
    results = run(1, 0, 1)
    for name, function in FUNCTIONS.items():
        np.testing.assert_allclose(results[name], function(MATRIX, torch.tensor([1, 0, 1])), 1e-5, 1e-6, err_msg=name)


@pytest.mark.parametrize("bad", [3, -4, 2**32, -(2**32)])
def test_an_index_out_of_range_gives_nan(run, bad):
    assert with_nan(run(0, bad, 1)) == set(FUNCTIONS)


def test_a_negative_index_counts_from_the_end_only_where_pytorch_does(run):
    assert with_nan(run(0, -1, 1)) == set(NEVER_NEGATIVE)


def test_a_read_spoils_only_its_own_elements_and_a_write_spoils_all(run):
    results = run(0, 3, 1)
    assert np.isnan(results["embedding"]).all(1).tolist() == [False, True, False]
    assert np.isnan(results["index_add"]).all()


def test_integers_become_the_lowest_value(run):
    results, lowest = run(0, 3, 1), np.iinfo(np.int64).min
    assert (results["integers read"] == lowest).all(1).tolist() == [False, True, False]
    assert (results["integers written"] == lowest).all()
    assert results["one_hot"].tolist() == [[1, 0, 0], [lowest] * 3, [0, 1, 0]]


def test_other_values_that_pytorch_rejects():
    def results(x, n):
        return (
            F.gaussian_nll_loss(torch.zeros(2), torch.ones(2), x, reduction="none"),
            F.binary_cross_entropy(x, torch.ones(2), reduction="none"),
            gradient(F.multilabel_margin_loss)(x[:, None], 1 - n[:, None]),
            torch.div(7, n, rounding_mode="trunc"),
            torch.fmod(torch.tensor(7), n),
        )

    step = trainhlo.export(results, (torch.ones(2), torch.tensor([1, 1])), reference=False, validate=False).compile()
    _, got = step({}, torch.tensor([1.0, -1.0]), torch.tensor([1, 0]))
    np.testing.assert_array_equal(list(map(np.ravel, got)), [[0.5, np.nan], [0, np.nan], [0, np.nan], [7, -1], [0, 7]])
