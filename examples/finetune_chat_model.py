"""Fine-tune a small chat model with LoRA, on padded batches, with its step under `trainhlo.jit`.

Run: python examples/finetune_chat_model.py [chats.jsonl]

Each line of the file is {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}.
The model learns each chat's last answer. Without a file, it learns to answer a made-up help desk's questions.
"""

import argparse
import json
import random
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import trainhlo

Chat = list[dict[str, str]]
NO_LABEL = -100  # of the prompt and the padding; the loss ignores it


def made_up_chats() -> list[Chat]:
    things = ["printer", "laptop", "desk lamp", "coffee machine", "phone", "monitor", "keyboard", "office door"]
    troubles = ["is broken", "makes a strange noise", "has stopped working again, and I need it by noon", "smells"]
    return [
        [
            {"role": "user", "content": f"My {thing} {trouble}."},
            {"role": "assistant", "content": f"Ticket opened: {thing}. Please do not touch it."},
        ]
        for thing in things
        for trouble in troubles
    ]


def read_chats(path: Path) -> list[Chat]:
    chats = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            messages = json.loads(line)["messages"]
            chat = [{"role": turn["role"].strip().lower(), "content": turn["content"].strip()} for turn in messages]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            form = '{"messages": [{"role": text, "content": text}]}'
            sys.exit(f"{path}, line {number}: expected one {form} on each line ({type(error).__name__}: {error})")
        roles = [turn["role"] for turn in chat]
        if len(roles) < 2 or roles[-1] != "assistant" or set(roles) - {"system", "user", "assistant"}:
            sys.exit(f"{path}, line {number}: expected turns of system, user and, last, assistant, but found {roles}")
        chats.append(chat)
    if len(chats) < 2:
        sys.exit(f"{path} has {len(chats)} chat(s), but one is held out: add some")
    return chats


def tokenize(chat: Chat, tokenizer: Any, max_length: int) -> dict[str, list[int]]:
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True).input_ids
    tokens = tokenizer.apply_chat_template(chat).input_ids
    if len(tokens) > max_length:
        sys.exit(f"the chat {chat[-2]['content'][:40]!r} has {len(tokens)} tokens: shorten it, or raise --max-length")
    # Some templates end a prompt otherwise than they begin an answer.
    start = next((i for i, (a, b) in enumerate(zip(prompt, tokens, strict=False)) if a != b), len(prompt))
    return {"input_ids": tokens, "labels": [NO_LABEL] * start + tokens[start:]}


def main(args: argparse.Namespace) -> None:
    chats = read_chats(args.chats) if args.chats else made_up_chats()
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    held_out, *chats = random.sample(chats, len(chats))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
    if not tokenizer.chat_template:
        sys.exit(f"{args.model} has no chat template: choose a chat model")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [tokenize(chat, tokenizer, args.max_length) for chat in chats]
    # Each length costs a program, so pad to a few. For the same reason, every batch has as many rows.
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=args.pad_to_multiple_of)
    args.output.mkdir(parents=True, exist_ok=True)

    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model: Any = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", r=args.rank, lora_alpha=2 * args.rank)
    )
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=args.lr)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

    def step(batch: dict[str, torch.Tensor]) -> float:
        optimizer.zero_grad()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        return loss.item()

    def answer() -> str:
        """Generate in PyTorch, which sees the weights as they are now."""
        prompt = tokenizer.apply_chat_template(held_out[:-1], add_generation_prompt=True, return_tensors="pt")
        tokens = model.eval().generate(**prompt, max_new_tokens=24, do_sample=False)
        return tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)

    print(f"held out: {held_out[-2]['content']!r}\nbefore:   {answer()!r}")
    train_step = step if args.eager else trainhlo.jit(step, runtime=args.runtime)
    model.train()
    for number in range(args.steps):
        loss = train_step(dict(collate(random.choices(rows, k=args.batch_size))))
        scheduler.step()
        if number % 5 == 0:
            print(f"step {number}: loss {loss:.4f}", flush=True)
    model.save_pretrained(args.output)
    print(f"after:    {answer()!r}\nthe adapters are in {args.output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats", type=Path, nargs="?", help="a JSON Lines file in UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or folder")
    parser.add_argument("--output", type=Path, default=Path("chat_adapters"), help="the folder for the adapters")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=31)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--pad-to-multiple-of", type=int, default=64, metavar="TOKENS")
    parser.add_argument("--max-length", type=int, default=512, metavar="TOKENS")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runtime", default="xla", help="xla, iree or package.module:factory")
    parser.add_argument("--eager", action="store_true", help="to compare: train in PyTorch")
    arguments = parser.parse_args()
    for name in ("rank", "steps", "batch_size", "pad_to_multiple_of", "max_length", "lr"):
        if not getattr(arguments, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    try:
        main(arguments)
    except UnicodeDecodeError as error:
        sys.exit(f"{arguments.chats} is not in UTF-8: {error}")
    except (trainhlo.Error, OSError) as error:
        sys.exit(str(error))
