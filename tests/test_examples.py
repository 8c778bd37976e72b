"""The examples run as scripts, from another directory."""

import csv
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_steps

import trainhlo

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *args, cwd):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *args], cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def losses(output):
    return [float(value) for value in re.findall(r": loss (\d+\.\d+)", output)]


@pytest.mark.parametrize("name", ["schedule_and_resume.py", "custom_op.py"])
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


@pytest.fixture(scope="module")
def chat():
    return runpy.run_path(str(EXAMPLES / "finetune_chat_model.py"))


def test_a_tiny_chat_model_learns_as_in_eager_on_two_lengths(chat, tmp_path, monkeypatch, capsys):
    import peft
    import tokenizers
    import transformers

    chats = chat["made_up_chats"]()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = [f"{turn['role']} {turn['content']}" for turns in chats for turn in turns]
    words.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=["end", "?"]))
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}{{ 'assistant' * add_generation_prompt }}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", chat_template=template)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, initializer_range=0.3)
    )
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "tiny")
    labels = chat["tokenize"](chats[0], tokenizer, 64)["labels"]
    assert tokenizer.decode([label for label in labels if label >= 0]).startswith("Ticket opened")

    def train(*flags):
        monkeypatch.setattr(sys, "argv", ["", "--model=tiny", "--pad-to-multiple-of=24", "--lr=0.03", *flags])
        runpy.run_path(str(EXAMPLES / "finetune_chat_model.py"), run_name="__main__")
        return capsys.readouterr().out, peft.load_peft_weights("chat_adapters", "cpu")

    monkeypatch.chdir(tmp_path)
    (ours, adapters), (eager, expected) = train(), train("--eager")
    assert losses(ours) == pytest.approx(losses(eager), abs=2e-3) and losses(ours)[-1] < 0.8 * losses(ours)[0]
    torch.testing.assert_close(adapters, expected, atol=5e-3, rtol=0)
    assert re.search("after: .*", ours)[0] == re.search("after: .*", eager)[0]


TURNS = '{"messages": [{"role": "User", "content": "naïve\u2028"}, {"role": "assistant ", "content": "yes"}]}'


def test_chats_as_people_save_them(chat, tmp_path):
    (tmp_path / "chats.jsonl").write_bytes(f"\ufeff{TURNS}\r\n\r\n{TURNS}\r\n".encode())
    expected = [{"role": "user", "content": "naïve"}, {"role": "assistant", "content": "yes"}]
    assert chat["read_chats"](tmp_path / "chats.jsonl") == [expected] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"[\n{TURNS}\n]", "line 1: expected one"),
        (f"{TURNS}\n{TURNS.replace('assistant', 'user')}", "line 2: .* last, assistant, but found"),
        (TURNS, "has 1 chat"),
    ],
)
def test_bad_chats_are_named(chat, text, message, tmp_path):
    (tmp_path / "chats.jsonl").write_text(text, encoding="utf-8")
    with pytest.raises(SystemExit, match=message):
        chat["read_chats"](tmp_path / "chats.jsonl")


@pytest.fixture(scope="module")
def classifier():
    return runpy.run_path(str(EXAMPLES / "finetune_classifier.py"))


def test_finetuning_a_tiny_classifier_with_lora_and_resuming(classifier, tmp_path):
    import tokenizers
    import transformers

    reviews = classifier["made_up_reviews"]()[:60]
    (tmp_path / "data.csv").write_text("text;label\n" + "".join(f"{text};{label}\n" for text, label in reviews))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(dict(reviews), tokenizers.trainers.WordLevelTrainer(special_tokens=["_", "?"]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="_").save_pretrained(tmp_path / "tiny")
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    dropout = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0, "initializer_range": 0.3}
    torch.manual_seed(0)
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes, **dropout)).save_pretrained(tmp_path / "tiny")

    command = ["finetune_classifier.py", "data.csv", "--model=tiny", "--lora", "--buckets", "16", "48", "--lr=0.01"]
    first, resumed, eager = (run(*command, *more, cwd=tmp_path) for more in (["--epochs=1"], [], ["--eager"]))
    assert "resuming after epoch 1" in resumed and losses(eager)[2] < losses(eager)[0]
    assert losses(first + resumed) == pytest.approx(losses(eager), abs=2e-3)
    assert re.findall("accuracy .*", first + resumed) == re.findall("accuracy .*", eager)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier" / "model")
    assert model.config.id2label == {0: "negative", 1: "positive"}
    with pytest.raises(AssertionError, match="has a run with another seed"):
        run(*command, "--seed=1", cwd=tmp_path)


