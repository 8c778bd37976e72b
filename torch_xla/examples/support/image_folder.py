"""Reads a folder of images with torchvision's `ImageFolder`, as cameras, editors and archives leave it."""

import hashlib
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch_xla.examples.support.folder_layout import SUFFIXES, find_splits, is_image, is_visible, shown
from torchvision.datasets import ImageFolder
from tqdm import tqdm


def read_splits(root: Path, side: int) -> list[tuple[Tensor, Tensor]]:
    """Return pixels and labels for training and, if the folder has such a split, for evaluation."""
    try:
        splits = [_Split(root, folders, side) for folders in find_splits(root)]
    except OSError as error:
        raise SystemExit(f"{shown(error.filename)} cannot be read: {error.strerror}") from None
    return [_in_memory(split) for split in splits]


class _Split(ImageFolder):
    """The images of some class folders. `folders` has those by label."""

    def __init__(self, root: Path, folders: dict[int, Path], side: int) -> None:
        self._folders, self._skipped = folders, list[Path]()
        self._circles = [link for folder in folders.values() for link in _circles(root, folder)]
        super().__init__(root, loader=partial(_decode, side=side), is_valid_file=self._is_wanted, allow_empty=True)
        if empty := [folders[label] for label in sorted(folders.keys() - self.targets)]:
            raise SystemExit(f"the class {shown(empty[0])} has no images ({' '.join(SUFFIXES)}): add some or remove it")
        if skipped := self._skipped:
            print(f"skipping {len(skipped)} file(s) of other types, such as {shown(skipped[0])}", file=sys.stderr)

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        labels = {str(folder.relative_to(directory)): label for label, folder in self._folders.items()}
        return list(labels), labels

    def _is_wanted(self, file: str) -> bool:
        if any(map(Path(file).is_relative_to, self._circles)):  # these would repeat the images
            return False
        inside = Path(file).relative_to(self.root)
        if is_visible(inside) and not is_image(inside):
            self._skipped.append(Path(file))
        return is_image(inside)


def _circles(root: Path, folder: Path) -> list[Path]:
    """Return a class's links back to an enclosing folder, and stop at what ImageFolder cannot walk.

    It skips an unreadable subfolder without a word, and never ends where circles of links cross.
    """

    def stop(error: OSError) -> None:
        raise error

    circles = []
    for parent, names, _ in os.walk(folder, onerror=stop, followlinks=True):
        for path in [Path(parent, name) for name in names]:
            way = (root / above for above in path.relative_to(root).parents)
            if any(above.resolve().is_relative_to(path.resolve()) for above in way):
                circles.append(path)
                names.remove(path.name)
    outside = folder.parent.resolve(), folder.resolve().parent  # these differ if the class's folder is a link
    if circles[1:] or any(above.is_relative_to(link.resolve()) for link in circles for above in outside):
        raise SystemExit(f"{shown(circles[0])} is a link to a folder that holds it: remove the link")
    return circles


def _in_memory(split: ImageFolder) -> tuple[Tensor, Tensor]:
    # Ordered by content, so that renaming files changes neither the held-out images nor the batches.
    samples = (split[index] for index in tqdm(range(len(split)), "reading", leave=False, delay=2))
    pixels, labels = zip(*sorted(samples, key=lambda x: (x[1], hashlib.sha256(x[0].tobytes()).digest())), strict=True)
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)


def _decode(path: str, side: int) -> np.ndarray:
    """Show an image as a viewer does. torchvision's loader ignores rotation, transparency and 16 bits."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(ImageOps.fit(on_white.convert("RGB"), (side, side)))
    except Exception as error:  # Pillow's decoders raise many types
        raise SystemExit(f"{shown(path)} is not a readable image ({error}): replace or remove it") from None
