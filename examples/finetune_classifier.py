"""Fine-tune a pretrained text classifier in an ordinary loop, with its two steps under `trainhlo.jit`.

Run: python examples/finetune_classifier.py [reviews.csv] [--lora 4]

The CSV has a column of texts and one of labels. Without a file, it trains on a few hundred made-up reviews.
Run the same command again, also with more --epochs, to go on from the last finished epoch.
"""

import argparse
import contextlib
import csv
import hashlib
import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import trainhlo

NO_LABEL = -100  # of the rows that fill up the last batch; cross_entropy ignores it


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
    """Return the text and the label of each row that has both. The header is the first line with both columns."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines, wanted, rows = list(file), [text_column.lower(), label_column.lower()], []
    for start, separator in itertools.product(range(min(len(lines), 100)), ",;\t|"):
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        with contextlib.suppress(csv.Error):  # it is not this separator
            if [*map((names := [name.strip().lower() for name in next(reader)]).count, wanted)] == [1, 1]:
                break
    else:
        sys.exit(f"{path} has no header with each of {wanted} once: name them with --text-column and --label-column")
    for cells in reader:
        if "".join(cells[len(names) :]).strip():
            sys.exit(f"{path}, line {start + reader.line_num} has too many cells: quote a text with {separator!r}")
        text, label = (dict(zip(names, cells, strict=False)).get(name, "").strip() for name in wanted)
        if text and label.lower() not in ("", "nan") and [text.lower(), label.lower()] != wanted:
            rows.append((text, label.lower()))
    if len(rows) < 5 or not 1 < len({label for _, label in rows}) < len(rows):
        sys.exit(f"{path} has {len(rows)} labelled rows: it needs 5 or more, and two labels or more that recur")
    return rows


def batches(rows: list[tuple[list[int], int]], tokenizer: Any, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Pad each batch to the shortest bucket that holds it, since every new shape costs a program."""
    rows, result = rows + [(rows[-1][0], NO_LABEL)] * (-len(rows) % args.batch_size), []
    for start in range(0, len(rows), args.batch_size):
        ids, labels = zip(*rows[start : start + args.batch_size], strict=True)
        length = min(bucket for bucket in args.buckets if bucket >= max(map(len, ids)))
        padded = tokenizer.pad({"input_ids": ids}, padding="max_length", max_length=length, return_tensors="pt")
        result.append({**padded, "labels": torch.tensor(labels)})
    return result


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


def main(args: argparse.Namespace) -> None:
    rows = read_csv(args.csv, args.text_column, args.label_column) if args.csv else made_up_reviews()
    labels = sorted({label for _, label in rows})
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = make_model(labels, tokenizer, args)
    tokens = tokenizer([text for text, _ in rows], truncation=True, max_length=max(args.buckets)).input_ids
    data = [(ids, labels.index(label)) for ids, (_, label) in zip(tokens, rows, strict=True)]
    random.Random(args.seed).shuffle(data)
    held_out, training = data[: len(data) // 5], data[len(data) // 5 :]
    print(f"{len(training)} texts to train on and {len(held_out)} held out, labelled {', '.join(labels[:10])}")

    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=args.lr)
    objects, saved, done = {"model": model, "optimizer": optimizer}, args.output / "progress.safetensors", (0, 0)
    settings = {name: value for name, value in vars(args).items() if name not in ("csv", "output", "epochs", "runtime")}
    settings["data"] = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
    if saved.exists() and not args.eager:
        earlier, state = json.loads((args.output / "settings.json").read_text()), trainhlo.load_state(saved)
        if changed := [name for name in settings if settings[name] != earlier.get(name)]:
            sys.exit(f"{args.output} has a run with another {changed[0]}: remove it, or choose another --output")
        done = int(state.pop("epochs")), int(state.pop("updates"))
        trainhlo.restore(state, objects)
        print(f"resuming after epoch {done[0]}")
    elif not args.eager:
        args.output.mkdir(parents=True, exist_ok=True)
        (args.output / "settings.json").write_text(json.dumps(settings, indent=2))
    jit = (lambda step: step) if args.eager else trainhlo.jit(runtime=args.runtime)

    @jit
    def accumulate(batch: dict[str, torch.Tensor], count: torch.Tensor) -> float:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        loss = torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")
        (loss / count).backward()
        return loss.item()

    @jit
    def apply() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    updates = done[1]
    for epoch in range(done[0], args.epochs):
        torch.manual_seed(args.seed + epoch)
        model.train()
        shuffled, total = (
            batches(random.Random(f"{args.seed} {epoch}").sample(training, len(training)), tokenizer, args),
            0.0,
        )
        for group in (shuffled[i : i + args.accumulate] for i in range(0, len(shuffled), args.accumulate)):
            count = sum((batch["labels"] != NO_LABEL).sum() for batch in group)
            total += sum(accumulate(batch, count) for batch in group)
            updates += 1
            optimizer.param_groups[0]["lr"] = args.lr * min(updates / (args.warmup + 1), 1)
            apply()
        model.eval()
        with torch.no_grad():
            right = sum((model(**x).logits.argmax(1) == x["labels"]).sum() for x in batches(held_out, tokenizer, args))
        print(f"epoch {epoch + 1}: loss {total / len(training):.4f}, accuracy {right / len(held_out):.2%}", flush=True)
        if not args.eager:
            frozen = [f"model.{name}" for name, weight in model.named_parameters() if not weight.requires_grad]
            counts = {"epochs": epoch + 1, "updates": updates}
            trainhlo.save_state(trainhlo.named_state(objects) | counts, saved, without=frozen)

    if not args.eager:
        (model.merge_and_unload() if args.lora else model).save_pretrained(args.output / "model")
        tokenizer.save_pretrained(args.output / "model")
        print(f"the model is in {args.output / 'model'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", type=Path, nargs="?", help="a UTF-8 file with a header; a fifth of it is held out")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a model's name or folder")
    parser.add_argument("--lora", type=int, nargs="?", const=4, default=0, metavar="RANK", help="train adapters only")
    parser.add_argument("--output", type=Path, default=Path("classifier"), help="for the progress and the model")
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
    except (csv.Error, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {arguments.csv} as CSV in UTF-8: {error}")
    except (trainhlo.Error, OSError) as error:
        sys.exit(str(error))
