"""The data sources and the shared flags."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch_xla.examples.support.data import Batches, load_data
from torch_xla.examples.support.flags import export_flags
from torch_xla.examples.support.image_folder import read_splits


def picture(seed, grey=False):
    """Four flat quadrants, which JPEG keeps well, and which show a rotation."""
    colours = np.random.default_rng(seed).integers(0, 256, (2, 2, 1 if grey else 3), dtype=np.uint8)
    return Image.fromarray(np.broadcast_to(colours, (2, 2, 3)).repeat(16, 0).repeat(16, 1))


def write(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def turned_with_exif(image):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


@pytest.fixture
def clean(tmp_path):
    for label, name in enumerate(["cafe", "dog"]):
        for i in range(5):
            write(tmp_path / "clean" / name / f"{i}.png", picture(10 * label + i, grey=i < 2))
    return tmp_path / "clean"


def test_messy_folder_gives_the_same_data_as_a_clean_one(tmp_path, clean, args):
    messy = tmp_path / "mes photos [2024]"
    for label, name in enumerate(["cafe\u0301 noir", "dog"]):
        grey, deep, alpha, palette, turned = (picture(10 * label + i, grey=i < 2) for i in range(5))
        folder = messy / name
        write(folder / "z grey.PNG", grey.convert("L"))
        write(folder / "y 16 bit.png", Image.fromarray(np.asarray(deep.convert("L")).astype(np.uint16) * 257))
        write(folder / "été" / "alpha.png", alpha.convert("RGBA"))
        write(folder / "palette.gif", palette.quantize(4))
        turned, options = turned_with_exif(turned)
        write(folder / "a turned.png", turned, **options)
        for clutter in (".DS_Store", "._a turned.png", "Thumbs.db", "notes.txt"):
            (folder / clutter).write_text("not an image")
        (folder / "again").symlink_to(folder)
        write(folder / ".thumbnails" / "0.png", picture(99))
    write(messy / "__MACOSX" / "dog" / "0.png", picture(99))
    write(messy / ".git" / "0.png", picture(99))
    write(messy / "cover.png", picture(99))

    args.batch_size, loaded = 4, []
    for folder in (clean, messy):
        args.data = str(folder)
        data = load_data(args)
        assert (data.classes, len(data.train), len(data.held_out)) == (2, 8, 2)
        loaded.append((list(Batches(data.train, args)), data.held_out[:]))
    torch.testing.assert_close(*loaded, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["RGB", "CMYK", "turned"])
def test_jpeg_gives_the_picture_that_a_viewer_shows(tmp_path, kind):
    image, options = turned_with_exif(picture(1)) if kind == "turned" else (picture(1).convert(kind), {})
    write(tmp_path / "a" / "IMG 1.JPG", image, quality=100, subsampling=0, **options)
    write(tmp_path / "b" / "1.png", picture(1))
    (jpeg, png), _ = read_splits(tmp_path, 8)[0]
    torch.testing.assert_close(jpeg.int(), png.int(), atol=3, rtol=0)


def test_a_linked_subfolder_is_read_once_and_checked_like_any_other(clean, tmp_path, monkeypatch):
    write(tmp_path / "more" / "0.png", picture(50))
    (tmp_path / "more" / "again").symlink_to(".")
    (clean / "dog" / "linked").symlink_to(tmp_path / "more")
    monkeypatch.chdir(clean)
    assert read_splits(Path("."), 8)[0][1].bincount().tolist() == [5, 6]
    (tmp_path / "more" / "twice").symlink_to(".")
    with pytest.raises(SystemExit, match="is a link to a folder that holds it"):
        read_splits(clean, 8)


def truncate(path):
    path.write_bytes(path.read_bytes()[:60])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: truncate(root / "dog" / "3.png"), r"dog/3\.png' is not a readable image"),
        (lambda root: (root / "dog" / "a\nb.jpg").touch(), r"dog/a\\nb\.jpg' is not a readable image"),
        (lambda root: [(root / "dog" / x).symlink_to(".") for x in "ab"], r"dog/.' is a link to a folder that holds"),
        (lambda root: (root / "dog" / "all").symlink_to(".."), r"dog/all' is a link to a folder that holds"),
        (lambda root: (root / "emu").mkdir(), r"the class '.*/emu' has no images"),
        (lambda root: (root / "dog").rename(root / ".dog"), r"clean' needs a subfolder for each of two or more"),
        (lambda root: root.rename(root.with_name("gone")), r"clean' is not a folder"),
        (lambda root: None, r"clean has 8 training images .* fewer than one batch of 32"),
    ],
)
def test_bad_folder_gets_one_line_that_names_the_cause(clean, args, damage, message):
    damage(clean)
    args.data = str(clean)
    with pytest.raises(SystemExit, match=message) as error:
        Batches(load_data(args).train, args)
    assert "\n" not in str(error.value)


def test_batches_are_full_reshuffled_and_resumable(args):
    args.data, args.batch_size, args.steps = "digits", 500, 5
    data = load_data(args)
    assert (len(data.train), len(data.held_out), data.classes) == (1437, 360, 10)
    batches = list(Batches(data.train, args))
    assert [images.shape for images, _ in batches] == [(500, 3, 8, 8)] * 5
    assert not torch.equal(batches[0][1], batches[2][1])  # the first batches of two epochs
    torch.testing.assert_close(list(Batches(data.train, args, start=3)), batches[3:], atol=0, rtol=0)
    args.seed += 1
    assert not torch.equal(next(iter(Batches(data.train, args)))[1], batches[0][1])


@pytest.mark.parametrize("flag", ["--steps=0", "--batch-size=1", "--lr=nan", "--lr=-1", "--seed=x", "--model=vgg11"])
def test_bad_flag_is_named(capsys, flag):
    with pytest.raises(SystemExit):
        export_flags(None, "step").parse_args([flag])
    assert f"argument {flag.partition('=')[0]}:" in capsys.readouterr().err


def test_output_that_holds_other_files_is_refused_before_the_export(capsys, clean):
    with pytest.raises(SystemExit):
        export_flags(None, "step").parse_args(["--output", str(clean)])
    assert "clean exists and is not a trainhlo artifact" in capsys.readouterr().err


def lay_out(root, *folders):
    """Put two pictures into each folder. They depend on the folder's place in the list alone."""
    for number, folder in enumerate(folders):
        for i in range(2):
            write(root / folder / f"{i}.png", picture(2 * number + i))
    return str(root)


