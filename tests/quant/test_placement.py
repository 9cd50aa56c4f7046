import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qanalyze
from tests import kit
from tests.kit import node, plain_quantize, plain_stats


def formats(result):
    return {row.name: row.format for row in result.nodes if row.format}


def test_a_convolutional_trunk_runs_in_integers(samples, tmp_path):
    result = plain_quantize(*kit.sample(samples, "cnn"))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(result.model.SerializeToString(), options)
    fused = kit.op_types(onnx.load(tmp_path / "fused.onnx"))
    assert {"QLinearConv", "QLinearAdd", "QGemm"} <= set(fused)
    assert not {"Conv", "Add", "BatchNormalization", "Gemm"} & set(fused)


def test_a_transformer_keeps_norms_softmax_and_gelu_in_float(samples):
    result = plain_stats(*kit.sample(samples, "transformer", 2))
    assert {row.op for row in result.nodes if row.format} == {"Gather", "MatMul", "Gemm"}
    assert all(row.local_qsnr == np.inf for row in result.nodes if not row.format)


def test_a_formula_between_convolutions_stays_in_float():
    nodes = [
        node("Conv", "x w", "a"),
        node("Tanh", "a", "t"),
        node("Add", "a t", "formula"),
        node("Reshape", "b shape", "bias"),
        node("Add", "formula bias", "biased"),
        node("Conv", "biased w", "c"),
        node("Add", "c a", "residual"),
        node("Conv", "residual w", "y"),
    ]
    weights = {"w": kit.normal(4, 4, 1, 1), "b": kit.normal(4), "shape": np.array([4, 1, 1])}
    result = plain_stats(kit.model(nodes, {"x": [1, 4, 5, 5]}, "y", weights))
    assert set(formats(result)) == {"n_a", "n_c", "n_residual", "n_y"}
    assert [row.tensor for row in result.quantizers] == ["x", "a", "biased", "c", "residual"]


def test_an_excluded_node_sees_float_values():
    source, data = kit.dense(depth=3), {"x": kit.normal(6, 16)}
    result = plain_stats(source, data, exclude="relu1")
    assert set(formats(result)) == {"fc0", "fc2"}
    assert "r0" not in [row.tensor for row in result.quantizers]
    assert np.array_equal(kit.stored(result.model)["w1"], kit.stored(source)["w1"])
    kit.check_rows(source, result, data)


def test_excluding_everything_changes_nothing(samples):
    result = plain_stats(*kit.sample(samples, "cnn", 2), exclude="*")
    assert result.output_qsnr == np.inf
    assert "nothing to quantize" in result.notes[0]


def test_ops_narrows_and_widens_the_list(samples):
    source, data = kit.sample(samples, "transformer", 2)
    for ops, wanted in [
        ("Gemm,Conv", {"Gemm"}),
        (["default", "Softmax"], {"Gather", "MatMul", "Gemm", "Softmax"}),
    ]:
        result = plain_stats(source, data, ops=ops)
        assert {row.op for row in result.nodes if row.format} == wanted
    with pytest.raises(qanalyze.QAnalyzeError, match="Did you mean 'MatMul'"):
        plain_stats(source, data, ops="Gemm,Matmul")
    with pytest.raises(qanalyze.QAnalyzeError, match="'Conv' matches no node"):
        plain_stats(source, data, ops="Conv")
