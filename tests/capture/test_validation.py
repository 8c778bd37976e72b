"""Wherever eager PyTorch raises on values, the program raises `StepError`, and nowhere else."""

import math

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from harness import assert_close
from loops import Loop, assert_follows_eager, build, network
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainhlo

X = torch.arange(9.0).reshape(3, 3).sin()
INDEX = [0, 2, 1], [[0, 3, 1], [0, -4, 1], [0, 2**32, 1]]
NATURAL = INDEX[0], [*INDEX[1], [0, -1, 1]]
UNIT = [0.0, 0.5, 1.0], [[0.0, -1.0, 1.0], [0.0, 1.5, 1.0], [0.0, math.nan, 1.0]]
POSITIVE = [1.0, 0.5, 2.0], [[1.0, -1.0, 2.0]]
NONZERO = [1, -2, 3], [[1, 0, 3]]
REGULAR = [1.0, 0.5, 2.0], [[1.0, 0.0, 2.0]]

# Each is a function of a tensor, with a value that eager takes and some that it raises on.
CASES = {
    "index": (lambda i: X[:, i], *INDEX),
    "index of flags": (lambda i: (X > 0)[i], *INDEX),
    "index beside a mask": (lambda i: X[torch.tensor([True, True, True]), i], *INDEX),
    "setitem": (lambda i: X.clone().index_put_((i,), X), *INDEX),
    "take": (lambda i: X[0].take(i), *INDEX),
    "put": (lambda i: X[0].put(i, X[1]), *INDEX),
    "index_fill": (lambda i: X.index_fill(1, i, 2.0), *INDEX),
    "index_select": (lambda i: X.long().index_select(1, i), *NATURAL),
    "index_add": (lambda i: X.clone().index_add_(0, i, X), *NATURAL),
    "index_copy": (lambda i: X.index_copy(0, i, X), *NATURAL),
    "gather": (lambda i: X.gather(1, i[:, None]), *NATURAL),
    "scatter": (lambda i: X.scatter(1, i[:, None], 1.0), *NATURAL),
    "scatter_reduce": (lambda i: X.scatter_reduce(1, i[:, None], X, "amax"), *NATURAL),
    "embedding": (lambda i: F.embedding(i, X), *NATURAL),
    "embedding of int32": (lambda i: F.embedding(i.int(), X), INDEX[0], [[0, 3, 1]]),
    "embedding_bag": (lambda i: F.embedding_bag(i[None], X), *NATURAL),
    "offsets": (lambda i: F.embedding_bag(torch.tensor([0, 1]), X, i), [0, 1, 2], [[1, 1, 2], [0, 1, 3]]),
    "under vmap": (lambda i: torch.vmap(lambda row, k: row.gather(0, k[None]))(X, i), *NATURAL),
    "one_hot": (lambda i: F.one_hot(i, 3), *NATURAL),
    "one_hot under vmap": (lambda i: torch.vmap(lambda k: F.one_hot(k, 3))(i), INDEX[0], []),
    "max_unpool": (lambda i: F.max_unpool1d(X[:1, :1], i[None, 1:2], 3), *NATURAL),
    "sorter": (lambda i: torch.searchsorted(X[0], X[1], sorter=i), [0, 1, 2], NATURAL[1]),
    "repeats": (lambda i: X.repeat_interleave(i, 0, output_size=3), INDEX[0], [[0, 3, 1], [0, -1, 4]]),
    "masked_scatter": (lambda i: X[0].masked_scatter(i > 0, X[1, :2]), INDEX[0], [[1, 1, 1]]),
    "cross_entropy": (lambda i: F.cross_entropy(X, i), [0, -100, 2], NATURAL[1]),
    "cross_entropy of maps": (lambda i: F.cross_entropy(X[None], i[None], label_smoothing=0.1), *NATURAL),
    "multi_margin_loss": (lambda i: F.multi_margin_loss(X, i), *NATURAL),
    "multilabel_margin_loss": (lambda i: F.multilabel_margin_loss(X[0], i), [0, -1, 1], INDEX[1]),
    "ctc lengths": (lambda i: F.ctc_loss(X[:, None], torch.ones(1, 1).long(), i[:1], i[:1] * 0 + 1), [3], [[4], [-1]]),
    "bce input": (lambda p: F.binary_cross_entropy(p, X[0].abs()), *UNIT),
    "bce target": (lambda p: F.binary_cross_entropy(X[0].sigmoid(), p), *UNIT),
    "variance": (lambda v: F.gaussian_nll_loss(X[0], X[1], v), *POSITIVE),
    "floor division": (lambda n: 7 // n, *NONZERO),
    "truncated division": (lambda n: torch.div(X[0].long(), n, rounding_mode="trunc"), *NONZERO),
    "remainder": (lambda n: torch.full((3,), 7).remainder_(n) + n.fmod(n), *NONZERO),
    "float division": (lambda n: (7 / n).isinf() | (7.0 // n).isinf(), [1, 0, 3], []),
    "cholesky": (lambda d: torch.linalg.cholesky(d.diag()), *POSITIVE),
    "cholesky_ex": (lambda d: torch.linalg.cholesky_ex(d.diag())[1], POSITIVE[1][0], []),
    "cholesky_ex, checked": (lambda d: torch.linalg.cholesky_ex(d.diag(), check_errors=True)[0], *POSITIVE),
    "inv": (lambda d: d.diag().inverse(), *REGULAR),
    "solve": (lambda d: torch.linalg.solve(d.diag(), X), *REGULAR),
    "det": (lambda d: d.diag().det(), REGULAR[1][0], []),
    "histc": (lambda x: x.histc(2), UNIT[0], UNIT[1][2:]),
    "bernoulli": (lambda p: torch.bernoulli(p) >= 0, *UNIT),
    "multinomial": (lambda p: torch.multinomial(p, 1) >= 0, UNIT[0], [UNIT[1][0], UNIT[1][2], [0.0, 0.0, 0.0]]),
    "normal": (lambda s: torch.normal(X[0], s).isfinite(), *POSITIVE),
    "assert_async": (lambda x: torch._assert_async((x > 0).all(), "negative") or x, *POSITIVE),
    "check": (lambda x: torch._check(x.min().item() > 0) or x, *POSITIVE),
    "assert": (lambda x: torch._assert(x.min() > 0, "negative") or x, *POSITIVE),
    "Normal": (lambda s: D.Normal(X[0], s).log_prob(X[1]), POSITIVE[0], [*POSITIVE[1], *REGULAR[1], UNIT[1][2]]),
    "Gamma": (lambda a: D.Gamma(a, 1.0).sample() > 0, *POSITIVE),
    "Categorical": (lambda i: D.Categorical(logits=X).log_prob(i), *NATURAL),
    "Categorical's probs": (lambda p: D.Categorical(p).entropy(), UNIT[0], [UNIT[1][0], UNIT[1][2]]),
    "Bernoulli": (lambda y: D.Independent(D.Bernoulli(logits=X[0]), 1).log_prob(y), [0.0, 1.0, 1.0], [UNIT[0]]),
    "Dirichlet": (lambda p: D.Dirichlet(X[0].exp()).log_prob(p), [0.2, 0.3, 0.5], [[0.2, 0.3, 0.6]]),
    "MultivariateNormal": (lambda d: D.MultivariateNormal(X[0], d.diag()).log_prob(X[1]), *POSITIVE),
    "unvalidated": (lambda y: D.Exponential(1.0, validate_args=False).log_prob(y), POSITIVE[1][0], []),
    "Python's division": (lambda x: 1 / x[1].item() + 1 % x[1].item(), *REGULAR),
    "math.log": (lambda x: math.log(x[1].item()), POSITIVE[0], [*POSITIVE[1], *REGULAR[1]]),
    "math.exp": (lambda x: math.exp(x[1].item()), POSITIVE[0], [[0.0, 800.0, 0.0]]),
    "math.sqrt of NaN": (lambda x: math.sqrt(x[1].item()), UNIT[1][2], POSITIVE[1]),
    "int": (lambda x: int(x[1].item()), UNIT[0], UNIT[1][2:]),
    "NumPy's numbers": (lambda x: 1 / np.sqrt(x[1].item()) + np.floor(np.log(x[0].item())), [1.0, 0.0, 2.0], []),
}


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """`torch.compile`, in another test, turns this default off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("runtime", ["xla", pytest.param("iree", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", CASES)
def test_the_program_raises_where_eager_does(name, runtime):
    function, good, bad = CASES[name]
    exported = trainhlo.export(function, (good := torch.tensor(good),), reference=False)
    step = exported.compile(runtime)
    assert_close(step(exported.initial_state, good)[1], function(good))
    for batch in map(torch.tensor, bad):
        with pytest.raises((RuntimeError, IndexError, ValueError, ArithmeticError, AssertionError)):
            function(batch)
        with pytest.raises(trainhlo.StepError, match=r"^test_validation.py:\d+: the step stops here"):
            step(exported.initial_state, batch)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case[2]])
def test_a_step_that_catches_an_error_is_given_eagers_class(name):
    function, good, (bad, *_) = CASES[name]
    with pytest.raises(Exception) as in_eager:
        function(torch.tensor(bad))
    kind = in_eager.type

    def step(x):
        try:
            function(x)
        except kind:
            return torch.ones(())
        return torch.zeros(())

    if name in ("index_select", "index_add", "index_copy", "repeats", "int"):
        with pytest.raises(trainhlo.ExportError, match="whose class depends on"):
            trainhlo.export(step, (torch.tensor(good),), reference=False)
    else:
        exported = trainhlo.export(step, (torch.tensor(good),), reference=False)
        run = exported.compile()
        assert [float(run(exported.initial_state, torch.tensor(x))[1]) for x in (good, bad)] == [0, 1]


def test_a_division_by_zero_does_not_end_irees_process():
    step = trainhlo.export(lambda n: (7 // n, 7 % n, n[:1] // (n[1:] - 2)), (torch.tensor([1, 3]),)).compile("iree")
    with pytest.raises(trainhlo.StepError, match="divided by zero"):
        step({}, torch.tensor([-(2**63), 0]))
    with pytest.raises(trainhlo.StepError, match="divided by zero"):
        step({}, torch.tensor([0, 1]))


def labelled(index, bad=()):
    generator = torch.Generator().manual_seed(index)
    return torch.randn(8, 3, generator=generator), torch.randint(2, (8,), generator=generator) + 2 * (index in bad)


def classifier(model=None, **options):
    model = model or network()
    return Loop(model, lambda x, y: F.cross_entropy(model(x), y), batch=labelled, **options)


@pytest.mark.parametrize("runtime", ["xla", "iree"])
def test_a_bad_batch_is_skipped_as_in_eager(runtime):
    def make():
        return classifier(nn.Sequential(nn.Linear(3, 4), nn.Dropout(1e-9), nn.Linear(4, 2)))

    exported = build(make).export()
    step, state = exported.compile(runtime), exported.initial_state
    for index in range(4):
        try:
            state, loss = step(state, *labelled(index, bad=(0, 2)))
        except trainhlo.StepError as error:
            assert "a label is out of range for 2 classes" in str(error) and "F.cross_entropy" in str(error)
    want, weights = build(make).run([1, 3])[-1]
    assert_close(loss, want)
    assert_close(state["model.0.weight"], weights["model.0.weight"])
    assert (float(state["optimizer.state.0.weight.step"]), np.asarray(state["rng"])[1]) == (2, 2)


def test_the_checks_need_no_copy_of_the_state():
    def scratch(validate):
        loop = classifier(nn.Sequential(nn.Linear(3, 512), *(nn.Linear(512, 512) for _ in range(4))))
        compiled = loop.export(reference=False, validate=validate).compile().executable.compiled
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(True) < scratch(False) + 512 * 512


def test_validate_false_keeps_only_the_steps_own_checks():
    def step(x, i):
        assert x.sum() > 0
        torch._assert_async(x[0, 1] > 0)
        return x[i], D.Normal(x, x).mean, D.Normal(x, 1.0, validate_args=True).mean

    checks = [trainhlo.export(step, (X + 2, torch.tensor([1])), validate=x).signature.checks for x in (False, True)]
    assert [len(each) for each in checks] == [3, 5]
    assert not classifier().export(reference=False, validate=False).signature.checks


def test_constant_indices_and_stock_optimizers_need_no_check():
    model = network()
    loop = Loop(model, lambda x, y: (model(x)[:, torch.tensor([1, 0])] - y)[torch.arange(8) // 2].square().mean())
    assert not loop.export(reference=False).signature.checks


def unusual(index):
    """Batches of which every other one has no valid label."""
    x, y = labelled(index)
    return x, y - 5 * (index % 2)


def under_an_if():
    model = network()

    def loss_of(x, y):
        scores = model(x)
        if y.min() >= 0:
            picked = scores.log_softmax(1).gather(1, y[:, None])
            loss = -picked.mean()
        else:
            loss = scores.square().mean()
        return loss

    return Loop(model, loss_of, batch=unusual)


def under_cond():
    model = network()

    def loss_of(x, y):
        return torch.cond(y.min() >= 0, F.cross_entropy, lambda scores, y: scores.square().mean(), (model(x), y))

    return Loop(model, loss_of, batch=unusual)


def recomputed_under_an_if():
    model = network()

    def loss_of(x, y):
        loss = model(x).square().mean()
        if y.min() >= 0:
            loss = loss + checkpoint(F.cross_entropy, model(x), y, use_reentrant=False)
        return loss

    return Loop(model, loss_of, batch=unusual)


def on_an_empty_selection():
    model = network()

    def loss_of(x, y):
        kept, scores = y >= 0, model(x)
        labels = (y + 1)[kept] - 1
        loss = F.cross_entropy(scores[kept], labels, reduction="sum") + (scores[kept] * F.one_hot(labels, 2)).sum()
        return loss - D.Normal(scores[kept], scores.exp()[kept]).log_prob(x[kept][:, :2]).sum() + scores.square().mean()

    return Loop(model, loss_of, batch=unusual)


def in_a_cache():
    model, cache = network(), {}
    model.register_buffer("order", torch.tensor([1, 0]))
    model.register_buffer("weights", torch.tensor([1.0, 2.0]))

    def loss_of(x, y):
        if not cache:
            cache["weights"] = model.weights[model.order]
        return F.cross_entropy(model(x), y, cache["weights"])

    return Loop(model, loss_of, batch=labelled)


def with_a_first_step():
    model = network()
    return classifier(model, optimizer=torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=0.5))


@pytest.mark.parametrize(
    "make", [under_an_if, under_cond, recomputed_under_an_if, on_an_empty_selection, in_a_cache, with_a_first_step]
)
def test_a_check_raises_no_false_alarm(make):
    exported = assert_follows_eager(make)
    with pytest.raises(trainhlo.StepError, match="out of range"):
        exported.compile()(exported.initial_state, *labelled(0, bad=[0]))


def test_a_composite_stays_whole_around_a_check():
    model = nn.Sequential(nn.Embedding(2, 3), nn.Linear(3, 2), nn.Sigmoid())
    loop = Loop(model, lambda x, y: criterion(model(y), x[:, :2].sigmoid()), batch=labelled)
    criterion = nn.BCELoss()
    exported = loop.export(
        composites={nn.Embedding: "my.embedding", nn.BCELoss: "my.bce", torch.optim.AdamW: "my.adam"}
    )
    trainhlo.verify(exported)
    assert exported.op_counts()["stablehlo.composite"] == 4 + 3
    with pytest.raises(trainhlo.StepError, match="index is out of range for a size of 2"):
        exported.compile()(exported.initial_state, *labelled(0, bad=[0]))


def test_a_made_up_batch_that_a_draw_rejects_is_not_used():
    trainhlo.verify(trainhlo.export(lambda p: torch.bernoulli(p) + p, (torch.linspace(0.9, 1, 8)[:, None],)))


def test_a_check_in_a_custom_backward():
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, index):
            ctx.index = index
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * X[ctx.index], None

    def step(x, index):
        return torch.autograd.grad(Lookup.apply(x := x.detach().requires_grad_(), index).sum(), x)

    exported = trainhlo.export(step, (X, torch.tensor(INDEX[0])))
    with pytest.raises(trainhlo.StepError, match=r"X\[ctx.index\]"):
        exported.compile()(exported.initial_state, X, torch.tensor(INDEX[1][0]))
