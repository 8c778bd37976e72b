"""Each example of docs/frameworks.md ends with the weights that the framework's own training gives."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import torch
from loops import Loop, assert_follows_eager, build, network
from torch.utils import _pytree as pytree

import trainhlo

PAGE = Path(__file__).parents[1] / "docs" / "frameworks.md"
# Each is run after its example up to the line that exports.
OWN_TRAINING = [
    """
lightning.pytorch.accelerators.XLAAccelerator.is_available = lambda: False  # or it would look for a TPU
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(model, torch.utils.data.DataLoader(batches, None))
""",
    "for batch in batches: step_fn(*batch)",
    """
settings.max_steps, settings.per_device_train_batch_size, settings.save_strategy = 6, 2, "no"
rows = [{"input_ids": ids, "labels": ids} for ids in batches]
trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(rows, None)
trainer.train()
""",
]
COMPARE = """
import runpy, sys, torch
for name in sys.argv[1:]:
    weights = []
    for file in (f"{name}.py", f"{name}_own.py"):
        torch.manual_seed(0)
        weights.append(runpy.run_path(file)["model"].state_dict())
    torch.testing.assert_close(*weights, rtol=1e-3, atol=2e-4)
    print("alike", name)
"""


def test_the_examples_train_as_their_frameworks_do(tmp_path):
    examples = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
    for number, (example, own) in enumerate(zip(examples, OWN_TRAINING, strict=True)):
        (tmp_path / f"{number}.py").write_text(example)
        (tmp_path / f"{number}_own.py").write_text(example.partition("exported = ")[0] + own)
    # In a process of their own, since these libraries keep global state.
    environment = os.environ | {"USE_TORCH_XLA": "0", "HF_HUB_OFFLINE": "1", "TPU_SKIP_MDS_QUERY": "1"}
    command = [sys.executable, "-c", COMPARE, "0", "1", "2"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert re.findall(r"alike (\d)", done.stdout) == ["0", "1", "2"], done.stderr[-3000:]


@pytest.mark.parametrize("names_the_plain_model", [False, True])
def test_a_compiled_models_state_goes_into_either_model(names_the_plain_model):
    def make(is_plain):
        loop = Loop(torch.compile(plain := network(), backend="eager"))
        loop.objects["model"] = plain if is_plain else loop.model
        return loop

    exported = assert_follows_eager(lambda: make(names_the_plain_model))
    assert ("model.0.weight" in exported.initial_state) == names_the_plain_model
    ours, other = (build(lambda each=each: make(each)) for each in (names_the_plain_model, not names_the_plain_model))
    trainhlo.restore(exported.compile()(exported.initial_state, *ours.batch(0))[0], other.objects)
    torch.testing.assert_close(other.run([1, 2])[1][0], ours.run([0, 1, 2])[2][0])


def test_a_model_output_is_read_by_attribute_and_a_cache_gets_a_hint(tmp_path):
    from transformers import DynamicCache
    from transformers.modeling_outputs import CausalLMOutputWithPast as Output

    trainhlo.export(lambda x: Output(loss=x.sum(), logits=x * 2), (torch.ones(2),)).save(tmp_path / "step")
    _, outputs = trainhlo.load(tmp_path / "step").compile()({}, torch.ones(2))
    assert outputs.loss == outputs["loss"] == outputs[0] == 2 and outputs.attentions is None
    assert isinstance(outputs, dict) and not hasattr(outputs, "other")
    assert (
        jax.tree.map(len, jax.tree.map(lambda x: x.reshape(-1), outputs)).logits
        == len(pytree.tree_leaves(outputs))
        == 2
    )
    with pytest.raises(trainhlo.ExportError, match="use_cache=False"):
        trainhlo.export(lambda x: Output(logits=x, past_key_values=DynamicCache()), (torch.ones(2),))
