"""A sketch has the norm of the difference that it stands for."""

import pytest
import torch

from trainhlo.reference.sketch import sketch_of_gap

COUNT = 700_001
GAPS = {
    "random": lambda: torch.randn(COUNT, generator=torch.Generator().manual_seed(0)),
    "constant": lambda: torch.ones(COUNT),
    "the last element": lambda: (torch.arange(COUNT) == COUNT - 1).float(),
    "one column": lambda: torch.eye(1, 4096).repeat(512, 1),
    "complex": lambda: torch.full((COUNT,), 3 + 4j),
}


@pytest.mark.parametrize("kind", GAPS)
def test_the_norm_is_kept_and_equal_gaps_cancel(kind):
    gap = GAPS[kind]()
    sketch = sketch_of_gap(gap, torch.zeros(()))
    assert sketch.numel() < 10_000 and float(sketch.norm()) == pytest.approx(float(gap.norm()), rel=0.05)
    assert not (sketch_of_gap(2 * gap, gap) - sketch).any()
