"""Each step of the default earns its place, and a user can add one."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime as ort
import pytest

import qanalyze
from qanalyze import steps
from qanalyze.algorithms.default import DEFAULT_STEPS
from qanalyze.errors import OptionError
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import Recipe
from tests import kit
from tests.kit import node, normal, plain_quantize, quick_quantize

WIDTH = 64


def dense(nodes, width=WIDTH, **weights):
    weights = {name: np.float32(weight) for name, weight in weights.items()}
    return kit.model(nodes, {"x": ["n", width]}, "y", weights)


def product(width=WIDTH):
    return dense([node("MatMul", "x w", "y")], width, w=normal(width, width))


def rows(seed, width=WIDTH):
    return normal(64, width, seed=seed)


def for_equalization():
    gains = np.geomspace(1, 300, WIDTH)
    nodes = [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r b", "y")]
    a, b = normal(WIDTH, WIDTH) * gains, normal(WIDTH, WIDTH, seed=1) / gains[:, None]
    return dense(nodes, a=a, b=b), rows, {"ops": "default"}


def for_smoothquant():
    gains = np.where(np.arange(WIDTH) == 3, 100, 1).astype(np.float32)
    model = dense([node("MatMul", "x w", "y")], w=normal(WIDTH, WIDTH) / gains[:, None])
    return model, lambda seed: rows(seed) * gains, {"ops": "default"}


def for_clipping():
    def heavy_tails(seed):
        return np.random.default_rng(seed).laplace(size=(64, WIDTH)).astype(np.float32)

    return product(), heavy_tails, {"activation_bits": 4}


def for_free_fallback():
    """Integers save no time in a depthwise Conv, and its input has a wide range."""
    nodes = [node("Conv", "x w", "c", group=8, pads=[1] * 4), node("Tanh", "c", "y")]
    model = kit.model(nodes, {"x": ["n", 8, 8, 8]}, "y", {"w": normal(8, 1, 3, 3) / 3})

    def spotted(seed):
        x = pictures(seed)
        x[:, :, 0, 0] = 40
        return x

    return model, spotted, {}


def spiky(size, width=WIDTH):
    """Each sample has a huge value in some channel, which no scale of a channel can remove."""

    def data(seed):
        x = rows(seed, width)
        x[np.arange(64), np.random.default_rng(seed).integers(width, size=64)] = size
        return x

    return data


def for_fallback():
    """The first layer has a hundredth of the work, and most of the noise."""
    nodes = [node("MatMul", "x a", "h"), node("Tanh", "h", "t"), node("MatMul", "t b", "u")]
    nodes += [node("Tanh", "u", "v"), node("MatMul", "v c", "y")]
    weights = {"b": normal(WIDTH, 512) / 16, "c": normal(512, 512, seed=1)}
    return dense(nodes, a=np.eye(WIDTH), **weights), spiky(100), {}


def for_rescue():
    """The noisy layer has half of the work, so only a broken model gives it up."""
    nodes = [node("MatMul", "x a", "h"), node("Tanh", "h", "t"), node("MatMul", "t b", "y")]
    return dense(nodes, a=np.eye(WIDTH), b=normal(WIDTH, WIDTH)), spiky(3000), {}


def for_widening():
    """The first of many layers has weights of very different sizes."""
    nodes = [node("MatMul", f"h{at} w{at}", f"h{at + 1}") for at in range(12)]
    nodes = [node("Identity", "x", "h0"), *nodes, node("Identity", "h12", "y")]
    weights = {f"w{at}": np.eye(WIDTH) * (1 + at / 100) for at in range(12)}
    return dense(nodes, **weights | {"w0": normal(WIDTH, WIDTH)}), rows, {"scheme": "w4"}


def for_float_inputs():
    gains = np.where(np.arange(WIDTH) % 16 == 3, 300, 1).astype(np.float32)
    weight = normal(WIDTH, WIDTH) * (gains == 1)[:, None]
    model = dense([node("MatMul", "x w", "y")], w=weight)
    return model, lambda seed: rows(seed) * gains, {"scheme": "w8"}


def for_gptq():
    def correlated(seed):
        return normal(64, 4, seed=seed) @ normal(4, WIDTH) + rows(seed) / 20

    return product(), correlated, {"scheme": "w8"}


def for_layer_fit():
    """The second layer gets far more channels than the first can vary, so it can undo its noise."""
    nodes = [node("MatMul", "x a", "h"), node("MatMul", "h b", "y")]
    model = dense(nodes, 8, a=normal(8, WIDTH), b=normal(WIDTH, 8, seed=1))
    return model, lambda seed: normal(128, 8, seed=seed), {"scheme": "w4a8"}


def for_awq():
    gains = np.where(np.arange(WIDTH) % 16 == 3, 8, 1).astype(np.float32)
    return product(), lambda seed: rows(seed) * gains, {"scheme": "w4", "weight_bits": 4}


def for_head_scaling():
    """A head that is tied to its table, and reads one huge channel."""
    gains = np.where(np.arange(WIDTH) == 3, 200, 1).astype(np.float32)
    nodes = [node("Gather", "table ids", "e"), node("Tanh", "e", "t"), node("Mul", "t gains", "h")]
    nodes += [node("Transpose", "table", "tied"), node("MatMul", "h tied", "logits")]
    nodes += [node("Identity", "logits", "y"), node("Cast", "x", "ids", to=7)]
    weights = {"table": normal(200, WIDTH) / np.sqrt(gains), "gains": gains}
    model = kit.model([nodes[-1], *nodes[:-1]], {"x": ["n", 8]}, "y logits", weights)

    def ids(seed):
        return np.random.default_rng(seed).integers(200, size=(64, 8)).astype(np.float32)

    return model, ids, {"scheme": "w8"}


def pictures(seed):
    return normal(32, 8, 8, 8, seed=seed)


def activated(activation, gains=1.0, shift=0.0):
    """Two Convs around the nodes from h to a. The second undoes the first one's gains."""
    nodes = [node("Conv", "x w b", "h"), *activation, node("Conv", "a d", "y", group=8)]
    gains = np.broadcast_to(gains, 8).astype(np.float32)[:, None, None, None]
    weights = {"w": normal(8, 8, 1, 1) / 3 * gains, "d": normal(8, 1, 3, 3) / gains}
    weights["b"] = np.broadcast_to(shift, 8).astype(np.float32)
    return kit.model(nodes, {"x": ["n", 8, 8, 8]}, "y", weights)


