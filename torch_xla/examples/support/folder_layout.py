"""Tells the classes of a folder of images from its splits, which torchvision's `ImageFolder` leaves to its caller."""

import sys
import unicodedata
from pathlib import Path

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_TRAINING, _VALIDATION, _TEST = ("train", "training"), ("val", "valid", "validation"), ("test", "testing")


def shown(path: Path | str) -> str:
    return repr(str(path))  # one line, whatever the name holds


def is_visible(path: Path) -> bool:
    return not any(name.startswith(".") or name.lower() in _CLUTTER for name in path.parts)


def is_image(path: Path) -> bool:
    return is_visible(path) and path.suffix.lower() in SUFFIXES


def _name(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)  # macOS stores an accent as a character of its own


def _key(folder: Path) -> str:
    return _name(folder).strip().casefold()


def _subfolders(folder: Path) -> list[Path]:
    return sorted((entry for entry in folder.iterdir() if entry.is_dir() and is_visible(Path(entry.name))), key=_name)


def find_splits(root: Path) -> list[dict[int, Path]]:
    """Return each split's folders by label, for root/class, root/split/class or root/class/split."""
    if not root.is_dir():
        raise SystemExit(f"{shown(root)} is not a folder: --data takes digits, fake, or a folder of class folders")
    if splits := _splits(root):
        classes = _class_folders(splits[0])
        return [dict(enumerate(classes)), *(_labelled_like(classes, split) for split in splits[1:])]
    classes = _class_folders(root)
    for train in (folder for folder in classes if _key(folder) in _TRAINING):  # a vehicle, or a split after all?
        inside = set(map(_key, _subfolders(train)))
        alike = (folder for folder in classes if folder != train and inside & set(map(_key, _subfolders(folder))))
        if other := next(alike, None):
            raise SystemExit(
                f"{shown(train)} and {shown(other)} have the same subfolders, so they may be splits or classes: "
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
        raise SystemExit(f"{shown(root)} has the split {folders[0].name!r}, but none named train: add or rename one")
    if stray := next(
        (folder for folder in others if any(is_image(path.relative_to(root)) for path in folder.rglob("*"))), None
    ):
        raise SystemExit(
            f"{shown(root)} has the splits {train[0].name!r} and {(validation + test)[0].name!r}, but also images in "
            f"{stray.name!r}, which is no split: move it away, or rename the others if all are classes"
        )
    held_out = validation or test
    if same := next((each for each in (train, held_out) if len(each) > 1), None):
        raise SystemExit(f"{shown(root)} has both {same[0].name!r} and {same[1].name!r}: merge them, or move one away")
    if validation and test:
        print(f"evaluating on {shown(validation[0])}; {test[0].name!r} is not used", file=sys.stderr)
    return train + held_out


def _class_folders(root: Path) -> list[Path]:
    if len(folders := _subfolders(root)) < 2:
        raise SystemExit(f"{shown(root)} needs a subfolder for each of two or more classes, but has {len(folders)}")
    return folders


def _labelled_like(classes: list[Path], split: Path) -> dict[int, Path]:
    """Give the class folders of a held-out split the labels that they have in training. Some may be missing."""
    labels = {spell(folder): label for spell in (_key, _name) for label, folder in enumerate(classes)}
    labelled: dict[int, Path] = {}
    for folder in _subfolders(split):
        if (label := labels.get(_name(folder), labels.get(_key(folder)))) is None:
            raise SystemExit(f"{shown(folder)} is no class of {shown(classes[0].parent)}: rename or remove it")
        if labelled.setdefault(label, folder) != folder:
            raise SystemExit(f"{shown(labelled[label])} and {shown(folder)} are one class: merge them")
    if not labelled:
        raise SystemExit(
            f"{shown(split)} has no class folders, so no labels: sort its images into some, "
            f"or give --data {shown(classes[0].parent)} to hold out a fifth of those"
        )
    return labelled
