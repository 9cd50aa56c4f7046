import json

import numpy as np
import pytest
from hypothesis import given

from qanalyze.errors import FormatError, QAnalyzeError
from qanalyze.recipes.recipe import Adjustment, BiasShift, Recipe
from qanalyze.recipes.schemes import SCHEMES
from tests import kit
from tests.kit import node, normal, plain_quantize, plain_stats, quick_quantize, quick_stats
from tests.mutation import mutated

C = 4
SCALES = [0.25, 3.0, 1.0, 7.5]
INT8 = SCHEMES["int8"]
WEIGHTS = {
    "conv": normal(C, C, 3, 3, seed=1),
    "grouped": normal(C, 2, 3, 3, seed=2),
    "depthwise": normal(C, 1, 3, 3, seed=3),
    "matrix": normal(C, C, seed=4),
    "other": normal(C, C, seed=5),
    "wide": normal(6, C, seed=6),
    "b": normal(C, seed=7),
    "c": normal(C, seed=8),
    "positive": np.abs(normal(C, seed=9)) + 0.5,
}
NORM = node("BatchNormalization", "h b c c positive", "n")
FIRSTS = {
    "conv": (4, "equalize", [node("Conv", "x conv b", "h", "first"), node("Relu", "h", "r")]),
    "norm and pool": (
        4,
        "equalize",
        [
            node("Conv", "x conv", "h", "first"),
            NORM,
            node("LeakyRelu", "n", "l"),
            node("MaxPool", "l", "r", kernel_shape=[2, 2]),
        ],
    ),
    "transposed": (4, "equalize", [node("ConvTranspose", "x grouped b", "r", "first", group=2)]),
    "image": (4, "smooth", [node("Tanh", "x", "r")]),
    "gemm": (2, "equalize", [node("Gemm", "x other b", "r", "first", transB=1, beta=0.5)]),
    "matmul": (
        2,
        "equalize",
        [node("MatMul", "x other", "h", "first"), node("Add", "b h", "a"), node("Relu", "a", "r")],
    ),
    "layer norm": (2, "smooth", [node("LayerNormalization", "x b c", "r")]),
    "affine": (2, "smooth", [node("Mul", "x b", "m"), node("Add", "m c", "r")]),
    "rows": (2, "smooth", [node("Tanh", "x", "r")]),
}
LASTS = {
    4: [
        node("Conv", "r conv", "y", "last"),
        node("Conv", "r grouped b", "y", "last", group=2),
        node("Conv", "r depthwise", "y", "last", group=C),
        node("ConvTranspose", "r grouped", "y", "last", group=2),
    ],
    2: [node("MatMul", "r matrix", "y", "last"), node("Gemm", "r wide", "y", "last", transB=1)],
}
PAIRS = [(name, last) for name, (rank, *_) in FIRSTS.items() for last in LASTS[rank]]
NAMES = [f"{name}, {last.op_type} of {last.input[1]}" for name, last in PAIRS]


def build(name, last):
    rank, kind, nodes = FIRSTS[name]
    shape = [C, 7, 7][: rank - 1]
    model = kit.model([*nodes, last], {"x": ["n", *shape]}, "y", WEIGHTS)
    return model, {"x": normal(3, *shape, seed=10)}, [Adjustment(kind, "last", SCALES)]


@pytest.mark.parametrize(("name", "last"), PAIRS, ids=NAMES)
def test_an_adjustment_divides_the_input_and_keeps_the_output(name, last):
    model, data, adjustments = build(name, last)
    made = quick_quantize(model, recipe=Recipe(scheme="float", adjustments=adjustments)).model
    fed = next(other for other in made.graph.node if other.name == "last").input[0]
    before = kit.tensors(model, data, ["r"])["r"][0]
    after = kit.tensors(made, data, [fed])[fed][0]
    assert kit.qsnr(before, after * np.reshape(SCALES, (C, *[1] * (before.ndim - 2)))) > 110
    assert kit.output_qsnr(model, made, data) > 110
    assert len(made.graph.node) == len(model.graph.node) + (name in ("image", "rows"))


