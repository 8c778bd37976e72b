"""An op is recognised by what it is. A custom op whose name resembles one of PyTorch's is an op like any other."""

import pytest
import torch

import trainhlo

X = torch.tensor([1.0, 2.0])


def tripling(name, tags=()):
    """The op `lookalike::<name>`, which computes `3 * x * alpha`."""
    torch.library.define(f"lookalike::{name}", "(Tensor x, *, Tensor alpha) -> Tensor", tags=tags)
    torch.library.impl(f"lookalike::{name}", "cpu", lambda x, alpha: 3 * x * alpha)
    torch.library.register_fake(f"lookalike::{name}", lambda x, alpha: torch.empty_like(x))
    return getattr(torch.ops.lookalike, name)


@pytest.mark.parametrize(
    "name", ["sparsemax", "to_sparse", "add", "clamp", "_foreach_add", "upsample_nearest2d", "index"]
)
def test_a_custom_op_gets_its_own_lowering(name):
    op = tripling(name)
    exported = trainhlo.export(lambda x: op(x, alpha=x.sum()), (X,), lowerings={op: lambda x, alpha: 3 * x * alpha})
    assert exported.compile()({}, X)[1].tolist() == [9, 18]


@pytest.mark.parametrize("name", ["rand", "normal", "my_scaled_dot_product_attention"])
def test_a_custom_random_op_is_not_taken_for_pytorchs(name):
    op = tripling(name, [torch.Tag.nondeterministic_seeded])
    with pytest.raises(trainhlo.ExportError, match=rf"random op lookalike\.{name}\.default has no counterpart"):
        trainhlo.export(lambda x: op(x, alpha=x), (X,), lowerings={op: lambda x, alpha: x})


@pytest.mark.parametrize(
    "make_sparse",
    [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda x: torch.sparse_coo_tensor(x.long(), x[0], (9,))],
)
def test_an_op_that_makes_a_sparse_tensor_is_refused(make_sparse):
    with pytest.raises(trainhlo.ExportError, match="uses sparse tensors"):
        trainhlo.export(lambda x: make_sparse(x).to_dense(), (X[None],))
