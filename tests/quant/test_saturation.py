"""No input can saturate the 16-bit sums of an x86 kernel, by an oracle in exact integers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qanalyze
from qanalyze.quant.saturation import bound_pairs
from qanalyze.recipes.recipe import WeightScales
from tests import kit
from tests.kit import node, normal, quick_quantize


def stored_weight(model):
    """The int8 weight, as rows in the order in which the kernel sums them."""
    (codes,) = (a for a in kit.stored(model).values() if a.dtype == np.int8 and a.ndim > 1)
    product = next(item for item in model.graph.node if item.op_type in ("Conv", "Gemm", "MatMul"))
    if product.op_type == "Conv":
        return np.moveaxis(codes, 1, -1).reshape(len(codes), -1)
    flipped = any(a.name == "transB" and a.i for a in product.attribute)
    return codes if flipped else codes.T


def saturating_dot(x, w):
    """As vpmaddubsw: neighbouring products are added, and clamped to 16 bits."""
    products = np.pad(x.astype(np.int64) * w, [(0, 0), (0, w.shape[1] % 2)])
    return np.clip(products[:, 0::2] + products[:, 1::2], -(2**15), 2**15 - 1).sum(axis=1)


def saturates(w):
    """On the worst inputs: 255 wherever the weights have one sign."""
    worst = [255 * (w > 0), 255 * (w < 0), np.full(w.shape, 255)]
    return any((saturating_dot(x, w) != (x * w.astype(np.int64)).sum(axis=1)).any() for x in worst)


LAYERS = {
    "matmul": ("MatMul", (33, 8), (33,), {}),
    "gemm": ("Gemm", (8, 32), (32,), {"transB": 1}),
    "conv": ("Conv", (8, 3, 3, 3), (3, 6, 6), {}),
    "pointwise": ("Conv", (8, 5, 1, 1), (5, 6, 6), {}),
    "grouped": ("Conv", (8, 3, 3, 2), (6, 6, 6), {"group": 2}),
    "two for each channel": ("Conv", (8, 1, 5, 5), (4, 6, 6), {"group": 4}),
    "one axis": ("Conv", (8, 3, 5), (3, 9), {}),
}


def layer(name):
    op, shape, sizes, attributes = LAYERS[name]
    weight = np.abs(normal(*shape)) * np.sign(normal(*shape, seed=1) + 1) + 1
    nodes = [node(op, "x w", "y", **attributes)]
    return kit.model(nodes, {"x": ["n", *sizes]}, "y", {"w": weight}), normal(16, *sizes, seed=2)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "options",
    [{"rounding": "nearest"}, {"rounding": "gptq"}, {"scheme": "int8-per-tensor"}],
    ids=str,
)
def test_the_default_weights_cannot_saturate_where_plain_ones_do(name, options):
    model, x = layer(name)
    written = quick_quantize(model, x, ops="default", **options).model
    assert "QuantizeLinear" in kit.op_types(written)
    assert not saturates(stored_weight(written))
    assert saturates(stored_weight(quick_quantize(model, x, plain=True, storage="signed").model))
    assert kit.output_qsnr(model, written, {"x": x}, optimized=True) > 20


def test_a_depthwise_weight_keeps_its_whole_range_unless_its_recipe_is_older():
    nodes = [node("Conv", "x w", "y", group=8)]
    model = kit.model(nodes, {"x": ["n", 8, 6, 6]}, "y", {"w": 1 + normal(8, 1, 3, 3) / 10})
    made = quick_quantize(model, normal(16, 8, 6, 6), rounding="nearest")
    assert stored_weight(made.model).max() == 127
    assert qanalyze.check(made.model).passed
    older = quick_quantize(model, recipe=replace(made.recipe, edition=1))
    assert not saturates(stored_weight(older.model))


def test_dynamic_weights_cannot_saturate_and_weights_alone_keep_their_whole_range():
    model, x = layer("matmul")
    assert not saturates(stored_weight(quick_quantize(model, scheme="dynamic").model))
    assert saturates(stored_weight(quick_quantize(model, x, scheme="w8").model))


def test_a_recipe_with_other_scales_is_bounded_too():
    model, x = layer("matmul")
    recipe = quick_quantize(model, x, ops="default").recipe
    recipe.weight_scales["n_y"] = WeightScales(8, [0.01] * 8, [0] * 8)
    codes = stored_weight(quick_quantize(model, recipe=recipe).model)
    assert codes.max() == 127
    assert not saturates(codes)


@given(st.lists(st.integers(-128, 127), min_size=1, max_size=9))
def test_bounding_moves_only_the_pairs_that_need_it(values):
    before = np.array([values], np.int8)
    after = before.copy()
    bound_pairs(after)
    assert not saturates(after)
    assert saturates(before) or np.array_equal(before, after)