HARD_SWISH = [node("HardSwish", "h", "a")]
SILU = [node("Sigmoid", "h", "s"), node("Mul", "h s", "a")]


def for_gated_equalization():
    return activated(HARD_SWISH, [40, 40, 1, 1, 1, 1, 1, 1]), pictures, {"target": "full-int8"}


def for_reader_ranges():
    return activated(SILU, shift=[-90, 0, 0, 0, 0, 0, 0, 0]), pictures, {"target": "full-int8"}


def for_full_fallback():
    """Narrow pointwise Convs with a change of layout between them, as in a ShuffleNet."""
    nodes = [node("Conv", "x w", "a"), node("Transpose", "a", "t", perm=[0, 1, 3, 2])]
    nodes += [node("Conv", "t w", "y")]
    model = kit.model(nodes, {"x": ["n", 24, 192, 192]}, "y", {"w": normal(24, 24, 1, 1) / 5})
    return model, lambda seed: normal(8, 24, 192, 192, seed=seed), {}


def for_bias_correction():
    model = dense([node("Gemm", "x w b", "y")], w=normal(WIDTH, WIDTH), b=normal(WIDTH))
    return model, lambda seed: rows(seed) + 5, {"scheme": "w4a8", "rounding": "nearest"}


CASES = {
    "equalization": for_equalization,
    "smoothquant": for_smoothquant,
    "clipping": for_clipping,
    "free-fallback": for_free_fallback,
    "fallback": for_fallback,
    "widening": for_widening,
    "float-inputs": for_float_inputs,
    "gptq": for_gptq,
    "layer-fit": for_layer_fit,
    "awq": for_awq,
    "head-scaling": for_head_scaling,
    "gated-equalization": for_gated_equalization,
    "reader-ranges": for_reader_ranges,
    "full-fallback": for_full_fallback,
    "bias-correction": for_bias_correction,
}


def unseen_qsnr(model, result, data):
    return kit.output_qsnr(model, result.model, {"x": data(2)}, optimized=True)


@pytest.mark.parametrize("name", CASES)
def test_the_default_is_worse_on_unseen_data_without_any_one_step(name):
    model, data, options = CASES[name]()
    made = quick_quantize(model, calib=data(1), **options)
    assert [row.name for row in made.steps if row.kept and row.name == name] == [name]
    # The fallbacks stand in for each other, so a gain is measured without them all.
    kinds = {name, *(("fallback", "full-fallback") if name == "free-fallback" else ())}
    never = [replace(step, min_gain=math.inf) for step in DEFAULT_STEPS if step.name in kinds]
    without = quick_quantize(model, calib=data(1), steps=never, **options)
    assert unseen_qsnr(model, made, data) > unseen_qsnr(model, without, data) + 1


