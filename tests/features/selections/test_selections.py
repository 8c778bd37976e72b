"""Shapes and positions that depend on data. Among the eight batches are an empty selection, one row, and all rows."""

import pytest
import torch
import torch.nn.functional as F
from loops import Loop, Loops, adam, assert_follows_eager, network, normal
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import trainhlo

loop = Loops()
COUNTS = (3, 0, 1, 8, 5, 2, 0, 6)


def masked(index, counts=COUNTS):
    """What the mask leaves out is NaN, as padding may be."""
    mask = torch.randperm(8, generator=torch.Generator().manual_seed(index)) < counts[index]
    return *(each.masked_fill(~mask[:, None], torch.nan) for each in normal(index)), mask


def selecting(loss_of, counts=COUNTS, model=None):
    model = model or network()
    return Loop(model, lambda *batch: loss_of(model, *batch), batch=lambda index: masked(index, counts))


@loop
def layers_on_the_selected_rows():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2), nn.LogSoftmax(1))
    return selecting(lambda model, x, y, mask: F.smooth_l1_loss(model(x[mask]), y[mask]), model=model)


@loop
def targets_of_ctc_that_follow_one_another():
    def loss(model, x, y, mask):
        marks, letters = mask.view(2, 4), torch.tensor([[1, 2, 2, 1], [2, 1, 2, 1]])
        scores = model(x.nan_to_num()).view(2, 4, 3)[:, :2].log_softmax(2).transpose(0, 1)
        return F.ctc_loss(scores, letters.masked_select(marks), torch.tensor([2, 2]), marks.sum(1), zero_infinity=True)

    return selecting(loss, model=nn.Linear(3, 3))


@loop
def logarithm_that_zeros_would_spoil():
    return selecting(
        lambda model, x, y, mask: (model(x[mask] / x[mask].norm(dim=1, keepdim=True)) * y[mask].abs().log()).sum()
    )


@loop
def classes_with_weights_and_ignored_labels():
    def loss_of(model, x, y, mask):
        labels = torch.where(mask, (y[:, 0] > 0).long(), 99).masked_fill(y[:, 1] > 1, -100)
        logits, options = model(x[mask]), {"weight": torch.tensor([1.0, 3.0]), "label_smoothing": 0.1}
        picked = logits.log_softmax(-1)[torch.arange(len(logits)), labels[mask].clamp(min=0)]
        divergence = F.kl_div(logits.log_softmax(1), y[mask].softmax(1), reduction="batchmean")
        return F.cross_entropy(logits, labels[mask], **options) - picked.mean() + divergence

    return selecting(loss_of)


@loop
def statistics_of_the_rows():
    def loss_of(model, x, y, mask):
        h = model(x[mask])
        flat = h.view(-1)
        weights = flat.softmax(0) * flat.cumsum(0)
        sizes = h.shape[0] + h.numel() + h.size(1)
        return (
            h.std(0).sum()
            + h.var()
            + h.max()
            + h.amin(0).sum()
            + h.logsumexp(0).sum()
            + weights.sum() / sizes
            + h[-1].norm()
        )

    return selecting(loss_of, counts=(3, 2, 8, 5, 4, 2, 7, 6))


@loop
def selection_of_a_selection_under_a_branch():
    def loss_of(model, x, y, mask):
        h = model(x.nan_to_num())
        loss, rows = h.square().mean(), mask.nonzero().squeeze(1)
        if rows.numel() > 0:
            errors = (h[rows] - y.index_select(0, rows)).abs()
            loss = loss + errors[errors > 0.5].sum() + torch.masked_select(h, y > 0).sum() + h.T[:, mask].sum(0).mean()
        return loss

    return selecting(loss_of)


