"""Each example of docs/how-to/frameworks.md logs and trains as it does with the stock framework."""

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

PAGE = Path(__file__).parents[1] / "docs/how-to/frameworks.md"
# For each example: the change that makes it the stock one, what to run afterwards, and what both must agree on.
FRAMEWORKS = [
    (
        ("from trainhlo.integrations.transformers import", "from transformers import"),
        """
logs = [{key: x for key, x in log.items() if not re.search("runtime|second", key)} for log in trainer.state.log_history]
first = copy.deepcopy(model.state_dict())
trainer.train(resume_from_checkpoint="out/checkpoint-3")
seen = logs, first, model.state_dict(), trainer.optimizer.state_dict()["state"]
""",
    ),
    (
        ("from trainhlo.integrations.lightning import", "from lightning import"),
        """
rows = csv.DictReader(open(trainer.logger.log_dir + "/metrics.csv"))
seen = [{key: float(x) for key, x in row.items() if x} for row in rows], model.state_dict()
""",
    ),
    (("@trainhlo.jit", ""), "seen = losses, scheduler.get_last_lr(), model.state_dict()"),
]
COMPARE = """
import copy, csv, re, runpy, sys, lightning, torch
from trainhlo.run.xla.executable import XlaExecutable

lightning.pytorch.accelerators.XLAAccelerator.is_available = lambda: False  # or it would look for a TPU
for name in sys.argv[1:]:
    def run(file):
        torch.manual_seed(0)
        return runpy.run_path(file, {"copy": copy, "csv": csv, "re": re})["seen"]

    expected, calls, call = run(f"{name}_stock.py"), [], XlaExecutable.__call__
    XlaExecutable.__call__ = lambda *args: calls.append(args[0]) or call(*args)
    torch.testing.assert_close(run(f"{name}.py"), expected, rtol=1e-3, atol=2e-4)
    XlaExecutable.__call__ = call
    print("alike", name, len(expected[0]), sum(calls.count(each) > 3 for each in set(calls)))
"""


def test_the_examples_train_as_their_frameworks_do(tmp_path):
    examples = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
    for number, (example, (to_stock, afterwards)) in enumerate(zip(examples, FRAMEWORKS, strict=True)):
        assert to_stock[0] in example
        (tmp_path / f"{number}.py").write_text(example + afterwards)
        (tmp_path / f"{number}_stock.py").write_text(example.replace(*to_stock) + afterwards)
    # In a process of their own, since these libraries keep global state.
    environment = os.environ | {"USE_TORCH_XLA": "0", "HF_HUB_OFFLINE": "1", "TPU_SKIP_MDS_QUERY": "1"}
    command = [sys.executable, "-c", COMPARE, "0", "1", "2"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    results = re.findall(r"alike \d (\d+) (\d+)", done.stdout)
    assert len(results) == 3, done.stderr[-3000:]
    # A program that has run more often than it was verified has trained: the backward pass, clipping and the update.
    assert all(int(logged) > 5 for logged, _ in results) and [int(ran) > 2 for _, ran in results[:2]] == [True] * 2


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
