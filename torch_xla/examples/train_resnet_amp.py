"""Compute in bfloat16 with autocast, and keep the weights in float32.

Run: python -m torch_xla.examples.train_resnet_amp
"""

from argparse import Namespace

import torch
import torch_xla
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import resnet_flags
from torch_xla.examples.trainer import resnet_trainer
from tqdm import tqdm


def train(args: Namespace) -> None:
    device = torch_xla.device()
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes, device)
    loader = MpDeviceLoader(Batches(data.train, args), device)

    for step, (images, labels) in enumerate(tqdm(loader)):
        trainer.optimizer.zero_grad()
        # torch_xla.amp.autocast raises on CPU; this form does not. bfloat16 has float32's range, so no loss scaling.
        with torch.autocast("xla", dtype=torch.bfloat16):
            loss = trainer.loss_fn(trainer.model(images).float(), labels)
        loss.backward()
        trainer.optimizer.step()
        torch_xla.sync()
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    train(resnet_flags(__doc__).parse_args())