@pytest.mark.parametrize(
    "folders",
    [
        "train/cat train/dog val/cat val/dog",
        "Train/cat Train/dog VALID/Cat VALID/DOG",
        "TRAIN/cat TRAIN/dog Test/cat Test/dog",
        "training/cat training/dog validation/cat validation/dog test/cat test/dog",
        "train/cat train/dog val/cat val/dog test __MACOSX/train",
        "cat/train dog/Train cat/val dog/test",
    ],
)
def test_splits_are_taken_as_splits(tmp_path, args, folders):
    args.data = lay_out(tmp_path / "data", *folders.split())
    data = load_data(args)
    lay_out(tmp_path / "flat", *"abcd")
    pixels, _ = read_splits(tmp_path / "flat", args.image_size)[0]
    assert (data.classes, data.train.labels.tolist(), data.held_out.labels.tolist()) == (2, [0, 0, 1, 1], [0, 0, 1, 1])
    assert torch.equal(torch.cat([data.train.pixels, data.held_out.pixels]), pixels)


def test_a_held_out_split_may_lack_a_class_and_stand_beside_notes(tmp_path, args):
    args.data = lay_out(tmp_path, "train/cat", "train/dog", "train/emu", "val/emu")
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "boxes.json").touch()
    data = load_data(args)
    assert (data.classes, len(data.train), data.held_out.labels.tolist()) == (3, 6, [2, 2])


@pytest.mark.parametrize("folders", ["bus train", "invalid valid", "control test", "train/cat train/dog"])
def test_without_a_held_out_split_a_fifth_is_held_out(tmp_path, args, folders):
    args.data = lay_out(tmp_path, *folders.split())
    data = load_data(args)
    assert (data.classes, len(data.train), len(data.held_out)) == (2, 3, 1)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train val", r"train' needs a subfolder for each of two or more classes"),
        ("train/a train/b val", r"val' has no class folders"),
        ("train/a train/b val/c", r"val/c' is no class of"),
        ("train/a train/b val/a val/A", r"are one class"),
        ("train/a train/b val/a valid/a", r"both 'val' and 'valid'"),
        ("train/a Train/b val/a", r"both 'Train' and 'train'"),
        ("train/a train/b val/a extra", r"also images in 'extra'"),
        ("train/a train/b holdout/a holdout/b", r"may be splits or classes: rename 'holdout' to val"),
        ("val/a val/b test/a test/b", r"none named train"),
    ],
)
def test_an_ambiguous_layout_is_named(tmp_path, args, folders, message):
    args.data = lay_out(tmp_path, *folders.split())
    with pytest.raises(SystemExit, match=message):
        load_data(args)
