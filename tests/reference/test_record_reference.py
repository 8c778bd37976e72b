"""Rounding, as of a ReLU to the other side of zero, must not fail `verify`, and a real fault must not hide in it."""

import pytest
import torch
from torch import nn
from wrapped import parts

import trainhlo


def small_network():
    layers = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def resnet18():
    from torchvision import models

    return models.resnet18(num_classes=10)


def training(make_model, seed, size):
    torch.manual_seed(seed)
    model, optimizer, step_fn = parts(make_model(), lr=1e-2, momentum=0.9)
    return step_fn, (torch.randn(8, 3, size, size), torch.randint(10, (8,))), {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    ("make_model", "size", "seeds", "fault"),
    [(small_network, 32, 8, 1.05), pytest.param(resnet18, 64, 16, 1.25, marks=pytest.mark.sweep)],
)
def test_over_many_seeds(make_model, size, seeds, fault):
    step_fn, batch, objects = training(make_model, 0, size)
    program = trainhlo.export(step_fn, batch, state=objects, reference=False)

    def verify(step_fn, batch, objects):
        state = program.initial_state | trainhlo.named_state(objects)
        reference = trainhlo.record_reference(
            step_fn, batch, state=objects, initial_state=state, signature=program.signature
        )
        trainhlo.verify(trainhlo.ExportedStep(program.module, program.signature, state, reference))

    for seed in range(seeds):
        step_fn, batch, objects = training(make_model, seed, size)
        verify(step_fn, batch, objects)
        # The first layer's gradient is the noisiest, so a fault in it alone is the hardest to see.
        name, weight = next(objects["model"].named_parameters())
        weight.register_hook(lambda grad: grad * fault)
        with pytest.raises(trainhlo.VerificationError, match=name):
            verify(step_fn, batch, objects)


def test_a_baked_in_batch_or_learning_rate_is_caught():
    step_fn, (images, labels), objects = training(small_network, 0, 8)
    honest = trainhlo.export(step_fn, (images, labels), state=objects)

    def baked_batch(_, labels):
        return step_fn(torch.tensor(pixels), labels)

    def baked_rate(images, labels):
        group = objects["optimizer"].param_groups[0]
        rate, group["lr"] = group["lr"], 1e-2
        loss, group["lr"] = step_fn(images, labels), rate
        return loss

    pixels = images.tolist()
    for faulty in (baked_batch, baked_rate):
        exported = trainhlo.export(faulty, (images, labels), state=objects, reference=honest.reference)
        with pytest.raises(trainhlo.VerificationError, match=r"(?s)case 0: \d+ tensors agree.*case 1: \d+ of"):
            trainhlo.verify(exported)


def test_a_bias_before_batch_norm_verifies_though_its_gradient_is_only_rounding():
    def network():
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(4, 10))

    step_fn, batch, objects = training(network, 0, 9)
    report = trainhlo.verify(trainhlo.export(step_fn, batch, state=objects))
    assert max(found.share for found in report.comparisons) < 0.3  # so that other seeds and runtimes have room
