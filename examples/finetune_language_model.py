"""Fine-tune a pretrained language model on a text file, training only through the exported step.

Run: python examples/finetune_language_model.py notes.txt --output finetuned

It saves the model, samples from it, and draws the loss beside that of the same training in eager PyTorch.
The two draw different dropout masks, so the curves follow each other without being equal.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import trainhlo


def read_batches(args: argparse.Namespace, tokenizer: Any) -> torch.Tensor:
    """Random windows of the text, as (steps, batch size, length)."""
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {args.text} as UTF-8 text: {error}")
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < args.length:
        sys.exit(f"{args.text} has {len(ids)} tokens, fewer than --length {args.length}")
    windows = ids.unfold(0, args.length, 1)
    return windows[torch.randint(len(windows), (args.steps, args.batch_size))]


def make_training(model: Any, args: argparse.Namespace) -> tuple[Callable[..., torch.Tensor], Any, Any]:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.lr)
    scheduler = get_linear_schedule_with_warmup(optimizer, max(args.steps // 10, 1), args.steps)

    def step_fn(ids: torch.Tensor) -> torch.Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step_fn, optimizer, scheduler


def train_exported(model: Any, batches: torch.Tensor, args: argparse.Namespace) -> list[float]:
    step_fn, optimizer, scheduler = make_training(model, args)
    objects = {"model": model, "optimizer": optimizer}
    exported = trainhlo.export(step_fn, (batches[0],), state=objects, seed=args.seed, reference=args.verify)
    if args.verify:
        print(trainhlo.verify(exported))
    step, state, losses = exported.compile(), exported.initial_state, []
    for index, ids in enumerate(batches):
        state, loss = step(state, ids)
        state = trainhlo.step_scheduler(scheduler, state)
        losses.append(float(loss))
        if index % 10 == 0 or index == len(batches) - 1:
            print(f"step {index}: loss {losses[-1]:.4f}", flush=True)
    trainhlo.restore(state, objects)
    return losses


def train_eager(model: Any, batches: torch.Tensor, args: argparse.Namespace) -> list[float]:
    step_fn, _, scheduler = make_training(model, args)
    losses = []
    for ids in batches:
        losses.append(step_fn(ids).item())
        scheduler.step()
    return losses


def draw(exported: list[float], eager: list[float], title: str, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 3.2), layout="constrained")
    axes.plot(eager, label="eager PyTorch", color="0.6", linewidth=3)
    axes.plot(exported, label="exported StableHLO step", color="tab:blue", linewidth=1.2)
    axes.set(xlabel="step", ylabel="training loss")
    axes.set_title(title, parse_math=False)
    axes.legend()
    figure.savefig(path, dpi=110)


def main(args: argparse.Namespace) -> None:
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    batches = read_batches(args, tokenizer)
    args.output.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    untrained = copy.deepcopy(model)

    losses = train_exported(model, batches, args)
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    prompt = batches[0, :1, :8]
    sample = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=40, do_sample=True)
    print(f"sample: {tokenizer.decode(sample[0])!r}")

    eager_losses = train_eager(untrained, batches, args)
    draw(losses, eager_losses, f"Fine-tuning {Path(args.model).name}", args.output / "loss.png")
    print(f"last loss {losses[-1]:.4f}, eager {eager_losses[-1]:.4f}; the model and loss.png are in {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model's name or folder")
    parser.add_argument("--output", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in each window")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verify", action="store_true", help="check the step against eager first; needs more memory")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch_size, arguments.length - 1) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2")
    main(arguments)
