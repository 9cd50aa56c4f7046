"""A float16 source gets integer kernels, and a grouped ConvTranspose a scale for each channel."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tests import kit
from tests.kit import node, normal, quick_quantize, quick_stats


def half_cnn(keeps_float_ends=False):
    weights = {"a": normal(64, 16, 3, 3) / 12, "b": normal(64, 64, 3, 3, seed=1) / 24}
    nodes = [node("Conv", "h a", "c"), node("Relu", "c", "r"), node("Conv", "r b", "z")]
    ends, kind = (np.float32, onnx.TensorProto.FLOAT) if keeps_float_ends else (np.float16, 10)
    nodes = [node("Cast", "x", "h", to=10), *nodes, node("Cast", "z", "y", to=kind)]
    half = {name: weight.astype(np.float16) for name, weight in weights.items()}
    model = kit.model(nodes, {"x": (ends, ["n", 16, 16, 16])}, {"y": (ends, None)}, half)
    return model, normal(16, 16, 16, 16).astype(ends)


def kernels(model, folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return kit.op_types(onnx.load(folder / "optimised.onnx"))


@pytest.mark.parametrize("keeps_float_ends", [False, True])
def test_a_float16_model_gets_integer_kernels_and_keeps_its_ends(keeps_float_ends, tmp_path):
    model, x = half_cnn(keeps_float_ends)
    made = quick_stats(model, x)
    assert kernels(made.model, tmp_path).count("QLinearConv") == 2
    assert made.model.graph.input == model.graph.input
    assert kit.session(made.model).run(None, {"x": x})[0].dtype == x.dtype
    assert kit.same_db(made.output_qsnr, kit.output_qsnr(model, made.model, {"x": x}), 0.05)
    assert made.output_qsnr > 28
    assert quick_quantize(model, recipe=made.recipe).model == made.model


def test_a_weight_that_stays_in_float_is_still_stored_in_float16():
    model, x = half_cnn()
    made = quick_quantize(model, x, exclude="n_z")
    assert made.bytes_after < 0.95 * made.bytes_before


def test_weights_only_leaves_a_float16_model_in_float16_also_among_several_schemes():
    model, x = half_cnn()
    wide, light = quick_stats(model, x, scheme=["int8", "w8"]).results
    assert (wide.recipe.rewrites, light.recipe.rewrites) == (["float32"], [])
    assert light.model == quick_quantize(model, x, scheme="w8").model


@pytest.mark.parametrize("target", ["cpu", "full-int8", "tensorrt"])
@pytest.mark.parametrize("groups", [2, 8])
def test_every_channel_of_a_grouped_transposed_convolution_keeps_its_precision(groups, target):
    """The normalisation makes one channel's weights a hundred times the others'."""
    variance = np.where(np.arange(8) == 5, 1e-4, 1).astype(np.float32)
    weights = {"w": normal(8, 8 // groups, 3, 3), "one": np.ones(8, "f4"), "v": variance}
    weights |= {"b": normal(8), "down": np.sqrt(variance)[:, None, None]}
    nodes = [node("ConvTranspose", "x w b", "d", group=groups, strides=[2, 2])]
    nodes += [node("BatchNormalization", "d one b b v", "y", epsilon=1e-9)]
    model, x = kit.model(nodes, {"x": ["n", 8, 6, 6]}, "y", weights), normal(16, 8, 6, 6)
    made = quick_quantize(model, x, target=target)
    (balanced,) = (item.output[0] for item in made.model.graph.node if item.name == "n_d")
    wanted = np.concatenate(kit.tensors(model, {"x": x}, ["d"])["d"]) - weights["b"][:, None, None]
    found = np.concatenate(kit.tensors(made.model, {"x": x}, [balanced])[balanced])
    for channel in range(8):
        assert np.corrcoef(wanted[:, channel].ravel(), found[:, channel].ravel())[0, 1] > 0.999
    assert kit.output_qsnr(model, made.model, {"x": x}) > 25