ROWS = [("good, really", "yes"), ("bad", "no"), ('a "fine" one', "yes"), ("poor;\nsad", "no"), ("naïve", "no")]
BODY = '"good, really"{0}yes\nbad{0}no\n"a ""fine"" one"{0}YES\n"poor;\nsad"{0}no\nnaïve{0} no \nodd{0}\nnone{0}NaN\n'


@pytest.mark.parametrize(
    "text",
    [
        "text,label\n" + BODY.format(","),
        "\ufeffText;Label\n" + BODY.format(";"),
        'Reviews, 2026\n\n"text"\t"label"\n\t\n' + BODY.format("\t") + "\n",
    ],
)
def test_the_classifiers_csv_as_people_save_it(classifier, text, tmp_path):
    (tmp_path / "data.csv").write_text(text, encoding="utf-8")
    assert classifier["read_csv"](tmp_path / "data.csv", "text", "label") == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "has no header"),
        (b"text,label\nfine,\n", "has 0 labelled rows"),
        (b"text,stars\nfine,5\n", "name them with --text-column and --label-column"),
        (b"text,label,Label\n", "each of .* once"),
        (b"text,label\nfine,yes\nwell, fine,yes\n", "line 3 has too many cells"),
        (b'text,label\n"fine,yes\nbad,no\n', "unexpected end of data"),
        (b"text,label\nna\xefve,no\n", "utf-8"),
    ],
)
def test_the_classifiers_bad_csv_is_named(classifier, data, message, tmp_path):
    (tmp_path / "data.csv").write_bytes(data)
    with pytest.raises((SystemExit, csv.Error, UnicodeDecodeError), match=message):
        classifier["read_csv"](tmp_path / "data.csv", "text", "label")


@pytest.mark.sweep
def test_the_ladder_says_what_unlocks_a_rung(tmp_path):
    shutil.copy(EXAMPLES.with_name("tools") / "toy_chip.py", tmp_path)
    (tmp_path / "mine.py").write_text("from toy_chip import chip\nmake = chip(lacks=['log'])\n")
    flags = "--runtime=mine:make", "--rungs", "linear", "classifier", "adam"
    done = subprocess.run(
        [sys.executable, EXAMPLES / "bring_up.py", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "To unlock classifier: add stablehlo.log." in done.stdout, done.stderr
    assert re.match(r"1. linear +passes, with add, .*\n3. classifier +fails", done.stdout)
    ops = (EXAMPLES.with_name("tools") / "toy_ops.txt").read_text()
    (tmp_path / "ops.txt").write_text(ops.replace(", log\n", "\n"))
    assert run("bring_up.py", *flags, "--supported=ops.txt", cwd=tmp_path).count("passes") == 3


def test_a_command_line_compiler_is_a_runtime(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def step(state, x, mask):
        return {"w": state["w"] * x, "count": state["count"] + mask.sum()}, (x.astype("bfloat16"), ~mask)

    state = {"w": np.ones((2, 3), "f"), "count": np.array(2**40)}
    exported = toy_steps.from_jax(step, state, np.float32([1, 2, 3]), np.array([True, False]))
    arguments, results = trainhlo.module_types(exported.module)
    assert (tuple(arguments), tuple(results)) == (exported.signature.arguments, exported.signature.results)
    trainhlo.verify(exported, "command_line_runtime:make")


def test_a_llama_on_a_mesh_is_killed_and_resumes_on_another(tmp_path):
    rows = [line.split() for line in toy_steps.python(EXAMPLES / "llama_on_a_mesh.py", cwd=tmp_path).splitlines()]
    steps = [row for row in rows if row[0] in ("2x2", "1x4")]
    assert [(row[0], int(row[1])) for row in steps] == [("2x2", n) for n in range(1, 7)] + [
        ("1x4", n) for n in range(5, 13)
    ]
    on_mesh, alone = np.float64([row[2:] for row in steps]).T
    np.testing.assert_allclose(on_mesh, alone, rtol=1e-4)
    assert on_mesh[-1] < on_mesh[0] - 0.1
