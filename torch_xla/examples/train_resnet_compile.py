"""Compile the step with torch_xla.compile, or the model with torch.compile.

Run: python -m torch_xla.examples.train_resnet_compile [--compiler dynamo]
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
    if args.compiler == "dynamo":
        # Dynamo traces the model once, not at every step. Forward, backward and update are then separate programs.
        trainer.model.compile(backend="openxla")
        step_fn = trainer.step_fn
    else:
        # With full_graph, whatever would cut the step in two (.item(), a CPU fallback) is an error.
        step_fn = torch_xla.compile(trainer.step_fn, full_graph=True)

    for step, (images, labels) in enumerate(tqdm(loader)):
        loss = step_fn(images, labels)
        torch_xla.sync()  # runs the update under dynamo; torch_xla.compile leaves nothing to run
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    parser = resnet_flags(__doc__)
    parser.add_argument("--compiler", choices=["torch_xla", "dynamo"], default="torch_xla", help="what traces")
    train(parser.parse_args())