def test_a_scaled_head_is_still_stored_once_and_its_recipe_gives_the_same_model():
    model, data, options = for_head_scaling()
    made = quick_quantize(model, calib=data(1), **options)
    assert [adjustment.kind for adjustment in made.recipe.adjustments] == ["head"]
    assert sum(array.size >= 200 * WIDTH for array in kit.stored(made.model).values()) == 1
    assert quick_quantize(model, recipe=made.recipe).model == made.model
    result = qanalyze.stats(model, data(1)[:4], recipe=made.recipe, quick=True)
    assert kit.same_db(
        result["logits"].qsnr, kit.output_qsnr(model, made.model, {"x": data(1)[:4]})
    )


def test_every_step_of_the_default_has_a_case():
    assert {step.name for step in DEFAULT_STEPS} == CASES.keys()


def test_few_channels_keep_their_integers_if_the_kernels_are_large():
    """Integers make such a CNN over twice as fast."""
    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "r"), node("Conv", "r w", "y")]
    model = kit.model(nodes, {"x": ["n", 32, 64, 64]}, "y", {"w": normal(32, 32, 3, 3) / 17})
    assert not quick_quantize(model, normal(8, 32, 64, 64)).recipe.node_overrides


def test_a_broken_model_is_rescued_whatever_the_price():
    model, data, _ = for_rescue()
    made = quick_quantize(model, calib=data(1))
    assert list(made.recipe.node_overrides) == ["n_h"]
    assert unseen_qsnr(model, made, data) > 25
    cautious = steps.Fallback(min_rescue=2, max_slowdown=0)
    last_resort = quick_quantize(model, calib=data(1), steps=[cautious, cautious])
    assert [row.name for row in last_resort.steps if row.kept][-1] == "full-fallback"
    assert unseen_qsnr(model, last_resort, data) > 25


def test_the_gains_are_those_of_the_written_models():
    model, data, options = for_gptq()
    made = quick_quantize(model, calib=data(1), **options)
    nearest = quick_quantize(model, calib=data(1), rounding="nearest", **options)
    validation = {"x": data(1)[kit.held_out(64)]}
    before, after = (kit.output_qsnr(model, r.model, validation) for r in (nearest, made))
    (row,) = (row for row in made.steps if row.name == "gptq")
    assert kit.same_db(row.output_qsnr, after)
    assert row.gain == pytest.approx(after - before, abs=0.3)
    assert "gptq" in str(made)


def test_nearest_rounding_keeps_the_bias_correction(samples):
    model, calib = samples / "digits_cnn.onnx", samples / "digits_cnn_calib.npz"
    made = quick_quantize(model, calib, scheme="w4a8", rounding="nearest")
    assert not made.recipe.weight_scales
    _, test = kit.sample(samples, "cnn", 360, "test")
    assert kit.output_qsnr(model, made.model, test, "logits") > 17


def test_the_default_opens_few_sessions(samples, monkeypatch):
    opened, init = [], ort.InferenceSession.__init__
    monkeypatch.setattr(
        ort.InferenceSession, "__init__", lambda *a, **k: opened.append(1) or init(*a, **k)
    )
    name = "digits_transformer"
    qanalyze.quantize(samples / f"{name}.onnx", samples / f"{name}_calib.npz")
    assert len(opened) <= 25


@dataclass(frozen=True, kw_only=True)
class FloatNodes(steps.Step):
    name = "float-nodes"
    nodes: tuple = ()

    def propose(self, state):
        overrides = dict.fromkeys(self.nodes, steps.Override(activations=FLOAT))
        return steps.Proposal(replace(state.recipe, node_overrides=overrides), self.nodes)


def test_a_users_step_is_kept_only_if_it_helps_and_is_listed():
    model, data, _ = for_rescue()
    analyzer = qanalyze.Analyzer(model, data(1))
    results = [
        analyzer.stats(plain=True, quick=True, steps=[FloatNodes(nodes=nodes, min_gain=3)])
        for nodes in (("n_h",), ("n_y",))
    ]
    assert [(r.steps[-1].name, r.steps[-1].kept) for r in results] == [
        ("float-nodes", True),
        ("float-nodes", False),
    ]
    assert unseen_qsnr(model, results[0], data) > 25
    assert results[1].model == plain_quantize(model, data(1)).model


