"""Without data, a fragile weight is protected, and a model that a trial run ruins is refused."""

import numpy as np
import onnx
import pytest

from qanalyze.errors import RefusalError
from tests import kit
from tests.kit import node, normal, quick_compress, quick_quantize, quick_stats

UNITS = np.geomspace(1e-2, 1e4, 64).astype(np.float32)
WAYS = {
    "w8": (quick_quantize, {"scheme": "w8"}),
    "dynamic": (quick_quantize, {"scheme": "dynamic"}),
    "w4": (quick_quantize, {"scheme": "w4"}),
    "stats": (quick_stats, {"scheme": "w8"}),
    "rule": (quick_compress, {}),
    "auto": (quick_compress, {"auto": True}),
    "bits": (quick_compress, {"bits": 5}),
    "budget": (quick_compress, {"max_size": "45%"}),
}


def with_head(nodes, inputs, dtype=np.float32, **weights):
    """A model in which an ordinary layer, with most of the weights, reads the tensor h."""
    weights["head"] = normal(64, 256, seed=9, scale=0.1)
    weights = {name: array.astype(dtype) for name, array in weights.items()}
    steps = [*nodes, node("MatMul", "h head", "y")]
    return kit.model(steps, inputs, {"y": (dtype, None)}, weights)


def fourier_features():
    """Coordinates in metres: the generated inputs are far too small to show the damage."""
    nodes = [node("MatMul", "x w", "p"), node("Cos", "p", "h")]
    source = with_head(nodes, {"x": ["n", 64]}, w=normal(64, 64, seed=1, scale=0.1))
    return source, normal(32, 64, scale=500)


def mixed_units(dtype=np.float32):
    weight = normal(64, 64, seed=1, scale=0.1) / UNITS[:, None]
    nodes = [node("Gemm", "x w", "p", transB=1), node("Relu", "p", "h")]
    source = with_head(nodes, {"x": (dtype, ["n", 64])}, dtype, w=weight.T.copy())
    return source, (normal(32, 64) * UNITS).astype(dtype)


def weight_on_the_left():
    """No scale can move into this weight."""
    nodes = [node("Gemm", "w x", "p", transB=1), node("Transpose", "p", "h")]
    source = with_head(nodes, {"x": ["n", 64]}, w=normal(64, 64, seed=1) / UNITS)
    return source, normal(32, 64) * UNITS


def cancelling():
    """Two products that nearly cancel. Only a run shows it."""
    first = normal(64, 64, seed=1)
    nodes = [node("MatMul", "x a", "p"), node("MatMul", "x b", "q"), node("Sub", "p q", "h")]
    noise = normal(64, 64, seed=2, scale=2e-5)
    return with_head(nodes, {"x": ["n", 64]}, a=first, b=first + noise)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [fourier_features, mixed_units, weight_on_the_left])
def test_a_fragile_weight_is_protected_and_the_rest_shrinks(make, way, tmp_path):
    (source, x), (command, options) = make(), WAYS[way]
    result = command(source, **options)
    result.save(path := tmp_path / "out.onnx")
    assert kit.output_qsnr(source, path, {"x": x}, optimized=True) > (15 if way == "w4" else 20)
    assert path.stat().st_size < 0.5 * source.ByteSize()
    said = any("stay in float" in note or "evened out" in note for note in result.notes)
    assert said or "channel scales" in result["w"].method


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_recipe_makes_the_protected_model_again(dtype):
    source, x = mixed_units(dtype)
    result = quick_quantize(source, scheme="w8")
    assert kit.output_qsnr(source, result.model, {"x": x}) > 30
    assert quick_quantize(source, recipe=result.recipe).model == result.model


def test_a_vector_that_standardises_mixed_units_stays_in_float():
    nodes = [node("Mul", "x scale", "y")]
    units = np.geomspace(1e-3, 1e4, 1024).astype(np.float32)
    source = kit.model(nodes, {"x": ["n", 1024]}, "y", {"scale": 1 / units})
    small = quick_compress(source).model
    assert kit.output_qsnr(source, small, {"x": normal(8, 1024) * units}) > 30


def test_the_user_can_still_have_a_fragile_weight_changed():
    source, _ = fourier_features()
    assert quick_compress(source)["w"].skipped == "feeds Cos"
    for options in ({"no_guard": True}, {"include": "w"}, {"bits": 6, "force": True}):
        assert quick_compress(source, **options)["w"].skipped is None
    assert "n_p" in quick_quantize(source, scheme="w8", plain=True).quantized


@pytest.mark.parametrize("name", ["digits_mlp", "digits_cnn", "digits_transformer"])
def test_an_ordinary_model_is_left_alone(samples, name, tmp_path):
    result = quick_quantize(samples / f"{name}.onnx", scheme="w4")
    assert (result.recipe.node_overrides, result.recipe.adjustments) == ({}, [])
    result.save(tmp_path / "out.onnx")
    assert result.verdict.grade == "unknown"


@pytest.mark.parametrize("scheme", ["w8", "dynamic"])
def test_quantize_does_not_write_what_its_trial_run_shows_ruined(scheme, run, tmp_path):
    onnx.save(source := cancelling(), model := tmp_path / "model.onnx")
    words = "quantize", model, "--scheme", scheme, "-o", (out := tmp_path / "out.onnx")
    outcome = run(*words)
    assert (outcome.exit_code, out.exists()) == (1, False)
    assert "on generated inputs" in " ".join(outcome.output.split())
    for command in (quick_quantize, quick_stats):
        with pytest.raises(RefusalError, match="--data"):
            command(source, scheme=scheme).save(out)
    assert run(*words, "--force").exit_code == 0
    assert kit.output_qsnr(source, out, {"x": normal(32, 64)}) < 5


@pytest.mark.parametrize("flags", [("--bits", 4), ("--max-size", "20%")])
def test_compress_weights_fails_if_its_trial_run_shows_ruin(flags, run, tmp_path):
    onnx.save(cancelling(), model := tmp_path / "model.onnx")
    words = "compress-weights", model, *flags, "-o", (out := tmp_path / "out.onnx")
    outcome = run(*words)
    assert (outcome.exit_code, out.exists()) == (1, False)
    assert "on generated inputs" in " ".join(outcome.output.split())
    assert (run(*words, "--no-guard").exit_code, out.exists()) == (0, True)


def test_the_default_rule_spends_what_it_takes_to_avoid_ruin(tmp_path):
    result = quick_compress(source := cancelling())
    result.save(path := tmp_path / "out.onnx")
    assert kit.output_qsnr(source, path, {"x": normal(32, 64)}) > 20
    assert (result.missed, result["head"].skipped) == (None, None)


def test_a_float16_model_is_judged_as_it_is_deployed():
    nodes = [node("Mul", "x s", "m"), node("MatMul", "m w", "p"), node("Relu", "p", "h")]
    weights = {"s": 1 + normal(64, scale=0.1), "w": normal(64, 64, scale=0.1)}
    source = with_head(nodes, {"x": (np.float16, ["n", 64])}, np.float16, **weights)
    result, data = quick_quantize(source, scheme="w8"), {"x": normal(8, 64).astype(np.float16)}
    assert kit.output_qsnr(source, result.model, data, optimized=True) > 30
    assert result.verdict.grade == "unknown"


def test_a_model_that_draws_random_numbers_is_tried_on_the_same_draws():
    nodes = [node("RandomNormalLike", "x", "h")]
    result = quick_quantize(with_head(nodes, {"x": ["n", 64]}), scheme="w8")
    assert result.verdict.grade == "unknown"
    assert not any("could not be tried" in note for note in result.notes)
