"""A seeded sample of the OpInfo sweep, and the whole sweep."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from against_eager import Call, mismatches
from coverage_page import left_out, read_results

from trainhlo.lower.ops.registry import LOWERINGS


def sweep(folder, *options):
    """The results of the entries that count. The command fails on an entry that is wrong or crashes."""
    script = Path(__file__).parents[3] / "tools" / "opinfo_sweep.py"
    done = subprocess.run([sys.executable, script, "--results", folder, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = folder.iterdir()
    return [result["status"] for name, result in read_results(path).items() if not left_out(name)]


def test_a_sample_of_entries(tmp_path):
    statuses = sweep(tmp_path, "--entries", "30", "--samples", "3")
    assert len(statuses) == 30
    assert statuses.count("passed") >= 26


@pytest.mark.sweep
def test_all_entries(tmp_path):
    statuses = sweep(tmp_path)
    assert statuses.count("passed") >= 0.9 * len(statuses) > 400


def test_the_comparison_notices_a_slightly_wrong_gradient(monkeypatch):
    calls = [Call(torch.tanh, (torch.linspace(-1, 1, 5, requires_grad=True),))]
    assert mismatches(calls) == []
    right = LOWERINGS[torch.ops.aten.tanh_backward]
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.tanh_backward, lambda *args: right(*args) * 1.001)
    (fault,) = mismatches(calls)
    assert "result 1" in fault
