"""Reads a folder of images, sorted by class and perhaps by split, as cameras, editors and archives leave it."""

import hashlib
import os
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_TRAINING, _VALIDATION, _TEST = ("train", "training"), ("val", "valid", "validation"), ("test", "testing")


def read_splits(root: Path, side: int) -> list[tuple[Tensor, Tensor]]:
    """Return pixels and labels for training and, if the folder has such a split, for evaluation."""
    try:
        splits = [{label: _image_files(folder) for label, folder in split.items()} for split in _layout(root)]
    except OSError as error:
        raise SystemExit(f"{_shown(error.filename)} cannot be read: {error.strerror}") from None
    return [_decode_split(split, side) for split in splits]


def _shown(path: Path | str) -> str:
    return repr(str(path))  # one line, whatever the name holds


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _name(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)  # macOS stores an accent as a character of its own


def _key(folder: Path) -> str:
    return _name(folder).strip().casefold()


def _subfolders(folder: Path) -> list[Path]:
    return sorted((entry for entry in folder.iterdir() if entry.is_dir() and _is_visible(entry.name)), key=_name)


def _layout(root: Path) -> list[dict[int, Path]]:
    """Return each split's folders by label, for root/class, root/split/class or root/class/split."""
    if not root.is_dir():
        raise SystemExit(f"{_shown(root)} is not a folder: --data takes digits, fake, or a folder of class folders")
    if splits := _splits(root):
        classes = _class_folders(splits[0])
        return [dict(enumerate(classes)), *(_labelled_like(classes, split) for split in splits[1:])]
    classes = _class_folders(root)
    for train in (folder for folder in classes if _key(folder) in _TRAINING):  # a vehicle, or a split after all?
        inside = set(map(_key, _subfolders(train)))
        alike = (folder for folder in classes if folder != train and inside & set(map(_key, _subfolders(folder))))
        if other := next(alike, None):
            raise SystemExit(
                f"{_shown(train)} and {_shown(other)} have the same subfolders, so they may be splits or classes: "
                f"rename {other.name!r} to val if they are splits, or {train.name!r} to something else if not"
            )
    by_class = [_splits(folder) for folder in classes]
    if all(len(splits) == 2 for splits in by_class):
        return [dict(enumerate(folders)) for folders in zip(*by_class, strict=True)]
    return [dict(enumerate(classes))]


def _splits(root: Path) -> list[Path]:
    """Return the folders to train on and to evaluate on, or nothing if the subfolders are not splits."""
    folders = _subfolders(root)
    train, validation, test = ([f for f in folders if _key(f) in names] for names in (_TRAINING, _VALIDATION, _TEST))
    others = [folder for folder in folders if folder not in train + validation + test]
    if not folders or (others and not (train and validation + test)):
        return []
    if not train:
        raise SystemExit(f"{_shown(root)} has the split {folders[0].name!r}, but none named train: add or rename one")
    if stray := next((folder for folder in others if any(map(_is_image, _files(folder)))), None):
        raise SystemExit(
            f"{_shown(root)} has the splits {train[0].name!r} and {(validation + test)[0].name!r}, but also images in "
            f"{stray.name!r}, which is no split: move it away, or rename the others if all are classes"
        )
    held_out = validation or test
    if same := next((each for each in (train, held_out) if len(each) > 1), None):
        raise SystemExit(f"{_shown(root)} has both {same[0].name!r} and {same[1].name!r}: merge them, or move one away")
    if validation and test:
        print(f"evaluating on {_shown(validation[0])}; {test[0].name!r} is not used", file=sys.stderr)
    return train + held_out


def _class_folders(root: Path) -> list[Path]:
    if len(folders := _subfolders(root)) < 2:
        raise SystemExit(f"{_shown(root)} needs a subfolder for each of two or more classes, but has {len(folders)}")
    return folders


def _labelled_like(classes: list[Path], split: Path) -> dict[int, Path]:
    """Give the class folders of a held-out split the labels that they have in training. Some may be missing."""
    labels = {spell(folder): label for spell in (_key, _name) for label, folder in enumerate(classes)}
    labelled: dict[int, Path] = {}
    for folder in _subfolders(split):
        if (label := labels.get(_name(folder), labels.get(_key(folder)))) is None:
            raise SystemExit(f"{_shown(folder)} is no class of {_shown(classes[0].parent)}: rename or remove it")
        if labelled.setdefault(label, folder) != folder:
            raise SystemExit(f"{_shown(labelled[label])} and {_shown(folder)} are one class: merge them")
    if not labelled:
        raise SystemExit(
            f"{_shown(split)} has no class folders, so no labels: sort its images into some, "
            f"or give --data {_shown(classes[0].parent)} to hold out a fifth of those"
        )
    return labelled


def _files(folder: Path) -> Iterator[Path]:
    def stop(error: OSError) -> None:
        raise error

    for parent, subfolders, names in os.walk(folder, onerror=stop, followlinks=True):
        here = Path(parent).resolve()
        # A link back to an enclosing folder would repeat its images.
        subfolders[:] = [s for s in subfolders if _is_visible(s) and not here.is_relative_to((here / s).resolve())]
        yield from (Path(parent, name) for name in names if _is_visible(name))


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _image_files(folder: Path) -> list[Path]:
    files = list(_files(folder))
    images = sorted(filter(_is_image, files))
    if not images:
        raise SystemExit(f"the class {_shown(folder)} has no images ({' '.join(SUFFIXES)}): add some or remove it")
    if others := set(files) - set(images):
        print(f"skipping {len(others)} file(s) of other types, such as {_shown(min(others))}", file=sys.stderr)
    return images


def _decode_split(split: dict[int, list[Path]], side: int) -> tuple[Tensor, Tensor]:
    files = [(label, path) for label, paths in split.items() for path in paths]
    decoded = [(label, _decode(path, side)) for label, path in tqdm(files, "reading", leave=False, delay=2)]
    # Ordered by content, so that renaming files changes neither the held-out images nor the batches.
    decoded.sort(key=lambda pair: (pair[0], hashlib.sha256(pair[1].tobytes()).digest()))
    labels, pixels = zip(*decoded, strict=True)
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)


def _decode(path: Path, side: int) -> np.ndarray:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return np.asarray(ImageOps.fit(on_white.convert("RGB"), (side, side)))
    except Exception as error:  # Pillow's decoders raise many types
        raise SystemExit(f"{_shown(path)} is not a readable image ({error}): replace or remove it") from None
