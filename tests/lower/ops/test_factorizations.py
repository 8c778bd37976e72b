"""Cholesky and LU factorizations, and the distributions built on them, forward and gradient, against eager."""

import numpy as np
import pytest
import torch
from against_eager import Call, mismatches
from torch import linalg
from torch.distributions import MultivariateNormal, kl_divergence

import trainhlo


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def positive_definite(*shape):
    root = torch.randn(shape)
    return (root @ root.mT + torch.eye(shape[-1])).requires_grad_()


def normal_terms(mean, covariance, precision, root, y):
    p, q = MultivariateNormal(mean, covariance), MultivariateNormal(-mean, precision_matrix=precision)
    r = MultivariateNormal(y, scale_tril=root.tril() + 4 * torch.eye(3))
    return p.log_prob(y), q.entropy(), kl_divergence(q, r), r.precision_matrix


def test_multivariate_normal():
    torch.manual_seed(0)
    args = floats(2, 3), positive_definite(2, 3, 3), positive_definite(3, 3), floats(3, 3), floats(4, 1, 3)
    assert mismatches([Call(normal_terms, args)]) == []


def test_cholesky_reads_one_triangle_and_its_solves_broadcast():
    torch.manual_seed(0)
    a = positive_definite(2, 4, 4).detach()
    factor = linalg.cholesky(a, upper=True).requires_grad_()
    calls = [
        Call(linalg.cholesky_ex, (a.triu().requires_grad_(),), {"upper": True}),
        Call(torch.cholesky_solve, (floats(4, 2), factor), {"upper": True}),
        Call(torch.cholesky_inverse, (factor,), {"upper": True}),
    ]
    assert mismatches(calls) == []


def test_gradients_through_lu_are_right_for_either_layout():
    torch.manual_seed(0)
    calls = [
        Call(lambda a: (linalg.slogdet(a), linalg.slogdet(a.mT), linalg.det(a), linalg.det(a.mT)), (floats(2, 3, 3),)),
        Call(lambda a, b: (linalg.solve(a, b[0]), linalg.solve(a.mT, b, left=False)), (floats(3, 3), floats(2, 3))),
        Call(linalg.inv, (torch.tensor([[0.0, 2.0], [1.0, 3.0]], requires_grad=True),)),
        Call(linalg.lu, (floats(4, 3),)),
    ]
    assert mismatches(calls) == []


@pytest.mark.parametrize("runtime", ["xla", pytest.param("iree", marks=pytest.mark.sweep)])
def test_a_matrix_on_which_pytorch_raises_gives_nan_and_spares_the_rest_of_its_batch(runtime):
    def step_fn(a):
        return linalg.cholesky(a), linalg.cholesky_ex(a).info, linalg.inv(a), linalg.solve(a, a[0])

    good, indefinite, singular = [[4.0, 1.0], [1.0, 3.0]], [[-1.0, 0.0], [0.0, 1.0]], [[1.0, 0.0], [0.0, 0.0]]
    example = torch.tensor([good] * 3)
    step = trainhlo.export(step_fn, (example,), reference=False, validate=False).compile(runtime)
    factor, info, inverse, solution = map(np.asarray, step({}, torch.tensor([good, indefinite, singular]))[1])
    assert info.tolist() == [0, 1, 2]
    assert np.isnan(factor[1:]).all() and np.isnan(inverse[2]).all() and np.isnan(solution[2]).all()
    np.testing.assert_allclose(factor[0], np.linalg.cholesky(good), rtol=1e-6)
    np.testing.assert_allclose(inverse[:2], np.linalg.inv([good, indefinite]), rtol=1e-6)
