"""`compare` on what onnxruntime's own tools write."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

from benchmarks.compare import direct_qsnr, largest_gap
from tests.kit import qsnr, quick_compare
from tests.kit import stored as initializers
from tests.matching import tools
from tests.matching.tools import peer, run, sample, sample_feeds

CASES = [
    ("mlp", "qdq symmetric", "QDQ"),
    ("mlp", "qdq float weights", "QDQ"),
    ("mlp", "qdq contrib", "QDQ"),
    ("mlp", "dynamic fused", "dynamic"),
    ("mlp", "fused", "float"),
    ("cnn", "qdq", "QDQ"),
    ("cnn", "qdq dedicated", "QDQ"),
    ("cnn", "qdq folded", "QDQ"),
    ("cnn", "qoperator", "QOperator"),
    ("cnn", "qoperator folded", "QOperator"),
    ("cnn", "dynamic", "dynamic"),
    ("transformer", "qdq per channel", "QDQ"),
    ("transformer", "qoperator", "QOperator"),
    ("transformer", "dynamic", "dynamic"),
    ("transformer", "4bit", "weight-only"),
    ("transformer", "4bit qdq", "weight-only"),
    ("transformer", "fp16", "fp16"),
]


def compared(name, form, **options):
    return quick_compare(sample(name), peer(name, form), sample_feeds(name), **options)


def producer(model, name):
    return next(node for node in model.graph.node if name in node.output)


@pytest.mark.parametrize(("name", "form", "found"), CASES)
def test_rows_equal_a_direct_run_whatever_the_names(name, form, found):
    model, other, feeds = sample(name), peer(name, form), sample_feeds(name, 2)
    result = quick_compare(model, other, feeds, mask="none")
    coverage = result.coverage
    assert (result.kind, coverage.form) == ("compare", found)
    assert coverage.nodes_matched == coverage.nodes
    products = [n for n in model.graph.node if n.op_type in ("Conv", "Gemm", "MatMul")]
    assert coverage.products_matched == coverage.products == len(products)
    wanted = direct_qsnr(model, other, [row.tensor for row in result.nodes], feeds)
    assert largest_gap([row.qsnr for row in result.nodes], wanted) < 0.01

    nameless = quick_compare(model, tools.scrambled(other), feeds, mask="none")
    for key in ("nodes", "weights", "quantizers", "outputs", "skipped", "recipe"):
        assert nameless.to_dict()[key] == result.to_dict()[key]


def test_a_dropped_relu_is_compared_after_the_dequantizer():
    model, other, feeds = sample("mlp"), peer("mlp", "qdq"), sample_feeds("mlp")
    row = compared("mlp", "qdq").nodes[0]
    assert producer(model, row.tensor).op_type == "Relu"
    assert producer(other, row.tensor).op_type == "Gemm"
    (x,) = run(model, feeds, [row.tensor])
    before, after = run(other, feeds, [row.tensor, f"{row.tensor}_DequantizeLinear_Output"])
    assert row.qsnr == pytest.approx(qsnr(x, after), abs=1e-3)
    assert qsnr(x, before) < row.qsnr - 20


def test_the_local_error_feeds_the_quantized_node_from_the_reference():
    model, other, feeds = sample("mlp"), peer("mlp", "qdq"), sample_feeds("mlp")
    row = compared("mlp", "qdq").nodes[1]
    node = next(node for node in model.graph.node if node.name == row.name)
    x, y = run(model, feeds, [node.input[0], row.tensor])
    stored = {name: array.astype(np.float64) for name, array in initializers(other).items()}

    def rounded(values, name):
        scale, zero = stored[f"{name}_scale"], stored[f"{name}_zero_point"]
        return (np.clip(np.rint(values / scale) + zero, -128, 127) - zero) * scale

    weight = stored[f"{node.input[1]}_quantized"] * stored[f"{node.input[1]}_scale"]
    bias = stored[f"{node.input[2]}_quantized"] * stored[f"{node.input[2]}_quantized_scale"]
    sums = rounded(x, node.input[0]).reshape(len(feeds), -1) @ weight.T + bias
    assert row.local_qsnr == pytest.approx(qsnr(y, rounded(sums, row.tensor).ravel()), abs=0.01)


def test_integer_operators_give_the_figures_of_their_qdq_form():
    model, feeds = tools.optimized(sample("cnn"), None), sample_feeds("cnn")
    integer, qdq = (
        quick_compare(sample("cnn"), make(model, feeds, **tools.UNSIGNED), feeds)
        for make in (tools.qoperator, tools.static)
    )
    assert integer.nodes[0].qsnr == pytest.approx(qdq.nodes[0].qsnr, abs=0.01)
    assert integer.nodes[1].local_qsnr == pytest.approx(qdq.nodes[1].local_qsnr, abs=0.01)
    for of_integer, of_qdq in zip(integer.weights, qdq.weights, strict=True):
        assert (of_integer.qsnr, of_integer.bias_qsnr) == pytest.approx(
            (of_qdq.qsnr, of_qdq.bias_qsnr), abs=0.01
        )
        assert of_integer.bias_qsnr > 60


def test_an_integer_convolution_is_matched_with_the_relu_and_flatten_keeps_its_scale():
    result = compared("cnn", "qoperator folded")
    first, pooled, flat = result.nodes[0], *result.nodes[-3:-1]
    assert (first.op, len(first.fused)) == ("Conv", 2)
    assert producer(sample("cnn"), first.tensor).op_type == "Relu"
    assert first.qsnr > 30
    assert flat.op == "Flatten"
    assert (flat.qsnr, flat.local_qsnr) == (pytest.approx(pooled.qsnr), np.inf)


def test_a_gemm_that_became_an_integer_product_is_matched_after_its_bias():
    model, other = sample("mlp"), peer("mlp", "dynamic")
    assert "Gemm" not in {node.op_type for node in other.graph.node}
    result = compared("mlp", "dynamic")
    assert [row.op for row in result.nodes] == ["Gemm"] * 3
    floats, stored = initializers(model), initializers(other)
    for row in result.weights:
        stem = row.name if f"{row.name}_quantized" in stored else f"{row.name}_Transposed"
        codes = stored[f"{stem}_quantized"].astype(float) - stored[f"{stem}_zero_point"]
        wanted = qsnr(floats[row.name], codes.T * stored[f"{stem}_scale"])
        assert row.qsnr == pytest.approx(wanted, abs=0.01)
    assert [row.scale for row in result.quantizers] == [None] * 3


@pytest.mark.parametrize("axis", [0, 1])
def test_weights_are_decoded_on_the_axis_in_the_file_without_wrapping(axis):
    random = np.random.default_rng(0)
    codes = random.integers(-128, 128, (8, 8)).astype(np.int8)
    scale, zero = random.uniform(0.5, 2, 8), random.choice([-100, 100], 8).astype(np.int8)
    shape = (-1, 1) if axis == 0 else (1, -1)
    decoded = (codes.astype(float) - zero.reshape(shape)) * scale.reshape(shape)
    weight = decoded + random.normal(size=(8, 8))
    head = "(float[1, 8] x) => (float[1, 8] y)"
    model = tools.parse(head + "{ y = MatMul(x, w) }", w=weight)
    body = f"{{ d = DequantizeLinear<axis={axis}>(q, s, z)  y = MatMul(x, d) }}"
    (row,) = quick_compare(model, tools.parse(head + body, q=codes, s=scale, z=zero)).weights
    assert (row.name, row.format, row.per) == ("w", "int8", "channel")
    assert row.qsnr == pytest.approx(qsnr(weight, decoded), abs=0.01)


@pytest.mark.parametrize("symmetric", [False, True])
def test_packed_weights_are_read_as_the_operator_reads_them(symmetric):
    weight = np.random.default_rng(0).normal(size=(40, 6))
    model = tools.parse("(float[40, 40] x) => (float[40, 6] y) { y = MatMul(x, w) }", w=weight)
    other, feeds = (
        tools.four_bit(model, None, is_symmetric=symmetric),
        [{"x": np.eye(40, dtype="f")}],
    )
    assert other.graph.node[0].op_type == "MatMulNBits"
    (row,) = quick_compare(model, other, feeds).weights
    assert (row.format, row.per) == ("int4", "block")
    assert row.qsnr == pytest.approx(qsnr(weight.ravel(), run(other, feeds, ["y"])[0]), abs=0.01)


def test_a_bias_that_hit_the_end_of_int32_is_counted():
    head = "(float[1, 2] x) => (float[1, 2] y)"
    model = tools.parse(head + "{ y = Gemm(x, w, b) }", w=np.eye(2) * 1e-9, b=[5.0, 0.0])
    body = "{ v = DequantizeLinear(q, s)  c = DequantizeLinear(r, t)  y = Gemm(x, v, c) }"
    codes = {"q": np.eye(2, dtype=np.int8), "r": np.array([2**31 - 1, 0], np.int32)}
    (row,) = quick_compare(model, tools.parse(head + body, s=1e-9, t=1e-9, **codes)).weights
    assert row.bias_saturated == 1
    assert row.bias_qsnr == pytest.approx(qsnr([5], [2.147483647]), abs=0.01)


@pytest.mark.parametrize("form", ["qdq folded", "fp16"])
def test_outputs_are_given_plain_and_optimised_with_the_machine(form):
    model, other, feeds = sample("cnn"), peer("cnn", form), sample_feeds("cnn")
    result = compared("cnn", form)
    (x,) = run(model, feeds, ["logits"])
    plain, fast = (run(other, feeds, ["logits"], optimize)[0] for optimize in (False, True))
    assert result.outputs[0].qsnr == pytest.approx(qsnr(x, plain), abs=0.01)
    assert result.outputs[0].qsnr_optimized == pytest.approx(qsnr(x, fast), abs=0.01)
    assert result.environment["provider"] == "CPUExecutionProvider"
    assert isinstance(result.environment["cpu_flags"], list)


def test_quantizers_have_the_scales_in_the_file():
    stored = initializers(peer("mlp", "qoperator"))
    rows = compared("mlp", "qoperator").quantizers
    stems = ["pixels", "/fc1/Gemm_output_0", "/fc2/Gemm_output_0", "logits"]
    for row, stem in zip(rows, stems, strict=True):
        assert row.scale == stored[f"{stem}_scale"]
        assert row.zero_point == int(stored[f"{stem}_zero_point"]) - 128


def test_a_grid_ahead_of_a_relu_does_not_count_negative_values_as_clipped():
    body = """(float[8, 8] x) => (float[8, 8] y) { h = MatMul(x, w)  %s }"""
    rounded = "q = QuantizeLinear(h, s)  d = DequantizeLinear(q, s)  y = Relu(d)"
    model = tools.parse(body % "y = Relu(h)", w=np.eye(8))
    result = quick_compare(model, tools.parse(body % rounded, w=np.eye(8), s=0.02))
    assert [(row.tensor, row.clipped) for row in result.quantizers] == [("y", 0)]


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantized_recurrent_weights_get_rows(per_channel):
    w, r = np.random.default_rng(0).normal(size=(2, 2, 16, 4)) / 2
    body = '{ y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r) }'
    model = tools.parse("(float[5, 1, 4] x) => (float[5, 2, 1, 4] y)" + body, w=w, r=r)
    other = tools.dynamic(model, None, per_channel=per_channel, weight_type=QuantType.QUInt8)
    assert other.graph.node[0].op_type == "DynamicQuantizeLSTM"
    result = quick_compare(model, other)
    assert {row.name: 40 < row.qsnr < 60 for row in result.weights} == {"w": True, "r": True}
    assert result.nodes[0].local_qsnr == pytest.approx(result.output_qsnr)


def test_fused_operators_are_bridged_and_what_they_hide_is_listed():
    result = compared("transformer", "fused")
    coverage = result.coverage
    assert coverage.products_matched == coverage.products
    assert coverage.by["values"] > 0
    assert min(row.qsnr for row in result.nodes) > 100
    lost = [item for item in result.skipped if "fused" in item.reason]
    assert len(lost) == coverage.nodes - coverage.nodes_matched > 0
    assert any(item.name.endswith("Erf") for item in lost)


def test_half_precision_inputs_are_fed_from_the_same_data():
    other = peer("mlp", "fp16 inputs")
    assert other.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    feeds = sample_feeds("mlp")
    halves = [{name: array.astype(np.float16) for name, array in feed.items()} for feed in feeds]
    wanted = qsnr(run(sample("mlp"), feeds, ["logits"]), run(other, halves, ["logits"]))
    assert compared("mlp", "fp16 inputs").output_qsnr == pytest.approx(wanted, abs=0.01)
