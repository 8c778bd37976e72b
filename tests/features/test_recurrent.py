"""An RNN is a loop for each layer and direction, forward and backward, and trains as eager PyTorch does."""

import pytest
import torch
from torch import nn
from torch.nn.modules.rnn import GRU  # torch_xla puts its own in the place of nn.GRU

import trainhlo
from trainhlo.cli import main
from trainhlo.tools.inspection import summarize

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, dropout=0.3, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, bias=False, bidirectional=True, proj_size=2),
    "gru": lambda: GRU(3, 4, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


def every_result(model, x):
    output, finals = model(x)
    return output.sin().mean() + sum(each.cos().mean() for each in (finals if type(finals) is tuple else [finals]))


def export(model, loss_of=every_result, length=7, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        optimizer.step()
        return loss

    x = torch.randn(length, 6, 3, dtype=next(model.parameters()).dtype)
    return trainhlo.export(step, (x.transpose(0, 1) if model.batch_first else x,), **options)


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_verifies(name):
    model = LAYERS[name]()
    exported = export(model)
    assert exported.op_counts()["stablehlo.while"] == 2 * model.num_layers * (1 + model.bidirectional)
    for runtime in "xla", "iree":
        trainhlo.verify(exported, runtime)


def test_the_work_grows_with_the_length_and_the_module_does_not():
    short, long = (export(LAYERS["gru"](), length=length, reference=False) for length in (10, 1000))
    assert short.op_counts() == long.op_counts()
    assert summarize(long)["flops"] == 100 * summarize(short)["flops"]


def penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(every_result(model, x), x, create_graph=True)
    return slope.square().sum()


def by_sample(model, x):
    return torch.func.grad(lambda x: every_result(model, x))(x).square().sum()


def checkpointed(model, x):
    return torch.utils.checkpoint.checkpoint(every_result, model, x, use_reentrant=False)


def edited_in_place(model, x):
    return model(x)[0].mul_(2).sum()


def selected_rows(model, x):
    return model(x[:, x[0, :, 0] > x[0, :, 0].min()])[0].sum()


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return every_result(model, x)


@pytest.mark.parametrize("loss_of", [penalty, by_sample, checkpointed, edited_in_place, under_autocast])
def test_what_people_do_around_a_layer(loss_of):
    trainhlo.verify(export(GRU(3, 4), loss_of, length=5))


def test_rows_that_a_mask_selects_are_refused():
    with pytest.raises(trainhlo.ExportError, match="shape depends on the data"):
        export(GRU(3, 4), selected_rows, length=5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(dtype):
    trainhlo.verify(export(nn.LSTM(3, 4, dtype=dtype), length=5))


def test_a_chip_without_loops_gets_the_steps(tmp_path):
    exported = export(LAYERS["tanh"](), length=5)
    exported.save(tmp_path / "step")
    lacking = {f"stablehlo.{name}" for name in ("while", "dynamic_slice", "dynamic_update_slice", "gather")}
    (tmp_path / "ops").write_text(" ".join(exported.op_counts().keys() - lacking | {"slice", "concatenate"}))
    assert main(["convert", str(tmp_path / "step"), f"-o{tmp_path / 'fitted'}", f"--supported={tmp_path / 'ops'}"]) == 0
    assert lacking.isdisjoint(trainhlo.load(tmp_path / "fitted").op_counts())
