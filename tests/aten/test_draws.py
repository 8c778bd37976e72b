import jax.extend.random
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, descend, seeded, supervised
from scipy import stats
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import trainhlo
from trainhlo.aten.randomness import gamma
from trainhlo.aten.randomness.threefry import draw_key, first_rng, threefry, uniform

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0.0, 2.0, 5.0])
DRAWS = {
    "rand": lambda x: torch.rand_like(x),
    "rand in bfloat16": lambda x: torch.rand(COUNT, dtype=torch.bfloat16).float(),
    "randn": lambda x: torch.randn(COUNT),
    "normal": lambda x: torch.normal(x + 2, 3.0),
    "uniform": lambda x: x.clone().uniform_(-2, 3),
    "bernoulli": lambda x: torch.bernoulli(x + 0.2),
    "dropout": lambda x: F.dropout(x + 1, 0.3),
    "native dropout": lambda x: torch.native_dropout(x + 1, 0.3, True)[0],
    "alpha dropout": lambda x: F.alpha_dropout(x + 1, 0.3, True).round(decimals=3),
    "exponential": lambda x: x.clone().exponential_(2),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "log normal": lambda x: x.clone().log_normal_(0.5, 0.3),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "randint": lambda x: torch.randint(-3, 7, (COUNT,)),
    "wide randint": lambda x: torch.randint_like(x, 2**40, dtype=torch.int64),
    "randperm": lambda x: torch.randperm(COUNT).diff(),
    "multinomial": lambda x: torch.multinomial(WEIGHTS, COUNT, True),
    "multinomial without replacement": lambda x: torch.multinomial(WEIGHTS.expand(COUNT, 4), 2)[:, 1],
    "rrelu": lambda x: F.rrelu(x - 1, training=True),
    "gumbel": lambda x: F.gumbel_softmax(x.view(-1, 2))[:, 0],
}


def test_threefry_is_the_published_function():
    key, counts = np.array([0x13198A2E, 0x03707344], np.uint32), np.arange(8, dtype=np.uint32) * 0x1234567
    np.testing.assert_array_equal(
        np.concatenate(threefry(key, counts[:4], counts[4:])), jax.extend.random.threefry_2x32(key, counts)
    )


@pytest.mark.parametrize("name", DRAWS)
def test_distribution_is_pytorchs(name):
    x = torch.zeros(COUNT)
    exported = trainhlo.export(DRAWS[name], (x,))
    got, want = np.asarray(exported.compile()(exported.initial_state, x)[1]), seeded(lambda: DRAWS[name](x)).numpy()
    assert got.dtype == want.dtype
    assert stats.ks_2samp(got.astype(np.float64).round(4), want.astype(np.float64).round(4)).pvalue > 1e-3
    trainhlo.verify(exported)


def test_gamma_draws_and_their_kin_follow_their_distributions():
    def step_fn(alpha):
        each = alpha.unsqueeze(1).expand(-1, COUNT)
        return (
            distributions.Chi2(2 * each).sample(),
            distributions.Beta(each, 2.0).sample(),
            distributions.StudentT(each + 1).sample(),
        )

    alpha = torch.tensor([0.1, 0.2, 0.9, 1.0, 3.0, 500.0])
    exported = trainhlo.export(step_fn, (alpha,), reference=False, validate=False)
    step = exported.compile()
    draws = np.stack(step(exported.initial_state, alpha)[1], 1)
    for a, rows in zip(alpha.tolist(), draws, strict=True):
        laws = stats.chi2(2 * a), stats.beta(a, 2), stats.t(a + 1)
        assert min(stats.kstest(row, law.cdf).pvalue for row, law in zip(rows, laws, strict=True)) > 1e-3, a

    chi2, beta, *_ = map(np.asarray, step(exported.initial_state, torch.tensor([-0.5, 1e-4, 1e-2, 1, 1, 1e9]))[1])
    assert np.isnan(chi2[0]).all() and np.isnan(beta[0]).all()
    assert (chi2[1:] > 0).all() and (beta[1:] > 0).all() and (beta[1:] < 1).all()


@pytest.mark.parametrize("alpha", [1e-3, 0.1, 0.9, 7.0, 1e4])
def test_the_slope_of_a_draw_is_that_of_its_quantile(alpha):
    def draws_and_slopes(law):
        levels, step = np.array([1e-4, 0.05, 0.4, 0.6, 0.95, 0.9999]), 1e-6 * alpha
        x, slopes = law(alpha).ppf(levels), (law(alpha + step).ppf(levels) - law(alpha - step).ppf(levels)) / (2 * step)
        is_precise = (x > 1e-200) & (abs(1 - x) > 1e-5)
        assert is_precise.any()
        return torch.tensor(x[is_precise]), torch.tensor(slopes[is_precise])

    x, slopes = draws_and_slopes(stats.gamma)
    assert_close(gamma.gamma_slope(torch.full_like(x, alpha), x), slopes, rtol=1e-4, atol=0)
    for beta in (0.5, 3.0, 200.0):
        x, slopes = draws_and_slopes(lambda a, b=beta: stats.beta(a, b))
        both = torch.full_like(x, alpha), torch.full_like(x, alpha + beta)
        assert_close(gamma.dirichlet_slope(x, *both) * (1 - x), slopes, rtol=1e-4, atol=0)


