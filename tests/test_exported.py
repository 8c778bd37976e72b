"""`ExportedStep`'s constructor: the module becomes plain StableHLO of an old version, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps

import trainhlo
from trainhlo.hlo import ir

X = np.float32([0.5, -1, 2])


def one_op(body: str, returns: str = "%y", **options) -> trainhlo.ExportedStep:
    text = f"func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {{\n %y = {body}\n return {returns} : tensor<3xf32> }}"
    return trainhlo.ExportedStep(text, trainhlo.Signature.from_example({}, (X,), outputs=X), {}, **options)


def rebuilt(exported, **changes):
    parts = {"module": exported.module, "signature": exported.signature, "state": exported.initial_state}
    return trainhlo.ExportedStep(**parts | {"reference": exported.reference} | changes)


def test_what_jax_emits_becomes_plain_stablehlo_1_0():
    def fn(w, x):
        return w + jax.lax.erf(x) + jnp.tan(x) + jax.lax.top_k(x, 1)[0]

    exported = toy_steps.from_jax(lambda state, x: ({"w": fn(state["w"], x)}, None), {"w": X}, X)
    from_export = rebuilt(exported, module=jax.export.export(jax.jit(fn))(X, X).mlir_module_serialized)
    for step in (exported, from_export):
        text = step.mlir_module()
        assert not any(word in text for word in ("= chlo.", "mhlo", "jax.", "sdy", "custom_call", "loc("))
        assert "%arg0: tensor<3xf32> {tf.aliasing_output = 0 : i32, " in text and text.count("tf.aliasing_output") == 1
        assert step.stablehlo_version == "1.0.0"
        trainhlo.verify(step)


def test_the_custom_call_for_erf_is_expanded():
    exported = one_op("stablehlo.custom_call @mhlo.erf(%x) : (tensor<3xf32>) -> tensor<3xf32>")
    assert "stablehlo.custom_call" not in exported.op_counts()
    np.testing.assert_allclose(exported.compile()({}, X)[1], jax.lax.erf(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("stablehlo.custom_call @vendor(%x) : (tensor<3xf32>) -> tensor<3xf32>", 'custom call to "vendor"'),
        ("mhlo.abs %x : tensor<3xf32>", "the op mhlo.abs"),
        ("stablehlo.abs %x : tensor<4xf32>", "cannot be read"),
    ],
)
def test_a_module_that_is_not_portable_is_refused(body, message):
    with pytest.raises(trainhlo.ArtifactError, match=message):
        one_op(body)


def test_the_interpreter_runs_a_deprecated_op():
    exported = one_op(
        "stablehlo.dot %x, %x : (tensor<3xf32>, tensor<3xf32>) -> tensor<f32>\n"
        "%z = stablehlo.broadcast %y, sizes = [3] : (tensor<f32>) -> tensor<3xf32>",
        returns="%z",
    )
    np.testing.assert_array_equal(exported.compile("reference")({}, X)[1], [X @ X] * 3)


def test_the_parts_must_agree_with_the_signature():
    exported = toy_steps.regression()
    state, case = exported.initial_state, exported.reference.cases[0]
    with pytest.raises(trainhlo.ArtifactError, match="@main has 1 arguments, but the signature has 7"):
        rebuilt(exported, module=one_op("stablehlo.abs %x : tensor<3xf32>").module)
    with pytest.raises(trainhlo.ArgumentError, match=r"steps is int64\[\] in the signature, but int32\[\]"):
        rebuilt(exported, state=state | {"steps": np.int32(0)})
    for wrong, message in [
        (trainhlo.Case(case.inputs, {}, state, case.tolerance), "outputs .* missing"),
        (trainhlo.Case(case.inputs, {}, case.expected, case.tolerance | {"weight": np.inf}), "finite tolerance"),
    ]:
        with pytest.raises(trainhlo.ArgumentError, match=message):
            rebuilt(exported, reference=trainhlo.Reference((wrong,)))


def test_the_version_is_the_oldest_that_has_the_ops_unless_one_is_named():
    precise = (
        "stablehlo.exponential %x {result_accuracy = #stablehlo.result_accuracy<"
        "mode = #stablehlo.result_accuracy_mode<HIGHEST>>} : tensor<3xf32>"
    )
    assert one_op(precise).stablehlo_version == "1.9.0"
    assert one_op("stablehlo.abs %x : tensor<3xf32>", stablehlo_version="0.14.0").stablehlo_version == "0.14.0"
    with pytest.raises(trainhlo.ArtifactError, match=r"cannot be written as StableHLO 1\.0\.0.*exponential"):
        one_op(precise, stablehlo_version="1.0.0")
    for version in ("1.0", "99.0.0", "0.1.0", 1):
        with pytest.raises(trainhlo.ArgumentError, match="this jaxlib handles"):
            one_op(precise, stablehlo_version=version)


def test_main_names_its_arguments_and_results():
    odd = 'a "b"\\ é}, {x = 1'
    exported = toy_steps.from_jax(lambda state, x: (state, x + state[odd]), {odd: np.ones(2)}, np.ones(2)).narrowed()
    with ir.opened(exported.module) as module:
        attributes = ir.main_function(module).attributes
        names = [[each[ir.NAME].value for each in attributes[key]] for key in ("arg_attrs", "res_attrs")]
    assert names == [[odd, "args.0"], [odd, "outputs"]]
    assert trainhlo.verify(exported, "reference")
