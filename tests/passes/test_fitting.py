"""Each rule computes what its op does, at the edges too, with only the ops of a very plain chip."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_steps
from jax import lax

from trainhlo.hlo import ir, portable
from trainhlo.passes.fitting import lookups
from trainhlo.passes.fitting.rules import RULES
from trainhlo.passes.fitting.search import fit

PLAIN = {"constant", "add", "multiply", "divide", "compare", "select", "convert", "bitcast_convert"}
PLAIN |= {"broadcast_in_dim", "reshape", "transpose", "slice", "concatenate"}
USUAL = PLAIN | {"subtract", "negate", "abs", "maximum", "minimum", "and", "or", "not", "iota", "pad", "reduce"}
USUAL |= {"dot_general"}
RNG = np.random.default_rng(0)


def fitted(bytecode, has):
    with ir.opened(bytecode) as module:
        lacking = fit(module, lambda name, dtypes=(): name.removeprefix("stablehlo.") in has)
        assert module.operation.verify()
        left = {op.name.removeprefix("stablehlo.") for op in ir.walk(module) if op.name not in ir.STRUCTURE}
        assert left - has == {name.removeprefix("stablehlo.") for name in lacking}
        return ir.serialize(module), lacking


def check(fn, *arrays, has=USUAL, oldest=False, **tolerances):
    with jax.enable_x64(any(array.dtype.itemsize == 8 for array in arrays)):
        before = toy_steps.portable(fn, *arrays)
    after, lacking = fitted(portable.oldest_form(before) if oldest else before, has)
    assert not lacking
    for got, want in zip(*(toy_steps.run_untuned(each, *arrays) for each in (after, before)), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), **{"rtol": 0} | tolerances)


def reals(dtype):
    sizes = [0, 1e-30, 1e-8, 1e-3, 0.3, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 9.1, 44, 86, 200, 1e4, 1e30, np.inf, np.nan]
    values = np.concatenate([sizes, np.exp(RNG.uniform(-6, 4, 60))])
    return np.concatenate([values, -values]).astype(dtype)


UNARY = (lax.exp, lax.log, lax.expm1, lax.log1p, lax.tanh, lax.sqrt, lax.rsqrt, lax.cbrt, lax.floor, lax.ceil)
UNARY += (lax.round, jnp.round, lax.is_finite, lax.abs, lax.sign, lax.neg)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-14), (jnp.bfloat16, 2**-7)])
def test_functions_of_one_real(dtype, rtol):
    check(lambda x: [fn(x) for fn in UNARY], reals(dtype), has=PLAIN, rtol=rtol)
    angles = RNG.uniform(-300, 300, 200).astype(dtype)
    check(
        lambda x, y: [lax.sin(x), lax.cos(x), lax.tan(y)],
        angles,
        (angles / 200).astype(dtype),
        has=PLAIN,
        rtol=4 * rtol,
        atol=rtol,
    )


def test_functions_of_two_reals():
    a, b = np.meshgrid(*[np.float32([0, -0.0, 1, -1, 0.5, 0.999, 2, -3, 7.25, np.inf, -np.inf, np.nan])] * 2)
    functions = lax.pow, lax.atan2, lax.max, lax.min, lax.sub, lambda a, b: lax.clamp(-1.0, a, b)
    check(lambda a, b: [fn(a, b) for fn in functions], a, b, has=PLAIN, rtol=3e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.uint8])
@pytest.mark.parametrize("given", ["and", "or"])
def test_integers_and_booleans(dtype, given):
    a, b = np.meshgrid(*[np.array([1, 2, 3, 7, 31, 32, 100, -1, -5]).astype(dtype)] * 2)

    def fn(a, b):
        shifts = [lax.shift_left(a, b), *([a >> b] if dtype != np.int32 else [])]
        return [a & b, a | b, a ^ b, ~a, -a, a - b, lax.rem(a, b), *shifts, (a > 2) ^ (b > 2), ~(a > b) | (b == 7)]

    check(fn, a, b, has=PLAIN | {given})


def test_moves():
    def fn(x, i):
        padded = lax.pad(x, 7.0, [(1, -1, 2), (-2, 3, 0), (0, 0, 1)])
        window = lax.dynamic_slice(x, (i[0], i[1], i[2]), (2, 70, 1), allow_negative_indices=False)
        updated = lax.dynamic_update_slice(x, -window, (i[2], i[0], i[1]), allow_negative_indices=False)
        return padded, lax.rev(x, (0, 1)), window, updated, lax.iota(np.int32, 4), lax.optimization_barrier(x) * 2

    x = toy_steps.integers(RNG, 3, 70, 4)
    check(fn, x, np.int32([1, -3, 9]), has=PLAIN)
    check(lambda x: jnp.concatenate([x, -x[:, :2], x], 1), x, has=USUAL - {"concatenate"})


TABLE = toy_steps.integers(RNG, 5, 4, 3)
TABLE[1, 1], TABLE[2, 0, 0] = [np.inf, -np.inf, np.nan], np.inf
ROWS = np.int32([[1, 4, 0], [1, 2, 9]])
LOOKUPS = {
    "rows": lambda x, i: x[i],
    "two axes": lambda x, i: x[i, :, i % 3],
    "part of each row": lambda x, i: lax.gather(
        x, i[..., None], lax.GatherDimensionNumbers((0, 3), (1,), (1,)), (2, 1, 2)
    ),
    "windows": lambda x, i: jax.vmap(lambda at: lax.dynamic_slice(x, at, (2, 3, 1)))(i),
    "along an axis": lambda x, i: jnp.take_along_axis(x, jnp.broadcast_to(i % 4, (5, 2, 3)), 1),
    "integers": lambda x, i: (x[3:].astype(np.int32) * 2**24 + 1)[i % 2],
    "booleans": lambda x, i: (x > 0)[i],
    "add": lambda x, i: x.at[i].add(x[i[::-1] % 3]),
    "add along an axis": lambda x, i: jax.vmap(lambda row, at: row.at[at].add(row[:3]))(x[3:], i % 4),
    "set": lambda x, i: x.at[i].set(x[i[::-1] % 3]),
    "set part": lambda x, i: x.at[i[0], :2].set(x[:3, 2:]),
    "extremes": lambda x, i: (x.at[i, 0].max(x[3, 0]), x.at[i, 3].min(0), x.at[i, 2].multiply(2)),
}


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize(("has", "oldest"), [(USUAL, False), (USUAL - {"dot_general"}, True)], ids=["products", "sums"])
def test_lookups(name, has, oldest):
    check(LOOKUPS[name], TABLE, ROWS, has=has, oldest=oldest)


def test_a_batch_axis_costs_no_mask_and_a_huge_mask_is_refused(monkeypatch):
    monkeypatch.setattr(lookups, "MAX_MASK", 5 * 2 * 3 * 4)
    check(LOOKUPS["along an axis"], TABLE, ROWS, oldest=True)
    monkeypatch.setattr(lookups, "MAX_MASK", 10)
    _, lacking = fitted(toy_steps.portable(LOOKUPS["rows"], TABLE, ROWS), USUAL)
    assert "a mask of 30 elements" in min(lacking["stablehlo.gather"])


def test_windows_reductions_and_sorting():
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2), (1, 2, 2), [(0, 0), (1, 1), (0, 1)])

    def fn(x):
        dilated = lax.reduce_window(x, 0.0, lax.add, (2, 2, 3), (1, 1, 2), "VALID", (2, 1, 1), (1, 2, 1))
        running = lax.reduce_window(x, 0.0, lax.add, (1, 7, 1), (1, 1, 1), [(0, 0), (6, 0), (0, 0)])
        return pool(x), jax.grad(lambda x: pool(x).sum())(x), dilated, running, x.argmax(1), x.min((0, 2)), x.argsort(1)

    check(fn, toy_steps.integers(RNG, 2, 7, 6), has=PLAIN)


@pytest.mark.parametrize("groups", [1, 2])
def test_convolutions_and_their_gradients(groups):
    def fn(x, w):
        def conv(x, w):
            return lax.conv_general_dilated(x, w, (2, 1), [(1, 0), (2, 1)], None, (1, 2), feature_group_count=groups)

        y, back = jax.vjp(conv, x, w)
        return y, *back(y)

    check(fn, toy_steps.integers(RNG, 2, 4, 7, 6), toy_steps.integers(RNG, 6, 4 // groups, 3, 2))


def test_products_branches_and_composites():
    def fn(x, i):
        product = lax.composite(lambda x: jnp.einsum("bij,bkj->kbi", x, x), "my.product")(x)
        return (
            product,
            lax.switch(i, [jnp.negative, jnp.abs, lambda x: x * x], x),
            lax.switch(i - 1, [jnp.negative, jnp.abs], x),
        )

    check(fn, toy_steps.integers(RNG, 2, 3, 4), np.int32(1), has=PLAIN)


def test_batch_norm():
    x, v = "tensor<4x3x2xf32>", "tensor<3xf32>"
    options = "{epsilon = 1.0e-03 : f32, feature_index = 1 : i64}"
    with ir.opened(f"""func.func @main(%x: {x}, %g: {x}, %s: {v}) -> ({x}, {v}, {x}, {v}, {v}, {x}) {{
        %a:3 = "stablehlo.batch_norm_training"(%x, %s, %s) {options} : ({x}, {v}, {v}) -> ({x}, {v}, {v})
        %b:3 = "stablehlo.batch_norm_grad"(%x, %s, %a#1, %a#2, %g) {options}
            : ({x}, {v}, {v}, {v}, {x}) -> ({x}, {v}, {v})
        %c = "stablehlo.batch_norm_inference"(%g, %s, %s, %a#1, %a#2) {options} : ({x}, {v}, {v}, {v}, {v}) -> {x}
        %z = stablehlo.logistic %c : {x}
        return %a#0, %a#2, %b#0, %b#1, %b#2, %z : {x}, {v}, {x}, {v}, {v}, {x} }}""") as module:
        before = ir.serialize(module)
    arrays = [RNG.normal(size=shape).astype(np.float32) for shape in ((4, 3, 2), (4, 3, 2), 3)]
    for got, want in zip(*(toy_steps.run_untuned(x, *arrays) for x in (fitted(before, USUAL)[0], before)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def test_what_cannot_be_rewritten_is_named_with_what_it_needs():
    def fn(x):
        return lax.while_loop(lambda x: x < 5, lambda x: lax.rsqrt(x) + x, x)

    _, lacking = fitted(toy_steps.portable(fn, np.float32(1)), PLAIN - {"divide"})
    assert lacking["stablehlo.while"] == set() and "divide" in min(lacking["stablehlo.rsqrt"])


def test_the_docs_list_every_rule(request):
    page = (request.config.rootpath / "docs/reference/rewrites.md").read_text()
    assert [name for name in RULES if f"`{name.removeprefix('stablehlo.')}`" not in page] == []
