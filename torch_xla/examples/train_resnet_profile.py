"""Record a trace with named spans, and print where the time went.

Run: python -m torch_xla.examples.train_resnet_profile
"""

from argparse import Namespace
from pathlib import Path

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.examples.support.data import Batches, accuracy, load_data
from torch_xla.examples.support.flags import resnet_flags
from torch_xla.examples.support.trace_report import check_writable, trace_report
from torch_xla.examples.trainer import resnet_trainer
from tqdm import tqdm

TRACED_STEPS = 5


def train(args: Namespace) -> None:
    device = torch_xla.device()
    data = load_data(args)
    trainer = resnet_trainer(args, data.classes, device)
    check_writable(args.trace)
    loader = MpDeviceLoader(Batches(data.train, args), device)

    for step, (images, labels) in enumerate(tqdm(loader)):
        # Only the last steps: the first two compile, and a long trace is slow to open.
        if step == max(args.steps - TRACED_STEPS, 0):
            xm.wait_device_ops()
            xp.start_trace(args.trace)
        trainer.optimizer.zero_grad()
        with xp.Trace("forward"):
            loss = trainer.loss_fn(trainer.model(images), labels)
        with xp.Trace("backward"):
            loss.backward()
        with xp.Trace("optimizer"):
            trainer.optimizer.step()
        with xp.Trace("execute"):
            torch_xla.sync(wait=True, reset_scope=False)  # inside a span, a plain sync() raises
        if step % args.log_every == 0:
            tqdm.write(f"step {step}: loss {loss.item():.4f}")

    xp.stop_trace()
    print(trace_report(args.trace, ["forward", "backward", "optimizer", "execute"]))
    print(f"held-out accuracy {accuracy(trainer.model, data.held_out):.1%}")


if __name__ == "__main__":
    parser = resnet_flags(__doc__)
    parser.add_argument("--trace", type=Path, default=Path("resnet_trace"), help="the folder for traces")
    train(parser.parse_args())
