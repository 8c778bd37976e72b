"""Fails first, and by name, when a JAX or jaxlib API that trainhlo relies on moves."""

import math

import jax
import numpy as np

from trainhlo.hlo import ir, jax_private
from trainhlo.hlo.jax_private import chlo, func, mlir, stablehlo

NEGATE = """
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %y = stablehlo.negate %x : tensor<2xf32>
  return %y : tensor<2xf32>
}
"""
X = np.float32([3, 4])


def test_the_bindings_build_check_and_run_a_module():
    with jax_private.new_context(), mlir.Location.unknown():
        module, vector = mlir.Module.create(), jax_private.tensor_type((2,), "float32")
        with mlir.InsertionPoint(module.body):
            block = func.FuncOp("main", ([vector], [vector])).add_entry_block()
        with mlir.InsertionPoint(block):
            func.ReturnOp([stablehlo.negate(chlo.erf(block.arguments[0]))])
        stablehlo.register_stablehlo_passes()
        jax_private.PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
        (result,) = stablehlo.eval_module(module, [jax_private.to_attribute(X / 4)])
        np.testing.assert_allclose(np.array(result), [-math.erf(0.75), -math.erf(1)], rtol=1e-6)


def test_a_merged_function_gets_a_name_that_is_free():
    with ir.opened(NEGATE) as module:
        name = jax_private.merge_module(module, "main", ir.parse(NEGATE), mlir.SymbolTable(module.operation))
        assert name != "main" and ir.functions(module).keys() == {"main", name}


def test_a_module_is_called_under_jit():
    run = jax.jit(lambda x: jax_private.call_module(lambda: ir.parse(NEGATE), [x + 1], [((2,), "float32")]))
    np.testing.assert_array_equal(run(X), [[-4, -5]])


def test_a_chlo_function_lowers_to_its_op():
    lowered = jax.jit(jax_private.chlo_function("lgamma")).lower(X)
    assert "chlo.lgamma" in {op.name for op in ir.walk(jax_private.module_of(lowered))}
    np.testing.assert_allclose(np.exp(lowered.compile()(X)), [2, 6], rtol=1e-5)


def test_a_large_constant_does_not_become_an_argument():
    table = np.arange(100_000, dtype=np.float32)
    with jax_private.constants_embedded():
        module = jax_private.module_of(jax.jit(lambda x: x + table).lower(table))
    assert len(ir.body(ir.main_function(module)).arguments) == 1


def test_the_partitioner_shows_one_devices_module_with_plain_groups():
    whole = """sdy.mesh @mesh = <["a"=2, "b"=2]>
    func.func @main(%x: tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}]>})
            -> (tensor<8xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}]>}) { return %x : tensor<8xf32> }"""
    with ir.opened(whole) as module:
        ir.run_passes(module, "sdy-propagation-pipeline")
        part = ir.parse(jax_private.after_spmd_partitioner(ir.bytecode(module), 4))
        (gather,) = [op for op in ir.walk(part) if op.name == "stablehlo.all_gather"]
        assert ir.main_types(part)[0] == [((4,), "float32")]
        assert np.array(gather.attributes["replica_groups"]).tolist() == [[0, 2], [1, 3]]


def test_a_back_end_describes_itself():
    assert "cpu" in jax_private.platform_version(jax.devices("cpu")[0]).lower()
