"""The estimate of a step's memory is near XLA's own analysis."""

import pytest
import torch
from harness import supervised
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainhlo.run.xla import cpu
from trainhlo.tools.inspection import summarize


class Blocks(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(8))

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return x


def with_adam(model, shape):
    return supervised(model, torch.optim.Adam(model.parameters()), shapes=(shape, shape))


def convolutions():
    return nn.Sequential(*(x for _ in range(4) for x in (nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU())))


STEPS = {
    "activations": lambda: with_adam(Blocks(nn.Module.__call__), (2048, 32)),
    "checkpointed": lambda: with_adam(Blocks(lambda *given: checkpoint(*given, use_reentrant=False)), (2048, 32)),
    "weights": lambda: with_adam(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), (4, 512)),
    "attention": lambda: with_adam(nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True), (8, 128, 64)),
    "convolutions": lambda: with_adam(convolutions(), (16, 16, 32, 32)),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_estimate_is_near_xlas(name, monkeypatch):
    monkeypatch.delitem(cpu.COMPILER_OPTIONS, "xla_cpu_scheduler_type")  # the estimate does not reorder to save memory
    exported = STEPS[name]().export(reference=False)
    summary, xla = summarize(exported), exported.compile().executable.compiled.memory_analysis()
    assert summary["state_bytes"] + summary["batch_bytes"] == xla.argument_size_in_bytes
    assert summary["batch_bytes"] == sum(spec.nbytes for spec in exported.signature.inputs)
    theirs = xla.argument_size_in_bytes + xla.temp_size_in_bytes + xla.output_size_in_bytes - xla.alias_size_in_bytes
    least = 0.5 if name == "convolutions" else 0.75  # the estimate leaves out a kernel's workspace
    assert least < summary["peak_bytes"] / theirs < 1.4