@pytest.mark.parametrize("runtime", ["xla", pytest.param("iree", marks=pytest.mark.sweep)])
def test_gradients_reach_the_concentration_of_a_draw_as_in_pytorch(runtime):
    def step_fn(alpha):
        alpha = alpha.detach().requires_grad_()
        size, shares = distributions.Gamma(alpha, 1.0).rsample(), distributions.Dirichlet(alpha).rsample()
        return size, shares, *torch.autograd.grad(size.sum(), alpha), *torch.autograd.grad(shares[0], alpha)

    alpha = torch.tensor([0.8, 0.2, 3.0])
    exported = trainhlo.export(step_fn, (alpha,))
    outputs = exported.compile(runtime)(exported.initial_state, alpha)[1]
    size, shares, of_size, of_share = (torch.tensor(np.asarray(each)) for each in outputs)
    slopes = torch._dirichlet_grad(shares, alpha, alpha.sum().expand(3))
    assert_close(of_size, torch._standard_gamma_grad(alpha, size), rtol=1e-3)
    assert_close(of_share, slopes * (torch.eye(3)[0] - shares[0]), rtol=1e-3)
    for spec, got in zip(exported.signature.outputs, outputs, strict=True):
        assert_close(got, exported.reference.cases[0].expected[spec.name], spec.name)


def test_masks_differ_by_draw_step_and_seed_and_repeat_for_a_seed():
    def masks(seed):
        exported = trainhlo.export(
            lambda x: (F.dropout(x), F.dropout(x)), (torch.ones(4000),), seed=seed, reference=False
        )
        step, state, found = exported.compile(), exported.initial_state, []
        for _ in range(2):
            state, outputs = step(state, torch.ones(4000))
            found += outputs
        return np.stack(found)

    np.testing.assert_array_equal(masks(1), masks(1))
    assert np.abs(np.corrcoef(np.concatenate([masks(0), masks(1)])) - np.eye(8)).max() < 0.06


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_and_recomputation_see_the_forward_mask(reentrant):
    def block(x):
        return F.dropout(F.dropout(x).square())

    def step(x):
        x.requires_grad_()
        y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        y.sum().backward()
        return y, x.grad, torch.rand(3)

    exported = trainhlo.export(step, (torch.ones(200),))
    y, slope, _ = exported.compile()(exported.initial_state, torch.ones(200))[1]
    assert 20 < np.count_nonzero(y) < 80
    assert_close(slope, 2 * np.asarray(y))
    trainhlo.verify(exported)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        from torchvision.ops import StochasticDepth

        self.rnn = nn.LSTM(3, 4, num_layers=2, dropout=0.3, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True)
        self.rest = nn.Sequential(StochasticDepth(0.3, "row"), nn.Dropout1d(0.2), nn.RReLU(), nn.Linear(4, 2))

    def forward(self, x):
        if torch.rand([]) < 0.0:  # LayerDrop, turned off
            return x
        return self.rest(self.encoder(self.rnn(x + torch.randn_like(x))[0]))


def test_verify_checks_a_step_that_draws():
    setup = supervised(seeded(Noisy), shapes=((4, 3, 3), (4, 3, 2)))
    exported = setup.export(seed=7)
    trainhlo.verify(exported)
    other_draws = exported.initial_state | {"rng": np.array([8, 0], np.uint32)}
    with pytest.raises(trainhlo.VerificationError, match="model"):
        trainhlo.verify(trainhlo.ExportedStep(exported.module, exported.signature, other_draws, exported.reference))


def test_step_that_rewinds_the_generator_is_refused():
    setup = supervised(nn.Sequential(nn.Linear(3, 2), nn.Dropout()))

    def step(x, y):
        with torch.random.fork_rng(devices=[]):
            return descend(*setup.objects.values(), x, y)

    with pytest.raises(trainhlo.ExportError, match="resets PyTorch's generator"):
        trainhlo.export(step, setup.batch(), state=setup.objects)


def test_a_normal_draw_needs_only_stablehlo_1_0():
    exported = trainhlo.export(lambda x: x + torch.randn(4) + x.erfinv(), (torch.zeros(4),), reference=False)
    assert exported.stablehlo_version == "1.0.0"


@pytest.mark.parametrize("shape", [(), (0, 2), (300, 400)])
def test_numpy_draws_in_pieces_what_jax_draws_at_once(shape):
    key = draw_key(np, first_rng(3), 1)
    np.testing.assert_array_equal(uniform(np, key, shape), uniform(jax.numpy, jax.numpy.asarray(key), shape))
