import pytest
import torch
from architectures import ARCHITECTURES, SMALL, TWO_SIDED, from_transformers, text

import trainhlo

QUICK = ("nn_transformer", "swin", "t5", "mistral")


def export(make):
    torch.manual_seed(0)
    model, loss_fn, draw = make()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-3)

    def step_fn(batch):
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return trainhlo.export(step_fn, (draw(),))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.sweep) for name in ARCHITECTURES]
)
def test_architecture_verifies(name):
    if name == "mixtral" and torch.__version__ < "2.11":  # there, transformers branches on the alignment of memory
        with pytest.raises(trainhlo.ExportError, match="address of a tensor"):
            export(ARCHITECTURES[name])
    else:
        exported = export(ARCHITECTURES[name])
        assert len(trainhlo.verify(exported).comparisons) == 3 * len(exported.signature.results)


@pytest.mark.parametrize(
    ("name", "options"),
    [("BertForMaskedLM", SMALL), pytest.param("BartForConditionalGeneration", TWO_SIDED, marks=pytest.mark.sweep)],
)
def test_default_dropout_verifies(name, options):
    exported = export(from_transformers(name, text, dropout=True, **options))
    assert "rng" in exported.initial_state
    trainhlo.verify(exported)
