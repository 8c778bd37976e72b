"""The one-screen exports run when copied alone, and their modules take the step that eager PyTorch takes."""

import re
import shutil

import jax
import numpy as np
import pytest
import torch
from recipe_runs import ROOT, run_python
from torch import nn

from trainhlo.hlo import ir
from trainhlo.hlo.jax_private import call_module

RATE = 0.1


def eager_step():
    """Return the tensors before and after a step, by their shapes, which all differ."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    x, y = torch.randn(4, 8), torch.tensor([2, 0, 1, 1])
    before = {tuple(tensor.shape): tensor.detach().numpy().copy() for tensor in (*model.parameters(), x, y)}
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return before, {tuple(tensor.shape): tensor.detach().numpy() for tensor in (*model.parameters(), loss)}


# The last is the Python number that torch_xla makes an argument of.
@pytest.mark.parametrize(("route", "number"), [("", -RATE), ("_jax", None), ("_fx", RATE)], ids=["lazy", "jax", "fx"])
def test_a_copy_prints_forward_backward_and_update(tmp_path, route, number):
    copy = tmp_path / "pasted.py"
    shutil.copy(ROOT / "torch_xla" / "examples" / f"minimal_export{route}.py", copy)
    source = copy.read_text()
    assert len(source.splitlines()) <= 70 and f"train_resnet_export{route} cures" in source
    assert not re.search(r"(?m)^ *(import|from) .*(trainhlo|examples)", source)
    run = run_python(tmp_path, copy)
    assert run.returncode == 0, run.stderr
    assert "DEFAULT" not in run.stdout

    before, after = eager_step()
    with ir.opened(run.stdout) as module:
        argument_types, result_types = ir.main_types(module)
    arguments = [np.asarray(before.get(shape, number), dtype) for shape, dtype in argument_types]
    with jax.enable_x64(True):
        results = jax.jit(lambda *given: call_module(lambda: ir.parse(run.stdout), given, result_types))(*arguments)
    torch.testing.assert_close({result.shape: np.array(result) for result in results}, after)
