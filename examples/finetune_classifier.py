"""Fine-tune a pretrained text classifier through one exported job: accumulate, apply and evaluate.

Run: python examples/finetune_classifier.py [reviews.csv] [--lora 4]

The CSV has a column of texts and one of labels. Without a file, it trains on a few hundred made-up reviews.
Run the same command again, also with more --epochs, to go on from the last finished epoch.
"""

import argparse
import csv
import hashlib
import json
import random
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import trainhlo

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # token ids, their mask, and labels
NO_LABEL = -100  # of the rows that fill up a bucket's last batch; cross_entropy ignores it
SEPARATOR = r"[,;\t|]"


def made_up_reviews() -> list[tuple[str, str]]:
    """Reviews in which the last verdict counts, so that no single word gives the label away."""
    things = ["the plot", "the acting", "this book", "our room", "the service", "the soup", "the music", "the ending"]
    words = {
        "positive": ["great", "lovely", "superb", "charming", "a delight", "first rate", "well worth the money"],
        "negative": ["awful", "dull", "dreadful", "clumsy", "a mess", "second rate", "a waste of money"],
    }
    asides = ["", "to be honest, ", "we went on a rainy evening with two old friends from school, and ", "all in all, "]
    draw, reviews = random.Random(0), dict[str, str]()
    while len(reviews) < 400:
        first, last = draw.choices(list(words), k=2)
        doubt = f"i had heard that {draw.choice(things)} was {draw.choice(words[first])}. " * draw.randint(0, 1)
        reviews[f"{doubt}{draw.choice(asides)}{draw.choice(things)} was {draw.choice(words[last])}."] = last
    return list(reviews.items())


