"""Save checkpoints that survive a kill, and resume exactly where the last one was taken.

Run: python -m torch_xla.examples.train_resnet_checkpoint   (stop it, and run it again)
"""

import os
from argparse import Namespace
from pathlib import Path

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import resnet_flags, whole_number
from torch_xla.examples.trainer import Trainer, resnet_trainer
from tqdm import tqdm

# With other values of these flags, a resumed run would not continue the saved one.
SETTINGS = ("model", "data", "image_size", "batch_size", "lr", "seed")


def save(trainer: Trainer, steps_done: int, args: Namespace) -> None:
    checkpoint = {
        "model": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "rng": xm.get_rng_state(),
        "steps_done": steps_done,
        "settings": {name: getattr(args, name) for name in SETTINGS},
    }
    # Written beside the old file and then renamed, so a kill at any moment leaves a whole checkpoint.
    partial = Path(f"{args.checkpoint}.partial")
    with partial.open("wb") as file:
        xm.save(checkpoint, file)  # type: ignore[arg-type]
        file.flush()
        os.fsync(file.fileno())
    partial.replace(args.checkpoint)


def resume(trainer: Trainer, args: Namespace) -> int:
    """Loads the checkpoint, and returns the number of steps that it has done."""
    try:
        checkpoint = torch.load(args.checkpoint, weights_only=True)
        settings = {name: checkpoint["settings"][name] for name in SETTINGS}
    except Exception:  # a damaged file raises many types
        raise SystemExit(f"{args.checkpoint} is not a checkpoint of this recipe: name another --checkpoint") from None
    for name, saved in settings.items():
        if saved != getattr(args, name):
            flag = f"--{name.replace('_', '-')} {saved}"
            raise SystemExit(f"{args.checkpoint} was trained with {flag}: pass that, or name another --checkpoint")
    trainer.model.load_state_dict(checkpoint["model"])
    trainer.optimizer.load_state_dict(checkpoint["optimizer"])
    xm.set_rng_state(checkpoint["rng"])
    print(f"resuming after {checkpoint['steps_done']} steps")
    return checkpoint["steps_done"]


def train(args: Namespace) -> None:
    device = torch_xla.device()
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes, device)
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    start = resume(trainer, args) if args.checkpoint.exists() else 0
    # The data order follows from the seed and the step number, so the loader has no state to save.
    loader = MpDeviceLoader(Batches(data.train, args, start=start), device)

    for step, (images, labels) in enumerate(tqdm(loader), start):
        loss = trainer.step_fn(images, labels)
        torch_xla.sync()
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")
        if (step + 1) % args.save_every == 0 or step + 1 == args.steps:
            save(trainer, step + 1, args)

    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    parser = resnet_flags(__doc__)
    parser.add_argument("--checkpoint", type=Path, default=Path("resnet_checkpoint.pt"), help="resumed if it exists")
    parser.add_argument("--save-every", type=whole_number(1), default=25, metavar="STEPS", help="steps between saves")
    train(parser.parse_args())
