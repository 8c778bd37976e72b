"""The command-line flags that the recipes share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from torch_xla.examples.support.models import RESNETS

import trainhlo


def whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**31:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {2**31 - 1}, not {text!r}")
        return int(text)

    return parse


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def artifact_folder(text: str) -> Path:
    """Parse the output folder's flag, and refuse now what `save` would refuse after the export."""
    try:
        trainhlo.check_destination(text)
    except trainhlo.ArtifactError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)


class _Formatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows the defaults, and keeps the lines of a recipe's docstring."""


def training_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=_Formatter)
    parser.add_argument("--steps", type=whole_number(1), default=100, help="optimizer steps")
    # BatchNorm needs two values for each channel, and a ResNet's last maps can be 1x1.
    parser.add_argument("--batch-size", type=whole_number(2), default=32, help="examples in a step of one replica")
    parser.add_argument("--lr", type=positive_number, default=0.005, help="learning rate")
    parser.add_argument("--seed", type=whole_number(0), default=0, help="sets the initial weights and the data order")
    parser.add_argument("--log-every", type=whole_number(1), default=10, metavar="STEPS", help="steps between losses")
    return parser


def resnet_flags(description: str | None) -> argparse.ArgumentParser:
    parser = training_flags(description)
    parser.add_argument("--model", choices=RESNETS, default="resnet18", metavar="NAME", help=", ".join(RESNETS))
    parser.add_argument(
        "--data", default="digits", help="digits, fake, or a folder of class folders, or of train and val"
    )
    parser.add_argument("--image-size", type=whole_number(8), default=32, metavar="PIXELS", help="side of an image")
    return parser


def export_flags(description: str | None, output: str) -> argparse.ArgumentParser:
    parser = resnet_flags(description)
    parser.add_argument("--output", type=artifact_folder, default=output, help="the artifact's folder")
    parser.add_argument("--mlir", action="store_true", help="also write the program as text, to OUTPUT/module.mlir")
    return parser