@pytest.mark.parametrize("name", ["conv", "norm and pool", "matmul", "layer norm", "rows"])
def test_stats_stays_right_under_an_adjustment(name):
    model, data, adjustments = build(name, LASTS[FIRSTS[name][0]][0])
    recipe = Recipe(adjustments=adjustments)
    result = quick_stats(model, data, recipe=recipe)
    kit.check_rows(model, result, data)
    assert [row.name for row in result.nodes] == [r.name for r in plain_stats(model, data).nodes]
    others = [other.name for other in model.graph.node if other.name != "last"]
    alone = quick_quantize(model, data, recipe=recipe, exclude=others).model
    assert kit.same_db(result["last"].local_qsnr, kit.output_qsnr(model, alone, data), 0.1)


@pytest.mark.parametrize("last", [*LASTS[4], *LASTS[2]], ids=lambda n: f"{n.op_type} {n.input[1]}")
def test_a_correction_shifts_each_channel_only_in_its_formats(last):
    model, data, _ = build("image" if last in LASTS[4] else "rows", last)
    shift = [1.0, -2.0, 0.5, 3.0, 4.0, -1.0][: 6 if last.op_type == "Gemm" else C]
    recipe = Recipe(bias_corrections={"last": BiasShift(INT8.weights, INT8.activations, shift)})

    def output(**options):
        return kit.tensors(plain_quantize(model, data, **options).model, data, ["y"])["y"][0]

    moved = np.moveaxis(output(recipe=recipe) - output(), 1, -1)
    np.testing.assert_allclose(moved, np.broadcast_to(shift, moved.shape), atol=1e-3)
    for options in ({"exclude": "last"}, {"scheme": "int8-per-tensor"}):
        np.testing.assert_array_equal(output(recipe=recipe, **options), output(**options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adjustments": [Adjustment("smooth", "lost", SCALES)]}, "Did you mean 'last'"),
        ({"adjustments": [Adjustment("smooth", "n_r", SCALES)]}, "does not multiply"),
        ({"adjustments": [Adjustment("smooth", "last", [1.0])]}, "4 input channels, not 1"),
        ({"adjustments": [Adjustment("equalize", "last", SCALES)]}, "no layer feeds it alone"),
        ({"adjustments": [Adjustment("smooth", "last", SCALES)] * 2}, "twice"),
        (
            {"bias_corrections": {"last": BiasShift(INT8.weights, INT8.activations, [1.0])}},
            "corrects 1 channels",
        ),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(changes, message):
    model, data, _ = build("rows", LASTS[2][0])
    with pytest.raises(FormatError, match=message):
        quick_quantize(model, data, recipe=Recipe(**changes))


STORED = {
    "adjustments": [{"kind": "equalize", "node": "last", "scales": SCALES}],
    "bias_corrections": {
        "last": {
            "weights": {"symmetric": True, "per": "channel"},
            "activations": {},
            "shift": [0.01, 0, -0.01, 0],
        }
    },
}


@given(mutated(STORED))
def test_a_damaged_recipe_is_refused_or_gives_a_finite_model(damaged):
    model, data, _ = build("gemm", LASTS[2][0])
    try:
        result = quick_quantize(model, data, recipe={"version": 1, **damaged})
    except QAnalyzeError:
        return
    assert result.outputs[0].nonfinite == 0


def test_a_tuned_recipe_of_version_1_gives_the_same_model_still(samples):
    saved = samples.parent / "tests/formats/tune_result_v1.json"
    recipe, held_out = (json.loads(saved.read_text())[key] for key in ("recipe", "held_out"))
    model, data = kit.sample(samples, "mlp", 128)
    result = quick_quantize(model, {"pixels": data["pixels"][3::4]}, recipe=recipe)
    assert recipe["adjustments"]
    assert recipe["bias_corrections"]
    assert result.output_qsnr == pytest.approx(held_out["output_qsnr"], abs=0.5)