def test_a_step_that_is_undone_leaves_no_trace_even_if_it_changed_the_recipe_in_place():
    class Careless(steps.Step):
        def propose(self, state):
            state.recipe.ranges["x"] = steps.Range(-0.01, 0.01)
            return steps.Proposal(state.recipe, ["x"])

    made = plain_quantize(product(), rows(1), steps=[Careless()])
    assert made.model == plain_quantize(product(), rows(1)).model


def test_an_override_for_an_unknown_node_names_the_step():
    with pytest.raises(qanalyze.QAnalyzeError, match="float-nodes"):
        plain_quantize(product(), rows(1), steps=[FloatNodes(nodes=("n_z",))])


def test_block_scales_spend_their_steps_on_the_inputs_that_are_large():
    gains = np.geomspace(1, 100, WIDTH, dtype=np.float32)[np.argsort(normal(WIDTH))]
    model = dense([node("MatMul", "x w", "y")], w=normal(WIDTH, WIDTH) / gains[:, None] ** 0.5)
    made, nearest = (
        quick_quantize(
            model,
            rows(1) * gains,
            scheme="w4",
            weight_bits=4,
            rounding=rounding,
            steps=[steps.AWQ(min_gain=math.inf)],
        )
        for rounding in (None, "nearest")
    )
    better, worse = (
        unseen_qsnr(model, r, lambda seed: rows(seed) * gains) for r in (made, nearest)
    )
    assert better > worse + 2


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [(rows(1), [steps.GPTQ], "not an instance"), (None, [steps.GPTQ()], "needs samples")],
)
def test_a_wrong_list_of_steps_names_the_fix(data, given, message):
    with pytest.raises(OptionError, match=message):
        quick_quantize(product(), data, steps=given)


def test_a_layer_step_gets_the_input_of_the_model_as_refined_so_far():
    """The first layer's bias is shifted, so the second layer must see that shift."""
    seen = {}

    class Shifting(steps.LayerStep):
        def needs(self, layer):
            return steps.InputNeeds(quantized=True)

        def refine(self, layer, inputs, recipe):
            seen[layer.name] = inputs
            return [layer.correction(np.full(WIDTH, 0.25))] if layer.name == "n_h" else []

    nodes = [node("Gemm", "x a b", "h"), node("Tanh", "h", "t"), node("MatMul", "t c", "y")]
    model = dense(nodes, a=normal(WIDTH, WIDTH) / 8, b=normal(WIDTH), c=normal(WIDTH, WIDTH))
    made = plain_quantize(model, calib=rows(1), scheme="w4a8", steps=[Shifting(min_gain=-1000)])
    validation = {"x": rows(1)[kit.held_out(64)]}
    exact, quantized, _ = seen["n_y"].paired[1]
    for found, source in ((exact, model), (quantized, made.model)):
        wanted = np.concatenate(kit.tensors(source, validation, ["t"])["t"])
        np.testing.assert_allclose(np.sort(found[0], axis=0), np.sort(wanted, axis=0), atol=1e-5)
    assert np.abs(exact - quantized).mean() > 0.05


def test_the_fit_removes_the_error_from_upstream():
    """The first layer has no bias to correct, so its mean error reaches the second."""
    nodes = [node("MatMul", "x a", "h"), node("Gemm", "h c b", "y")]
    model = dense(nodes, a=normal(WIDTH, WIDTH), b=normal(WIDTH), c=np.eye(WIDTH))

    def quality(step):
        made = plain_quantize(model, calib=rows(1) + 5, scheme="w4", steps=[step])
        return kit.output_qsnr(model, made.model, {"x": rows(2) + 5})

    assert quality(steps.LayerFit()) > quality(steps.BiasCorrection()) + 8


def test_the_fit_makes_up_what_a_residual_branch_has_lost():
    """The branch is the first layer's output, which the second reads too."""
    nodes = [node("MatMul", "x a", "h"), node("MatMul", "x b", "g"), node("Add", "h g", "y")]
    weights = {"a": normal(WIDTH, WIDTH), "b": normal(WIDTH, WIDTH, seed=1) / 10}
    model, data = dense(nodes, **weights), normal(192, WIDTH)
    fitted, alone = (
        quick_quantize(model, calib=data, scheme="w4a8", steps=[steps.LayerFit(min_gain=gain)])
        for gain in (0, math.inf)
    )
    assert unseen_qsnr(model, fitted, rows) > unseen_qsnr(model, alone, rows) + 3


