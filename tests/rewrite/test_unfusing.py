"""A model that onnxruntime has optimised is quantized as well as the one that it came from."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qanalyze
from qanalyze.graph.load import load_model
from qanalyze.graph.save import to_proto
from qanalyze.rewrite.unfusing import unfuse
from tests import kit
from tests.kit import normal, quick_quantize

WIDTH, TOKENS = 32, 6


def fused(op, inputs, outputs="y", **attributes):
    return kit.node(op, inputs.split(","), outputs, domain="com.microsoft", **attributes)


def convolution(inputs="x,w,b", opset=17, **attributes):
    weights = {"w": normal(4, 4, 3, 3), "b": normal(4)}
    nodes = [fused("FusedConv", inputs, pads=[1] * 4, **attributes)]
    return kit.model(nodes, {"x": [2, 4, 5, 5]}, "y", weights, opset), {"x": normal(2, 4, 5, 5)}


def matrix(op, inputs, **attributes):
    weights = {"w": normal(WIDTH, WIDTH), "b": normal(WIDTH)}
    model = kit.model([fused(op, inputs, **attributes)], {"x": [3, WIDTH]}, "y", weights)
    return model, {"x": normal(3, WIDTH, seed=1)}


def attention(mask=None, sizes=None, **attributes):
    columns = sum(sizes or [WIDTH] * 3)
    weights = {"w": normal(WIDTH, columns) / 4, "b": normal(columns)}
    inputs, feed = {"x": [2, TOKENS, WIDTH]}, {"x": normal(2, TOKENS, WIDTH, seed=1)}
    if mask is not None:
        inputs["m"], feed["m"] = (np.int32, np.shape(mask)), np.int32(mask)
    attributes |= {"qkv_hidden_sizes": sizes} if sizes else {}
    nodes = [fused("Attention", "x,w,b" + ",m" * (mask is not None), num_heads=4, **attributes)]
    return kit.model(nodes, inputs, "y", weights), feed


PADDED = [[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]


def embeddings(inputs, opset=17):
    weights = {name: normal(20, WIDTH, seed=at) for at, name in enumerate("wps")}
    weights |= {"g": normal(WIDTH), "b": normal(WIDTH, seed=1)}
    ids = np.random.default_rng(0).integers(20, size=(3, 2, TOKENS), dtype=np.int32)
    feed = {"i": ids[0], "t": ids[1], "at": ids[2], "m": np.int32(PADDED)}
    feed = {name: x for name, x in feed.items() if name in inputs.split(",")}
    outputs = {"y": None, "lengths": (np.int32, None), "sum": None}
    nodes = [fused("EmbedLayerNormalization", inputs, "y lengths sum", epsilon=1e-3)]
    declared = dict.fromkeys(feed, (np.int32, [2, TOKENS]))
    return kit.model(nodes, declared, outputs, weights, opset), feed


CASES = {
    "relu": convolution(activation="Relu"),
    "clip": convolution(activation="Clip", activation_params=[-1.0, 2.0]),
    "old clip": convolution(opset=10, activation="Clip", activation_params=[-1.0, 2.0]),
    "hard sigmoid": convolution(activation="HardSigmoid", activation_params=[0.3, 0.4]),
    "residual": convolution("x,w,b,x", activation="LeakyRelu", activation_params=[0.3]),
    "gemm": matrix("FusedGemm", "x,w,b", transB=1, activation="LeakyRelu", activation_alpha=0.3),
    "matmul": matrix("FusedMatMul", "x,w", transB=1, alpha=0.5),
    "attention": attention(),
    "scaled": attention(scale=0.3),
    "padding": attention(PADDED, [16, 16, 48]),
    "causal": attention(PADDED, unidirectional=1),
    "embeddings": embeddings("i,t,w,p,s,g,b,m"),
    "old embeddings": embeddings("i,,w,p,,g,b", opset=11),
    "given positions": embeddings("i,t,w,p,s,g,b,m,at"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_parts_compute_what_the_fused_operator_does(name):
    model, feed = CASES[name]
    parts = to_proto(unfuse(load_model(model).model))
    assert model.graph.node[0].op_type not in kit.op_types(parts)
    wanted, found = (kit.session(each).run(None, feed) for each in (model, parts))
    for one, other in zip(wanted, found, strict=True):
        np.testing.assert_allclose(other, one, rtol=1e-4, atol=1e-4)


@pytest.fixture
def optimised(samples, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(samples / "digits_cnn.onnx", options)
    assert "FusedConv" in kit.op_types(onnx.load(tmp_path / "optimised.onnx"))
    return tmp_path / "optimised.onnx"


def test_an_optimised_model_shrinks_as_its_source_does(samples, optimised):
    source, data = kit.sample(samples, "cnn", 32)
    made, usual = quick_quantize(optimised, data), quick_quantize(source, data)
    assert made.bytes_after < 1.05 * usual.bytes_after
    assert kit.output_qsnr(source, made.model, data, "logits", optimized=True) > 30
    assert quick_quantize(optimised, recipe=made.recipe).model == made.model


def test_commands_that_quantize_nothing_see_the_model_as_it_is(samples, optimised):
    _, data = kit.sample(samples, "cnn", 8)
    assert "FusedConv" in {row.op for row in qanalyze.compare(optimised, optimised, data).nodes}
    assert "FusedConv" not in {row.op for row in kit.quick_stats(optimised, data).nodes}


@pytest.mark.parametrize("mask", [None, [6, 6, 0, 2], [[1], [1]]])
def test_an_attention_with_a_cache_or_an_unusual_mask_stays_and_is_named(mask):
    model, feed = attention(mask)
    if mask is None:
        model.graph.node[0].output.append("present")
        model.graph.output.append(kit.info("present", None))
    made = quick_quantize(model, [feed])
    assert any("Attention stay in float" in note for note in made.notes)


@pytest.mark.parametrize("name", ["padding", "embeddings"])
def test_the_name_of_a_fused_node_excludes_all_its_parts(name):
    model, feed = CASES[name]
    assert len(quick_quantize(model, [feed], scheme="w8").weights) == 3
    assert not quick_quantize(model, [feed], scheme="w8", exclude="n_y").weights
