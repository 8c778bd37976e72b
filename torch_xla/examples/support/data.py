"""Images for the recipes: scikit-learn's digits, synthetic ones, or a folder."""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import BatchSampler, Dataset, DistributedSampler
from torch_xla.examples.support.image_folder import read_splits

Batch = tuple[Tensor, Tensor]
BATCH_NAMES = ("images", "labels")


@dataclass
class Images(Dataset[Batch]):
    source: str
    pixels: Tensor  # uint8, (images, 3, side, side)
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | list[int]) -> Batch:
        return self.pixels[index] / 127.5 - 1, self.labels[index]


@dataclass
class Data:
    train: Images
    held_out: Images
    classes: int


def load_data(args: Namespace) -> Data:
    """Read all images now, since an error in the device loader's thread would only end the loop early."""
    if args.data == "digits":
        splits = [_digits(args.image_size)]
    elif args.data == "fake":
        splits = [_noisy_patterns(args.image_size, count=max(1280, 20 * args.batch_size))]
    else:
        splits = read_splits(Path(args.data).expanduser(), args.image_size)
    pixels, labels = splits[0]
    if len(splits) == 1:  # every fifth image of each class is held out, whatever the seed
        by_class, is_held_out = labels.argsort(stable=True), torch.arange(len(labels)) % 5 == 0
        splits = [(pixels[i], labels[i]) for i in (by_class[~is_held_out], by_class[is_held_out])]
    train, held_out = (Images(args.data, *split) for split in splits)
    return Data(train, held_out, classes=int(labels.max()) + 1)


def _digits(side: int) -> Batch:
    from sklearn.datasets import load_digits  # slow to import, and only this source needs it

    digits = load_digits()
    grey = F.interpolate(torch.from_numpy(digits.images)[:, None].float() / 16, size=side, mode="bilinear")
    return (grey * 255).round().byte().expand(-1, 3, -1, -1), torch.from_numpy(digits.target).long()


def _noisy_patterns(side: int, count: int) -> Batch:
    """Make one coarse pattern for each of ten classes, under noise, so that there is something to learn."""
    generator = torch.Generator().manual_seed(0)
    patterns = F.interpolate(torch.rand(10, 3, 4, 4, generator=generator), size=side)
    labels = torch.arange(count) % 10
    noise = torch.randint(128, (count, 3, side, side), generator=generator, dtype=torch.uint8)
    return (patterns * 127).byte()[labels] + noise, labels


class Batches:
    """The batches of steps `start` to `args.steps`. Their order depends only on the seed and the sampler."""

    def __init__(self, images: Images, args: Namespace, sampler: DistributedSampler | None = None, start: int = 0):
        self.images = images
        self.steps = range(start, args.steps)
        self.sampler = DistributedSampler(images, 1, rank=0, seed=args.seed) if sampler is None else sampler
        # A short last batch is dropped: each new shape costs a compilation, and an exported step refuses it.
        self.epoch = BatchSampler(self.sampler, args.batch_size, drop_last=True)
        if not len(self.epoch):
            replicas = self.sampler.num_replicas
            raise SystemExit(
                f"{images.source} has {len(images)} training images besides the held-out ones, fewer than one "
                f"batch of {args.batch_size}{f' for each of {replicas} replicas' if replicas > 1 else ''}: "
                "lower --batch-size or add images"
            )

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        for indices in itertools.islice(self._shuffled_epochs(), self.steps.start, self.steps.stop):
            yield self.images[indices]

    def _shuffled_epochs(self) -> Iterator[list[int]]:
        for epoch in itertools.count():
            self.sampler.set_epoch(epoch)
            yield from self.epoch


@torch.no_grad()
def accuracy(model: nn.Module, images: Images, batch_size: int = 120) -> float:
    device, was_training = next(model.parameters()).device, model.training
    model.eval()
    correct = 0
    for start in range(0, len(images), batch_size):
        pixels, labels = images[start : start + batch_size]
        correct += int((model(pixels.to(device)).cpu().argmax(dim=1) == labels).sum())
    model.train(was_training)
    return correct / len(images)
