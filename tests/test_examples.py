"""The examples run as scripts, from another directory."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *args, cwd):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *args], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def losses(output):
    return [float(value) for value in re.findall(r": loss (\d+\.\d+)", output)]


@pytest.mark.parametrize("name", ["schedule_and_resume.py", "custom_op.py", "exporter_from_scratch.py"])
def test_loss_falls(name, tmp_path):
    first, *_, last = losses(run(name, cwd=tmp_path))
    assert last < first / 2


def test_composites_example(tmp_path):
    output = run("composites.py", cwd=tmp_path)
    for part in ("2 x my.gelu_backward", "5 x trainhlo.layer_norm", "2 x trainhlo.attention", "bug is caught"):
        assert part in output


def test_finetuning_a_tiny_model_with_dropout(tmp_path):
    import tokenizers
    import transformers

    words = ["one", "two", "three", "four", "five"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "one"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    config = transformers.LlamaConfig(
        vocab_size=5,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text(" ".join(words * 20))

    options = ["--model", "tiny", "--length", "8", "--steps", "30", "--lr", "0.02", "--verify"]
    first, *_ = losses(run("finetune_language_model.py", "text.txt", *options, cwd=tmp_path))
    ids = torch.arange(5)[None]
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned")(ids, labels=ids).loss < first / 2
    assert (tmp_path / "finetuned" / "loss.png").read_bytes().startswith(b"\x89PNG")
