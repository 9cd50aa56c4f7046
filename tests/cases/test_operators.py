"""Valid graphs that are unusual, and those that onnxruntime's optimiser gets wrong."""

import os

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import qanalyze
from qanalyze.rewrite import opset
from tests import kit
from tests.kit import node, normal, quick_compress, quick_quantize, quick_stats

PRODUCT, W = node("MatMul", "x w", "a"), {"w": normal(8, 8)}
IMAGE = [{"x": normal(1, 4, 10, 8)}]


def check(source, feeds, least=25, **options):
    """The figures are plain onnxruntime's, with and without its optimiser."""
    result = quick_stats(source, feeds, **options)
    row = result.outputs[0]
    for figure, optimized in ((row.qsnr, False), (row.qsnr_optimized, True)):
        assert kit.same_db(
            figure, kit.output_qsnr(source, result.model, feeds, row.name, optimized)
        )
    assert row.qsnr_optimized > max(least, row.qsnr - 3)
    return result


def test_a_scan_reads_outer_values():
    steps = [
        node("Add", "state row", "sum"),
        node("Mul", "sum gain", "next"),
        node("Neg", "next", "out"),
    ]
    body = kit.graph(steps, {"state": None, "row": None}, "next out")
    nodes = [
        PRODUCT,
        node("ReduceMean", "a", "first", axes=[0], keepdims=0),
        node("Sigmoid", "first", "gain"),
    ]
    nodes.append(node("Scan", "first a", "last y", body=body, num_scan_inputs=1))
    check(kit.model(nodes, {"x": [5, 8]}, "y", W), [{"x": normal(5, 8)}])


def test_a_sparse_constant():
    parts = (
        numpy_helper.from_array(normal(3), "v"),
        numpy_helper.from_array(np.array([0, 5, 9]), "i"),
    )
    weight = node("Constant", [], "w", sparse_value=helper.make_sparse_tensor(*parts, [4, 4]))
    result = check(kit.model([weight, PRODUCT], {"x": ["n", 4]}, "a"), [{"x": normal(2, 4)}])
    assert [row.name for row in result.weights] == ["w"]


def test_bfloat16_goes_in_and_comes_out(tmp_path):
    half, x = ml_dtypes.bfloat16, normal(4, 8)
    nodes = [node("Cast", "h", "x", to=1), PRODUCT, node("Cast", "a", "y", to=16)]
    result = quick_stats(kit.model(nodes, {"h": (half, ["n", 8])}, {"y": (half, None)}, W), x)
    plain = quick_stats(kit.model([PRODUCT], {"x": ["n", 8]}, "a", W), np.float32(x.astype(half)))
    assert result.output_qsnr == pytest.approx(plain.output_qsnr)
    result.save(tmp_path / "out.onnx")


@pytest.mark.parametrize("scheme", ["int8", "w4"])
@pytest.mark.parametrize("given", [{}, {"gain": np.float32([5])}])
def test_an_input_keeps_its_default_and_can_be_fed(scheme, given):
    inputs, weights = {"x": ["n", 8], "gain": [1]}, W | {"gain": np.float32([2])}
    source = kit.model([PRODUCT, node("Mul", "a gain", "y")], inputs, "y", weights)
    source.graph.input[0].type.denotation = "TENSOR"
    source.graph.output[0].metadata_props.add(key="unit", value="metres")
    x = {"x": normal(4, 8)}
    result = check(source, [x | given], 18, scheme=scheme)
    assert result.model.graph.input == source.graph.input
    assert result.model.graph.output[0].metadata_props == source.graph.output[0].metadata_props
    assert kit.stored(result.model)["gain"] == [2]
    wanted = np.abs(x["x"] @ W["w"]).max() * given.get("gain", [2])[0]
    found = qanalyze.ranges(source, [x | given])["y"]
    assert max(-found.min, found.max) == pytest.approx(wanted)
    small = quick_compress(source, [x | given], bits=4, force=True)
    assert kit.same_db(small.output_qsnr, kit.output_qsnr(source, small.model, [x | given]))


@pytest.mark.parametrize("scales", [[0.6, 0.6], [1.7, 2.5], [0.6, 1.7]])
def test_an_old_resize_picks_the_same_pixels(scales):
    nodes = [PRODUCT, node("Resize", "a scales", "y")]
    weights = W | {"scales": np.float32([1, 1, *scales])}
    check(kit.model(nodes, {"x": [1, 4, 10, 8]}, "y", weights, 10), IMAGE)


def test_a_conversion_that_changes_an_integer_output_is_refused(monkeypatch):
    def spoil(graph, resize, may_shrink):
        resize.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "floor")
        key = "coordinate_transformation_mode"
        resize.attributes[key] = ir.AttrString(key, "asymmetric")

    monkeypatch.setattr(opset, "_keep_old_resize", spoil)
    nodes = [PRODUCT, node("Resize", "a scales", "r"), node("ArgMax", "r", "y", axis=1)]
    weights = W | {"scales": np.float32([1, 1, 0.6, 0.6])}
    source = kit.model(nodes, {"x": [1, 4, 10, 8]}, {"y": (np.int64, None)}, weights, 10)
    with pytest.raises(qanalyze.QAnalyzeError, match="changes its output 'y'"):
        quick_quantize(source, IMAGE)


