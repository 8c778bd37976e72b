"""Lookups and scans of constants are computed at export, unless that would make the module large."""

import torch
from zoo_models import llama

import trainhlo


def test_llamas_causal_mask_needs_no_scan_and_no_lookup():
    _, loss, batch = llama()
    counts = trainhlo.export(lambda **batch: loss(**batch).detach(), (), batch, reference=False).op_counts()
    assert "stablehlo.reduce_window" not in counts and counts["stablehlo.gather"] == 1  # the embedding


def test_a_folded_value_is_right_and_small():
    def step(x):
        ends = (torch.arange(300) % 7).cumsum(0)
        return x + ends[torch.arange(300).flip(0).expand(300, 300)]

    exported = trainhlo.export(step, (torch.randn(300, 300),))
    assert exported.op_counts().keys().isdisjoint({"stablehlo.gather", "stablehlo.reduce_window"})
    assert len(exported.module) < 10_000
    trainhlo.verify(exported)


def test_a_large_result_is_left_to_the_program():
    exported = trainhlo.export(lambda x: x + torch.arange(2**16).cumsum(0), (torch.zeros(()),), reference=False)
    assert "stablehlo.reduce_window" in exported.op_counts() and len(exported.module) < 10_000
