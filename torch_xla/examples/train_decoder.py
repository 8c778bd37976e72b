"""Train a small transformer with AdamW and a learning-rate schedule that causes no recompilation.

Run: python -m torch_xla.examples.train_decoder
"""

import math
from argparse import Namespace

import torch
import torch_xla
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.examples.support.decoder import SIZES, Decoder, load_text, next_token_loss, text_batches
from torch_xla.examples.support.flags import training_flags
from torch_xla.examples.trainer import Trainer
from tqdm import tqdm


def warmup_then_cosine(step: int, steps: int) -> float:
    return min((step + 1) / (steps / 10), (1 + math.cos(math.pi * step / steps)) / 2)


def train(args: Namespace) -> None:
    device = torch_xla.device()
    text, held_out = load_text()
    torch.manual_seed(args.seed)
    model = Decoder(**SIZES[args.model]).to(device)
    # The rate and, with capturable, the step count are tensors on the device: inputs of the graph, not part of it.
    lr = torch.tensor(args.lr).to(device)
    trainer = Trainer(model, torch.optim.AdamW(model.parameters(), lr=lr, capturable=True), next_token_loss)
    loader = MpDeviceLoader(text_batches(text, args.batch_size, args.steps, args.seed), device)

    for step, (tokens, targets) in enumerate(tqdm(loader, total=args.steps)):
        # Sent with shape (1,): torch_xla turns a bare 0 or 1 into a constant, and so into another graph.
        lr.copy_(torch.tensor([args.lr * warmup_then_cosine(step, args.steps)]).to(device)[0])
        loss = trainer.step_fn(tokens, targets)
        torch_xla.sync()
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    with torch.no_grad():
        loss = next_token_loss(model(held_out[:, :-1].to(device)), held_out[:, 1:].to(device))
    print(f"held-out loss {loss.item():.4f}")


if __name__ == "__main__":
    parser = training_flags(__doc__)
    parser.add_argument("--model", choices=SIZES, default="small", help="the decoder's size")
    train(parser.parse_args())