def read_csv(path: Path, text_column: str, label_column: str) -> list[tuple[str, str]]:
    """Return each row's text and label. The header is the first line that has both columns, in any letter case."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(file)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path} as UTF-8 text: {error}")
    cells = [[cell.strip(' "\r\n').lower() for cell in re.split(SEPARATOR, line)] for line in lines[:100]]
    if not any(map(any, cells)):
        sys.exit(f"{path} is empty: it needs a header with {text_column} and {label_column}, and a row for each text")
    wanted = [text_column.lower(), label_column.lower()]
    start = max(range(len(cells)), key=lambda line: (len(set(wanted) & set(cells[line])), any(cells[line])))
    for name, flag in zip(wanted, ("--text-column", "--label-column"), strict=True):
        if (count := cells[start].count(name)) != 1:
            found = f"{count or 'no'} columns named {name!r}" if count else f"no column {name!r}"
            sys.exit(f"{path} has {found}; line {start + 1} is {lines[start].strip()[:200]!r}. Name one with {flag}")

    separator = max(re.findall(SEPARATOR, lines[start]), key=lines[start].count)
    reader, rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True), []
    try:
        header = [cell.strip().lower() for cell in next(reader)]
        for row in (row for row in reader if "".join(row).strip()):
            if "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has more cells than the header; put a text that holds {separator!r} in quotes")
            text, label = (dict(zip(header, row, strict=False)).get(name, "").strip() for name in wanted)
            if not text or not label:
                raise csv.Error(f"it has no {wanted[bool(text)]}")
            rows += [] if [text.lower(), label.lower()] == wanted else [(text, label.lower())]
    except csv.Error as error:
        sys.exit(f"{path}, line {start + reader.line_num}: {error}")
    if len(rows) < 5 or len(labels := {label for _, label in rows}) < 2 or len(labels) == len(rows):
        sys.exit(f"{path} has {len(rows)} rows below its header: it needs 5 or more, and two labels or more that recur")
    return rows


def make_batches(rows: list[tuple[list[int], int]], tokenizer: Any, args: argparse.Namespace) -> list[Batch]:
    """Pad each text to the shortest bucket that holds it. Every bucket is then one shape."""
    buckets: dict[int, list[tuple[list[int], int]]] = {}
    for ids, label in rows:
        buckets.setdefault(min(length for length in args.buckets if length >= len(ids)), []).append((ids, label))
    batches: list[Batch] = []
    for length, members in sorted(buckets.items()):
        members += [(members[0][0], NO_LABEL)] * (-len(members) % args.batch_size)
        padded = [each + [tokenizer.pad_token_id] * (length - len(each)) for each, _ in members]
        mask = [[1] * len(each) + [0] * (length - len(each)) for each, _ in members]
        columns = (torch.tensor(column).split(args.batch_size) for column in (padded, mask, [x for _, x in members]))
        batches += zip(*columns, strict=True)
    return batches


def updates_of(epoch: int, rows: list[Any], tokenizer: Any, args: argparse.Namespace) -> list[list[tuple[Any, ...]]]:
    """Shuffle an epoch into updates, and give each micro-batch the number of texts in its update."""
    draw = random.Random(f"{args.seed} {epoch}")
    batches = make_batches(draw.sample(rows, len(rows)), tokenizer, args)
    draw.shuffle(batches)
    groups = [batches[start : start + args.accumulate] for start in range(0, len(batches), args.accumulate)]
    return [[(*batch, sum((each[2] != NO_LABEL).sum() for each in group)) for batch in group] for group in groups]


def make_model(labels: list[str], tokenizer: Any, args: argparse.Namespace) -> Any:
    names: dict[str, Any] = {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: i for i, label in enumerate(labels)},
    }
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model, dtype=torch.float32, ignore_mismatched_sizes=True, pad_token_id=tokenizer.pad_token_id, **names
    )
    if args.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear"))
        for name, weight in model.named_parameters():
            if {"classifier", "score"} & set(name.split(".")):  # the new head
                weight.requires_grad_()
    return model


def make_steps(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Callable[..., Any]]:
    """The job, in ordinary PyTorch."""

    def accumulate(ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
        model.train()
        logits = model(input_ids=ids, attention_mask=mask).logits
        loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        (loss / count).backward()
        return loss.detach()

    def apply() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        model.eval()
        return (model(input_ids=ids, attention_mask=mask).logits.argmax(1) == labels).sum()

    return {"accumulate": accumulate, "apply": apply, "evaluate": evaluate}


def claim_output(rows: list[tuple[str, str]], args: argparse.Namespace) -> None:
    """Write this run's settings, or stop if the folder has a run with others."""
    settings = {name: value for name, value in vars(args).items() if name not in ("csv", "output", "epochs", "runtime")}
    settings["data"] = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
    path = args.output / "settings.json"
    if (args.output / "job").exists():
        old = json.loads(path.read_text()) if path.exists() else {}
        if changed := [name for name in settings if settings[name] != old.get(name)]:
            sys.exit(f"{args.output} has a run with another {changed[0]}: remove it, or choose another --output")
    else:
        args.output.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings, indent=2))


def megabytes(path: Path) -> str:
    return f"{sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6:.1f} MB"


