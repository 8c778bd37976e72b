"""The passes that remove composites, aliasing, and ops that are unused or repeated."""

import numpy as np
import pytest
from toy_steps import run_untuned

from trainhlo.hlo import ir
from trainhlo.passes.aliasing import drop_aliasing
from trainhlo.passes.inline import inline_calls, inline_composites
from trainhlo.passes.simplify import remove_redundant_ops

TEXT = """
func.func @main(%x: tensor<f32> {tf.aliasing_output = 0 : i32}) -> tensor<f32> {
  %a = stablehlo.negate %x : tensor<f32>
  %b = stablehlo.negate %x : tensor<f32>
  %unused = stablehlo.abs %a : tensor<f32>
  %y = stablehlo.composite "my.sum" %a, %b {decomposition = @sum} : (tensor<f32>, tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
func.func private @sum(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %y = stablehlo.add %a, %b : tensor<f32>
  return %y : tensor<f32>
}
"""


@pytest.mark.parametrize(
    ("passes", "expected"),
    [
        ([remove_redundant_ops], "negate composite"),
        ([remove_redundant_ops, inline_composites], "negate call"),
        ([remove_redundant_ops, inline_composites, inline_calls], "negate add"),
    ],
)
def test_what_is_left_in_main(passes, expected):
    with ir.opened(TEXT) as module:
        for rewrite in passes:
            module = rewrite(module)
        assert [op.name.partition(".")[2] for op in ir.operations(ir.main_function(module))[:-1]] == expected.split()
        assert run_untuned(ir.serialize(drop_aliasing(module)), np.float32(2)) == [-4]


def test_aliasing_is_dropped():
    with ir.opened(TEXT) as module:
        assert ir.donated_arguments(ir.main_function(module)) == [0]
        assert ir.donated_arguments(ir.main_function(drop_aliasing(module))) == []
