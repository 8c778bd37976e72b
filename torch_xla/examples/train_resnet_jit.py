"""Keep an ordinary PyTorch loop, and run its step as one StableHLO program.

Run: python -m torch_xla.examples.train_resnet_jit
"""

from argparse import Namespace
from pathlib import Path

import torch
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import resnet_flags
from torch_xla.examples.trainer import resnet_trainer, stateful
from tqdm import tqdm

import trainhlo


def train(args: Namespace) -> None:
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, args.steps, args.lr / 10)
    # The one line that differs from eager PyTorch. The first call exports the step, and verifies it on the runtime.
    step_fn = trainhlo.jit(trainer.step_fn, runtime=args.runtime)

    for step, (images, labels) in enumerate(tqdm(Batches(data.train, args))):
        loss = step_fn(images, labels)
        scheduler.step()
        if step % args.log_every == 0:
            # The weights stay on the runtime until PyTorch needs them, as it does here.
            tqdm.write(f"step {step}: loss {loss.item():.4f} (accuracy {accuracy(trainer.model, data.held_out):.1%})")

    # This replaces the file only once the new one is whole. `trainhlo.restore` loads it.
    trainhlo.save_state(trainhlo.named_state(stateful(trainer)), args.checkpoint)
    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    parser = resnet_flags(__doc__)
    parser.add_argument("--runtime", default="xla", help="xla, iree or package.module:factory")
    parser.add_argument("--checkpoint", type=Path, default=Path("resnet_jit.safetensors"), help="written at the end")
    train(parser.parse_args())