def main(args: argparse.Namespace) -> None:
    rows = read_csv(args.csv, args.text_column, args.label_column) if args.csv else made_up_reviews()
    labels = sorted({label for _, label in rows})
    torch.manual_seed(args.seed)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model = make_model(labels, tokenizer, args)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load --model {args.model}: {error}")
    tokens = tokenizer([text for text, _ in rows], truncation=True, max_length=max(args.buckets)).input_ids
    data = [(ids, labels.index(label)) for ids, (_, label) in zip(tokens, rows, strict=True)]
    random.Random(args.seed).shuffle(data)
    held_out, training = data[: len(data) // 5], data[len(data) // 5 :]
    tests = make_batches(held_out, tokenizer, args)
    print(f"{len(training)} texts to train on and {len(held_out)} held out, labelled {', '.join(labels[:10])}")

    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / (args.warmup + 1), 1))
    steps = make_steps(model, optimizer)

    def report(epoch: int, loss: float, right: int) -> None:
        print(f"epoch {epoch + 1}: loss {loss / len(training):.4f}, accuracy {right / len(held_out):.2%}", flush=True)

    if args.eager:
        for epoch in range(args.epochs):
            total = 0.0
            for update in updates_of(epoch, training, tokenizer, args):
                total += sum(float(steps["accumulate"](*batch)) for batch in update)
                steps["apply"]()
                scheduler.step()
            report(epoch, total, sum(int(steps["evaluate"](*batch)) for batch in tests))
        return

    claim_output(rows, args)
    job_path, progress_path = args.output / "job", args.output / "progress.safetensors"
    if not job_path.exists():
        # Examples of one shape count once, so whole epochs will do.
        micro_batches = [batch for update in updates_of(0, training, tokenizer, args) for batch in update]
        examples: dict[str, list[Any]] = {"accumulate": micro_batches, "apply": [()], "evaluate": tests}
        began = time.perf_counter()
        trainhlo.export_steps(
            {name: (steps[name], examples[name]) for name in steps},
            state={"model": model, "optimizer": optimizer},
            seed=args.seed,
        ).save(job_path)
        print(f"exported {job_path} in {time.perf_counter() - began:.0f} s: {megabytes(job_path)}", flush=True)

    job = trainhlo.load(job_path)
    accumulate, apply, evaluate = (job[name].compile(args.runtime) for name in steps)
    saved = trainhlo.load_state(progress_path) if progress_path.exists() else {}
    finished, scheduler.last_epoch = int(saved.pop("epochs", 0)), int(saved.pop("updates", 0))
    state = job.initial_state | saved
    if finished:
        print(f"resuming after epoch {finished}")
    for epoch in range(finished, args.epochs):
        total, right = 0.0, 0
        for update in updates_of(epoch, training, tokenizer, args):
            for batch in update:
                state, loss = accumulate(state, *batch)
                total += float(loss)
            state, _ = apply(state)
            state = trainhlo.step_scheduler(scheduler, state)
        for batch in tests:
            state, count = evaluate(state, *batch)
            right += int(count)
        counts = {"epochs": epoch + 1, "updates": scheduler.last_epoch}
        trainhlo.save_state(state | counts, progress_path, without=job.frozen)
        report(epoch, total, right)

    trainhlo.restore(state, {"model": model})
    (model.merge_and_unload() if args.lora else model).save_pretrained(args.output / "model")
    tokenizer.save_pretrained(args.output / "model")
    print(f"the model is in {args.output / 'model'}; a checkpoint takes {megabytes(progress_path)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path, nargs="?", help="a UTF-8 file with a header; a fifth of it is held out")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a model's name or folder")
    parser.add_argument("--lora", type=int, nargs="?", const=4, default=0, metavar="RANK", help="train adapters only")
    parser.add_argument("--output", type=Path, default=Path("classifier"), help="for the job, progress and model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="texts in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches for each update")
    parser.add_argument("--buckets", type=int, nargs="+", default=[16, 48, 128], help="lengths; longer texts are cut")
    parser.add_argument("--lr", type=float, help="by default 5e-5, and 1e-3 with --lora")
    parser.add_argument("--warmup", type=int, default=5, help="updates over which the rate rises")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runtime", default="xla", help="xla, iree or package.module:factory")
    parser.add_argument("--eager", action="store_true", help="to compare: train in PyTorch, and save nothing")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.batch_size, arguments.accumulate, min(arguments.buckets) - 2) < 1:
        parser.error("--epochs, --batch-size and --accumulate must be at least 1, and --buckets at least 3")
    if min(arguments.lora, arguments.warmup, arguments.lr or 0) < 0:
        parser.error("--lora, --warmup and --lr cannot be negative")
    if arguments.lr is None:
        arguments.lr = 1e-3 if arguments.lora else 5e-5
    try:
        main(arguments)
    except (trainhlo.Error, OSError) as error:
        sys.exit(str(error))
