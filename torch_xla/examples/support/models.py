"""The models that `--model` names."""

import math

import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock

RESNETS = ["tiny", *torchvision.models.list_models(torchvision.models, include=["resne*", "wide_resnet*"])]


def build_resnet(name: str, classes: int, image_size: int) -> nn.Module:
    if name != "tiny":
        return torchvision.models.get_model(name, num_classes=classes)
    # A stem and one block: it compiles in a second or two, and meets the same traps as a full ResNet.
    return nn.Sequential(
        nn.Conv2d(3, 8, kernel_size=3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
        BasicBlock(8, 8),
        nn.Flatten(),
        nn.Linear(8 * math.ceil(image_size / 4) ** 2, classes),
    )
