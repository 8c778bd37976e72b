import json
import os

import pytest
import torch
from harness import supervised
from torch import nn

import trainhlo
from trainhlo.hlo import ir, location

ODD_NAME = 'a "b"/c\\é}'


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({ODD_NAME: nn.Linear(3, 2), "drop": nn.Dropout()})

    def forward(self, x):
        x = self.layers[ODD_NAME](x)
        return self.layers["drop"](torch.tanh(x))


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.tanh())


def locations(exported):
    with ir.opened(exported.module) as module:
        found = [location.full_name(op.location) for op in ir.walk(module) if op.name not in ir.STRUCTURE]
    decoded = [json.JSONDecoder().raw_decode(name) for name in found]
    return [(name[end:], fields) for name, (fields, end) in zip(found, decoded, strict=True)]


@pytest.mark.parametrize("composites", [None, {nn.Linear: "my.linear"}])
def test_every_op_says_where_it_comes_from(tmp_path, composites):
    supervised(Net()).export(export_node_metadata=True, composites=composites).save(tmp_path / "step")
    exported = trainhlo.load(tmp_path / "step")
    found = locations(exported)
    for _, fields in found:
        assert fields.keys() == {"stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "phase"}
    by_op = dict(found)
    linear = by_op["aten__addmm"]
    assert linear["nn_module_stack"] == {
        "model": f"{__name__}.Net",
        f"model.layers.{ODD_NAME}": "torch.nn.modules.linear.Linear",
    }
    assert (linear["torch_fn"], linear["phase"]) == ("linear", "forward")
    assert by_op["aten__tanh_backward"] == by_op["aten__tanh"] | {"phase": "backward"}
    assert by_op["aten__tanh"]["stack_trace"].endswith("(torch.tanh(x))")
    assert any(
        fields["stack_trace"].endswith("optimizer.step()") for _, fields in found if fields["phase"] == "optimizer"
    )
    assert "aten__addmm" in exported.mlir_module()
    trainhlo.verify(exported)


def test_what_repeats_is_stored_once_and_printed_in_full():
    def deep(depth):
        return nn.Sequential(nn.Linear(3, 3), Block(deep(depth - 1))) if depth else nn.Linear(3, 2)

    plain, located = (supervised(deep(12)).export(export_node_metadata=x, reference=False) for x in (False, True))
    assert len(located.module) < 4 * len(plain.module)
    with ir.opened(located.mlir_module()) as module:
        printed = [ir.location_name(op.location.child_loc) for op in ir.walk(module) if op.name not in ir.STRUCTURE]
    assert printed == [json.dumps(fields) + aten for aten, fields in locations(located)]
    assert max(len(fields["nn_module_stack"]) for _, fields in locations(located)) == 25


@pytest.mark.parametrize(
    "name",
    [
        '{"stack_trace": "", "nn_module_stack": {}}',
        '{"stack_trace": "  File \\"a\\", line 1\\n  x\\n  File \\"\\u00e9", "nn_module_stack": {"": "A"}, "x": 1}op',
        '{"stack_trace": null}op',
        "{not JSON",
    ],
)
def test_any_name_comes_back_as_it_was(name):
    with ir.opened("module {}"):
        assert location.full_name(location.written(name, shares_stacks=True)) == name


def test_no_paths_without_the_option(tmp_path):
    supervised(Net()).export(composites={nn.Linear: "my.linear"}).save(tmp_path / "step")
    for file in (tmp_path / "step").iterdir():
        content = file.read_bytes()
        assert os.path.dirname(__file__).encode() not in content and b".py" not in content


def test_a_location_begins_with_a_path_that_viewers_fold():
    exported = supervised(Block(Net())).export(export_node_metadata=True, reference=False)
    for source in (exported.module, exported.mlir_module()):
        with ir.opened(source) as module:
            paths = {ir.location_name(op.location) for op in ir.walk(module)}
        layer = f"model/inner/layers.{ODD_NAME.replace('/', '_')}"
        assert {f"forward/{layer}/aten.addmm", f"backward/{layer}/aten.mm", "optimizer/aten.add"} <= paths