@loop
def writes_by_a_mask():
    def loss_of(model, x, y, mask):
        h = model(x.nan_to_num()) * 1
        h[mask] *= 3
        h[mask, 0] = y[mask, 1] + model(x[mask])[:, 0]
        h[~mask] = h[~mask].tanh()
        h[torch.where(y > 0)] += 1
        extra = torch.zeros(8, 2).index_put((mask.nonzero()[:, 0] // 2,), model(x[mask]), accumulate=True)
        return (h.cumsum(0) + extra).square().mean() + (torch.ones(len(x[mask]), 2) * h[mask]).sum()

    return selecting(loss_of)


@loop
def experts():
    model = nn.ModuleList([nn.Linear(3, 4), *(network() for _ in range(4))])

    def loss_of(x, y):
        share, chosen = model[0](x).softmax(1).topk(1)
        marks, total = F.one_hot(chosen, 4).permute(2, 1, 0), torch.zeros_like(y)
        for number, expert in enumerate(model[1:]):
            rank, rows = torch.where(marks[number])
            if number % 2 and rows.shape[0] == 0:  # so that this one has no gradient
                continue
            total.index_add_(0, rows, expert(x[None, rows].reshape(-1, 3)) * share[rows, rank, None])
        return F.mse_loss(total, y)

    return Loop(model, loss_of)


def sequences(index):
    generator = torch.Generator().manual_seed(index)
    lengths = torch.randint(1, 5 - index % 2, (3,), generator=generator)
    x = torch.randn(3, 4, 3, generator=generator)
    return x.masked_fill(torch.arange(4)[:, None] >= lengths[:, None, None], torch.nan), lengths


def recurrent(rnn, total_length):
    model = nn.ModuleList([rnn, nn.Linear(4, 2)])

    def loss_of(x, lengths):
        packed, _ = rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        h, lengths = pad_packed_sequence(packed, batch_first=True, total_length=total_length)
        last = h[torch.arange(3), lengths - 1]
        return model[1](h).sin().mean() + last.square().mean() + packed.data.cos().mean()

    return Loop(model, loss_of, batch=sequences)


@loop.in_sweep
def packed_lstm():
    return recurrent(nn.LSTM(3, 3, 2, bidirectional=True, proj_size=2), None)


@loop
def packed_gru():
    return recurrent(nn.modules.GRU(3, 4), 5)  # torch_xla replaces nn.GRU by one that takes no packed sequences


@loop
def ring_buffer():
    model = network()
    model.register_buffer("ring", torch.zeros(2, 24))
    model.register_buffer("at", torch.zeros(1, dtype=torch.long))
    model.table = nn.Parameter(torch.randn(32, 2))

    def loss_of(x, y):
        h, at = model(x), int(model.at)
        loss = F.mse_loss(h + model.table[at + 2 : at + 10], y + model.ring.clone().mean(1) + model.table[-at - 1])
        model.ring[:, at : at + len(x)] = h.detach().T
        model.ring[0, model.at : model.at + 2].mul_(0.5)
        model.ring.narrow(1, at, 3).add_(1)
        model.at[0] = (at + 8) % 24
        return loss

    return Loop(model, loss_of)


def looked_up(table, make_optimizer):
    def batch(index):
        return torch.randint(9, (8, 2), generator=torch.Generator().manual_seed(index)), normal(index)[1]

    return Loop(
        table,
        lambda ids, y: F.mse_loss(table(ids).view(8, -1, 2).sum(1), y),
        make_optimizer(table.parameters()),
        batch=batch,
    )


@loop
def sparse_adam():
    return looked_up(nn.Embedding(12, 2, 0, sparse=True), lambda weights: torch.optim.SparseAdam(list(weights), 0.1))


@loop
def sparse_gradient_with_momentum():
    return looked_up(nn.Embedding(12, 2, sparse=True), lambda weights: torch.optim.SGD(weights, 0.1, 0.5))


@loop.in_sweep
def sparse_bags_with_adagrad():
    return looked_up(nn.EmbeddingBag(12, 2, sparse=True), lambda weights: torch.optim.Adagrad(weights, 0.1))


@loop
def sparse_matrix_in_a_buffer():
    model = network()
    model.register_buffer("edges", (torch.rand(8, 8) * (torch.rand(8, 8) < 0.3)).to_sparse())
    return Loop(model, lambda x, y: F.mse_loss(model.edges.t() @ model(torch.spmm(model.edges, x)), y))


@loop
def forward_mode():
    model = network()
    return Loop(
        model,
        lambda x, y: (
            F.mse_loss(sum(torch.func.jvp(model, (x,), (x.flip(0),))), y) + torch.func.jacfwd(model)(x[0]).sum()
        ),
    )


@loop
def attention_has_the_strides_of_its_query():
    model = nn.Linear(3, 8)

    def loss_of(x, y):
        q = model(x).view(2, 4, 2, 4).transpose(1, 2)
        return (
            F.scaled_dot_product_attention(q, q.sin(), q.cos()).transpose(1, 2).view(8, 8)[:, :2].sub(y).square().mean()
        )

    return Loop(model, loss_of, adam(model))


@pytest.mark.parametrize(("make", "options"), loop.cases())
def test_follows_eager(make, options):
    assert_follows_eager(make, **options)


def test_dropout_on_a_selection_draws_as_the_reference_does():
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.5), nn.Linear(8, 2))
    exported = selecting(lambda model, x, y, mask: F.mse_loss(model(x[mask]), y[mask]), model=model).export()
    assert trainhlo.verify(exported).comparisons


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows,
        lambda rows: rows.sort(0).values.sum(),
        lambda rows: rows.flip(0)[0],
        lambda rows: rows.T @ rows,
        lambda rows: (rows @ rows.T).sum(),
        lambda rows: torch.cat([rows, rows]).sum(),
        lambda rows: rows.median(),
        lambda rows: rows[1:].sum(),
        lambda rows: rows.view(8, -1).sum(1).max(),
        lambda rows: (rows + torch.ones(8, 3)).sum(),
        lambda rows: torch.ones(8, 3).add_(rows),
        lambda rows: F.batch_norm(rows, None, None, training=True).abs().sum(),
        lambda rows: F.layer_norm(rows.T, rows.shape[:1]).sum(),
        lambda rows: sum(row.sum() for row in rows),
        lambda rows: Halved.apply(rows).sum(),
        lambda rows: rows.unique().sum(),
    ],
)
def test_an_op_that_the_padding_would_reach_is_refused(use):
    with pytest.raises(
        trainhlo.ExportError, match=r"test_selections\.py:\d+: .*(depends on the data|changes from step)"
    ):
        trainhlo.export(lambda x: use(x[x[:, 0] > 0]), normal(0)[:1], reference=False)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2


def filled(x, mask):
    x[mask] = torch.ones(2)
    return x


@pytest.mark.parametrize(
    ("step", "good", "bad", "message"),
    [
        (filled, [True, True, False], [True, False, False], "does not have 2 marks"),
        (lambda x, mask: x[mask].max(), [True, False, False], [False] * 3, "empty selection"),
        (lambda x, at: x[at[0] : at[0] + 2] * 1, [1], [2], "slice of 2 is not within"),
    ],
)
def test_where_eager_has_no_result_of_this_shape_the_call_raises(step, good, bad, message):
    x = torch.arange(3.0)
    compiled = trainhlo.export(step, (x, torch.tensor(good)), reference=False).compile()
    assert compiled({}, x, torch.tensor(good))[1].tolist() == step(x.clone(), torch.tensor(good)).tolist()
    with pytest.raises(trainhlo.StepError, match=message):
        compiled({}, x, torch.tensor(bad))


def test_an_optimizer_with_its_own_way_for_sparse_gradients_is_refused():
    loop = looked_up(nn.Embedding(12, 2, sparse=True), lambda weights: torch.optim.Adam(weights))
    with pytest.raises(trainhlo.ExportError, match="sparse=False"):
        loop.export(reference=False)