@pytest.mark.parametrize("flag", ["exclude", "widen"])
def test_the_fit_does_not_make_up_an_error_that_a_flag_has_removed(flag):
    nodes = [node("MatMul", "x a", "h"), node("MatMul", "h b", "y")]
    model = dense(nodes, 8, a=normal(8, 8) + 8 * np.eye(8), b=normal(8, 8, seed=1))
    options = {"calib": normal(128, 8, seed=1), "scheme": "w4a8", flag: "n_h"}
    usual = quick_quantize(model, calib=options["calib"], scheme="w4a8")
    again, kept = (
        quick_quantize(model, **options),
        quick_quantize(model, recipe=usual.recipe, **options),
    )
    better, worse = (unseen_qsnr(model, r, lambda seed: rows(seed, 8)) for r in (again, kept))
    assert better > worse + 1


@pytest.mark.parametrize("seed", range(3))
def test_on_few_rows_the_fit_is_no_worse_on_unseen_data(seed):
    nodes = [node("MatMul", "x a", "h"), node("Tanh", "h", "t"), node("MatMul", "t b", "y")]
    model = dense(nodes, a=normal(WIDTH, WIDTH, seed=seed) / 8, b=normal(WIDTH, WIDTH, seed=9))
    fitted, nearest = (
        quick_quantize(model, calib=rows(1)[:24], scheme="w4a8", rounding=rounding)
        for rounding in (None, "nearest")
    )
    assert unseen_qsnr(model, fitted, rows) > unseen_qsnr(model, nearest, rows) - 0.5


UNSMOOTHED = {"scheme": "w4a8", "steps": [steps.SmoothQuant(min_gain=math.inf)]}
SQUEEZED = [
    node("HardSwish", "h", "f"),
    node("GlobalAveragePool", "f", "p"),
    node("Sigmoid", "p", "e"),
    node("Mul", "f e", "a"),
]


@pytest.mark.parametrize("activation", [HARD_SWISH, SILU, SQUEEZED])
@pytest.mark.parametrize("options", [{"target": "full-int8"}, {"target": "qnn"}, UNSMOOTHED])
def test_gated_equalization_keeps_the_float_model_and_its_recipe_makes_the_file(
    activation, options
):
    model, x = activated(activation, [40, 40, 1, 1, 1, 1, 1, 1]), pictures(1)
    made = kit.quick_stats(model, x, **options)
    assert [adjustment.kind for adjustment in made.recipe.adjustments][-1] == "gate"
    exact = quick_quantize(
        model, recipe=Recipe(scheme="float", adjustments=made.recipe.adjustments)
    )
    assert kit.output_qsnr(model, exact.model, {"x": x}) > 100
    assert kit.same_db(made.output_qsnr, kit.output_qsnr(model, made.model, {"x": x}))
    assert quick_quantize(model, recipe=made.recipe).model == made.model
    assert min(row.qsnr for row in made.nodes) > 12


@pytest.mark.parametrize(
    ("activation", "wanted"),
    [
        (HARD_SWISH, (-3, None)),
        (SILU, (-6.8, None)),
        ([node("HardSigmoid", "h", "a", alpha=0.25)], (-2, 2)),
        ([node("Tanh", "h", "t"), node("Add", "t h", "a")], None),
    ],
)
def test_a_range_ends_where_its_readers_stop_telling_values_apart(activation, wanted):
    model = activated(activation, 8)
    made = kit.quick_stats(model, pictures(1), target="full-int8")
    found = made.recipe.read_ranges.get("h")
    assert found == (wanted and pytest.approx(wanted, abs=0.15))
    # What the cut removes is no error, so the row does not report it as one.
    for result in (made, kit.quick_compare(model, made.model, pictures(1))):
        assert next(row.qsnr for row in result.nodes if row.tensor == "h") > 28


def test_a_transposed_convolution_gets_its_mean_error_back():
    conv = node("ConvTranspose", "x w b", "y", strides=[2, 2])
    weights = {"w": normal(16, 8, 2, 2), "b": normal(8)}
    model, x = kit.model([conv], {"x": ["n", 16, 6, 6]}, "y", weights), normal(32, 16, 6, 6) + 4
    errors = []
    for repair in (None, "bias-correction"):
        made = plain_quantize(model, x, scheme="w4a8", repair=repair)
        exact, found = (kit.tensors(m, {"x": x}, ["y"])["y"] for m in (model, made.model))
        errors.append(np.abs(np.mean(np.subtract(exact, found), axis=(0, 1, 3, 4))).max())
    assert errors[1] < errors[0] / 10
