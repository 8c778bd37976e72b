"""A seeded sample of the OpInfo sweep, and the whole sweep."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from against_eager import Call, mismatches
from coverage_page import left_out, read_results

from trainhlo.lower.ops.registry import LOWERINGS

# Any other entry that counts must pass on every sample. docs/reference/coverage.md has the causes.
MAY_BE_REFUSED = {
    *("__getitem__", "combinations", "index_put", "repeat_interleave"),  # a shape depends on the data
    *("cov", "nanquantile", "narrow", "quantile", "tensor_split"),  # PyTorch reads a tensor's values
    # The rest need an op that has no lowering.
    *("_segment_reduce.lengths", "_segment_reduce.offsets"),
    *("linalg.matrix_norm", "linalg.norm", "linalg.norm.subgradients_at_zero"),
    *("nn.functional.linear_cross_entropy.chunked", "nn.functional.linear_cross_entropy.chunked_none"),
    *(f"special.bessel_{kind}" for kind in ("j0", "j1", "y0", "y1")),
    *("special.modified_bessel_k0", "special.modified_bessel_k1"),
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu",
}


def sweep(folder, *options):
    """The status of each entry that counts. The command fails on an entry that is wrong or crashes."""
    script = Path(__file__).parents[3] / "tools" / "opinfo_sweep.py"
    done = subprocess.run([sys.executable, script, "--results", folder, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = folder.iterdir()
    return {name: result["status"] for name, result in read_results(path).items() if not left_out(name)}


def unexpected(statuses):
    return {name: status for name, status in statuses.items() if status != "passed" and name not in MAY_BE_REFUSED}


def test_a_sample_of_entries(tmp_path):
    statuses = sweep(tmp_path, "--entries", "30", "--samples", "3")
    assert len(statuses) == 30
    assert unexpected(statuses) == {}


@pytest.mark.sweep
def test_all_entries(tmp_path):
    statuses = sweep(tmp_path)
    assert len(statuses) > 400
    assert unexpected(statuses) == {}


def test_the_coverage_page_lists_the_entries_that_may_be_refused():
    page = (Path(__file__).parents[3] / "docs/reference/coverage.md").read_text()
    table = page.partition("### Refused")[2].partition("###")[0]
    assert set(re.findall(r"(?m)^\| `(\S+)`", table)) == MAY_BE_REFUSED


def test_the_comparison_notices_a_slightly_wrong_gradient(monkeypatch):
    calls = [Call(torch.tanh, (torch.linspace(-1, 1, 5, requires_grad=True),))]
    assert mismatches(calls) == []
    right = LOWERINGS[torch.ops.aten.tanh_backward]
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.tanh_backward, lambda *args: right(*args) * 1.001)
    (fault,) = mismatches(calls)
    assert "result 1" in fault
