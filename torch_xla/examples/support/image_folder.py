"""Reads a folder with one subfolder for each class, as cameras, editors and archives leave it."""

import hashlib
import os
import sys
import unicodedata
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def read_image_folder(root: Path, side: int) -> tuple[Tensor, Tensor]:
    """Return uint8 pixels (images, 3, side, side), and labels that number the subfolders by name."""
    try:
        classes = [_image_files(folder) for folder in _class_folders(root)]
    except OSError as error:
        raise SystemExit(f"{_shown(error.filename)} cannot be read: {error.strerror}") from None
    files = [(label, path) for label, paths in enumerate(classes) for path in paths]
    decoded = [(label, _decode(path, side)) for label, path in tqdm(files, "reading", leave=False, delay=2)]
    # Ordered by content, so that renaming files changes neither the held-out images nor the batches.
    decoded.sort(key=lambda pair: (pair[0], hashlib.sha256(pair[1].tobytes()).digest()))
    labels, pixels = zip(*decoded, strict=True)
    return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)


def _shown(path: Path | str) -> str:
    return repr(str(path))  # one line, whatever the name holds


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _class_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        raise SystemExit(f"{_shown(root)} is not a folder: --data takes digits, fake, or a folder of class folders")
    folders = [entry for entry in root.iterdir() if entry.is_dir() and _is_visible(entry.name)]
    if len(folders) < 2:
        raise SystemExit(f"{_shown(root)} needs a subfolder for each of two or more classes, but has {len(folders)}")
    # macOS stores an accent as a character of its own, which would sort elsewhere.
    return sorted(folders, key=lambda folder: unicodedata.normalize("NFC", folder.name))


def _image_files(folder: Path) -> list[Path]:
    def stop(error: OSError) -> None:
        raise error

    files = []
    for parent, subfolders, names in os.walk(folder, onerror=stop, followlinks=True):
        here = Path(parent).resolve()
        # A link back to an enclosing folder would repeat its images.
        subfolders[:] = [s for s in subfolders if _is_visible(s) and not here.is_relative_to((here / s).resolve())]
        files += [Path(parent, name) for name in names if _is_visible(name)]
    images = sorted(path for path in files if path.suffix.lower() in SUFFIXES)
    if not images:
        raise SystemExit(f"the class {_shown(folder)} has no images ({' '.join(SUFFIXES)}): add some or remove it")
    if others := set(files) - set(images):
        print(f"skipping {len(others)} file(s) of other types, such as {_shown(min(others))}", file=sys.stderr)
    return images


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
