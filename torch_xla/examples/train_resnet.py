"""Train a ResNet on one XLA device: the baseline that the other recipes change.

Run: python -m torch_xla.examples.train_resnet
"""

from argparse import Namespace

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
        loss = trainer.step_fn(images, labels)
        # Nothing has run yet. Ending the graph here makes the whole step one program.
        torch_xla.sync()
        if step % args.log_every == 0:
            # Reading the loss waits for the device, so do it rarely and after the sync.
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    train(resnet_flags(__doc__).parse_args())