@pytest.mark.parametrize("scheme", ["int8", "int16"])
@pytest.mark.parametrize(
    ("dtype", "op", "attributes", "width"),
    [
        (np.float16, "Pad", {"pads": [0, 1, 0, 1]}, 10),
        (np.float16, "Pad", {"pads": [0, 1, 0, 1], "value": 2.0}, 10),
        (np.float16, "Pad", {"pads": [0, 1, 0, 1], "mode": "reflect"}, 10),
        (np.float64, "Pad", {"pads": [0, 1, 0, 1], "value": 2.0}, 10),
        (np.float16, "Clip", {"min": -0.5, "max": 3e38}, 8),
        (np.float16, "Clip", {"max": 0.5}, 8),
        (np.float16, "Dropout", {"ratio": 0.3}, 8),
    ],
)
def test_an_attribute_that_becomes_an_input_gets_the_type_of_the_data(
    dtype, op, attributes, width, scheme
):
    nodes = [node(op, "x", "a", **attributes), node("MatMul", "a w", "y")]
    weights = {"w": normal(width, 4).astype(dtype)}
    source = kit.model(nodes, {"x": (dtype, [6, 8])}, {"y": (dtype, [6, 4])}, weights, 10)
    feeds = [{"x": normal(6, 8).astype(dtype)}]
    written = quick_quantize(source, feeds, scheme=scheme).model
    assert written.opset_import[0].version > 10
    assert kit.output_qsnr(source, written, feeds) > 30


def test_a_group_normalization_keeps_its_meaning_at_a_later_opset():
    nodes = [PRODUCT, node("GroupNormalization", "a g g", "y", num_groups=2)]
    source = kit.model(nodes, {"x": [1, 4, 10, 8]}, "y", W | {"g": np.float32([1, 3])}, 18)
    check(source, IMAGE, 60, scheme="int16")


@pytest.mark.parametrize(
    ("equation", "shape", "channels"), [("bi,oi->bo", (48, 40), 48), ("...i,io", (40, 48), 48)]
)
def test_einsum_weights_take_the_weights_format(equation, shape, channels):
    product = node("Einsum", "x w", "y", equation=equation)
    source = kit.model([product], {"x": ["n", 40]}, "y", {"w": normal(*shape)})
    result = check(source, [{"x": normal(6, 40)}], 12, scheme="w4a8", ops="default,Einsum")
    assert [(row.format, row.per) for row in result.weights] == [("int4", "channel")]
    assert kit.stored(result.model)["w_scale"].shape == (channels,)


@pytest.mark.parametrize("storage", ["signed", "unsigned"])
def test_a_pools_dilations_and_indices_survive(storage):
    pools = [node("MaxPool", "a", "m where", kernel_shape=[2, 2])]
    pools.append(node("AveragePool", "m", "y", kernel_shape=[2, 2], dilations=[2, 1]))
    outputs = {"y": None, "where": (np.int64, None)}
    source = kit.model([PRODUCT, *pools], {"x": [1, 4, 10, 8]}, outputs, W, 21, 10)
    result = check(
        source, IMAGE, 3, ops="default,AveragePool,MaxPool", storage=storage, weight_bits=7
    )
    assert result.outputs[1].agreement > 0.9


def test_a_gemm_keeps_its_sixteen_bit_activations():
    x, weight = normal(16, 64), normal(64, 32, seed=1)
    x[:, 3] *= 100
    weight[3] = 0
    source = kit.model([node("Gemm", "x w", "y")], {"x": ["n", 64]}, "y", {"w": weight})
    check(source, [{"x": x}], 40, scheme="w8a16")


def test_a_bias_is_not_squeezed_into_int32_behind_sixteen_bits():
    nodes = [PRODUCT, node("Add", "a b", "c"), node("MatMul", "c w", "y")]
    source = kit.model(nodes, {"x": [4, 8]}, "y", W | {"b": normal(8, scale=50)})
    check(source, [{"x": normal(4, 8)}], 60, scheme="int16")


def test_a_decomposed_layer_norm_loads_behind_bfloat16():
    nodes = [PRODUCT, node("ReduceMean", "a", "m", axes=[-1]), node("Sub", "a m", "c")]
    nodes += [node("Pow", "c two", "p"), node("ReduceMean", "p", "v", axes=[-1])]
    nodes += [node("Add", "v small", "e"), node("Sqrt", "e", "s"), node("Div", "c s", "d")]
    nodes += [node("Mul", "d g", "f"), node("Add", "f g", "n"), node("MatMul", "n w", "y")]
    weights = W | {"two": np.float32(2), "small": np.float32(1e-5), "g": normal(8)}
    check(kit.model(nodes, {"x": [1, 4, 10, 8]}, "y", weights, 12), IMAGE, scheme="bf16")


def branching():
    """A quantized value passes a Squeeze on its way into an If."""
    sides = {
        key: kit.graph([node(op, "s", op)], {}, op)
        for key, op in (("then_branch", "Neg"), ("else_branch", "Abs"))
    }
    nodes = [
        PRODUCT,
        node("MatMul", "a w", "z"),
        node("Squeeze", "a zero", "s"),
        node("If", "c", "y", **sides),
    ]
    source = kit.model(nodes, {"x": [1, 4, 8], "c": (bool, [])}, "y z", W | {"zero": np.array([0])})
    return source, [{"x": normal(1, 4, 8, seed=at), "c": np.array(at > 0)} for at in range(2)]


def test_a_quantized_value_enters_a_branch():
    check(*branching(), ops="MatMul,Gemm")


def test_a_crash_of_the_runtime_is_a_broken_verdict_and_no_more(monkeypatch):
    class Abort:
        def __reduce__(self):  # the child aborts as it unpickles this
            return os.abort, ()

    monkeypatch.setattr("qanalyze.execute.trial.try_model", Abort())
    opened, start = [], ort.InferenceSession

    def record(model, options, *more, **keywords):
        opened.append(options.graph_optimization_level)
        return start(model, options, *more, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", record)
    result = quick_stats(*branching())
    assert (result.verdict.grade, "crashes" in result.verdict.reason) == ("broken", True)
    assert set(opened) == {ort.GraphOptimizationLevel.ORT_DISABLE_ALL}
