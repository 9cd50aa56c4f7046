"""Overflow counts against an int64 brute force on the integers of the written model."""

import numpy as np
import pytest

import qanalyze
from tests import kit
from tests.kit import plain_quantize, plain_stats, quick_compare, quick_stats
from tests.matching import tools

CASES = {
    "conv": ("Conv", (4, 6, 5), (6, 4, 3, 3), 6, {}),
    "conv all": (
        "Conv",
        (4, 9, 8),
        (6, 2, 3, 2),
        6,
        {"group": 2, "strides": [2, 1], "dilations": [2, 3], "pads": [1, 0, 2, 3]},
    ),
    "depthwise 1-D": ("Conv", (4, 20), (4, 1, 5), 4, {"group": 4, "pads": [2, 2]}),
    "transposed": ("ConvTranspose", (4, 4, 3), (4, 3, 3, 3), 3, {"strides": [2, 2]}),
    "transposed all": (
        "ConvTranspose",
        (4, 4, 3),
        (4, 3, 3, 2),
        6,
        {"group": 2, "strides": [2, 3], "dilations": [1, 2], "pads": [1, 0, 0, 1]},
    ),
    "gemm": ("Gemm", (24,), (24, 30), 30, {}),
    "gemm scaled": ("Gemm", (24,), (30, 24), 30, {"transB": 1, "alpha": 0.5, "beta": 3.0}),
    "matmul": ("MatMul", (5, 24), (24, 7), None, {}),
    "matmul batched": ("MatMul", (3, 5, 24), (3, 24, 7), None, {}),
}
SCHEMES = [
    {"scheme": "int8"},
    {"scheme": "int8-per-tensor", "storage": "signed"},
    {"scheme": "int16"},
    {"scheme": "w8a16"},
    {"scheme": "w4a8", "activation_bits": 5},
    {"scheme": "pow2-8"},
    {"scheme": "dynamic"},
]


def brute_force(op, x, w, attributes):
    assert x.dtype == w.dtype == np.int64
    if op in ("Gemm", "MatMul"):
        return x @ (w.T if attributes.get("transB") else w)
    rank, group = x.ndim - 2, attributes.get("group", 1)
    strides, dilations = (np.array(attributes.get(k, [1] * rank)) for k in ("strides", "dilations"))
    before, after = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank))
    sizes, extent = np.array(x.shape[2:]), (np.array(w.shape[2:]) - 1) * dilations + 1
    if op == "Conv":
        out = np.zeros(
            (len(x), len(w), *(sizes + before + after - extent) // strides + 1), np.int64
        )
    else:
        full = (sizes - 1) * strides + extent - before - after
        out = np.zeros((len(x), w.shape[1] * group, *full), np.int64)
    near, far = (out, x) if op == "Conv" else (x, out)
    for place in np.ndindex(near.shape[2:]):
        for tap in np.ndindex(w.shape[2:]):
            other = place * strides + tap * dilations - before
            if (other < 0).any() or (other >= far.shape[2:]).any():
                continue
            source, target = (other, place) if op == "Conv" else (place, other)
            for first, second in np.ndindex(w.shape[:2]):
                paired = first // (len(w) // group) * w.shape[1] + second
                i, o = (paired, first) if op == "Conv" else (first, paired)
                out[:, o, *target] += x[:, i, *source] * w[first, second, *tap]
    return out


def operand(model, value, feed):
    """The integers less their zero point, and the scale, behind a DequantizeLinear's output."""
    node = next(node for node in model.graph.node if value in node.output)
    if node.op_type == "Reshape":  # to the same shape, to keep onnxruntime from fusing
        return operand(model, node.input[0], feed)
    assert node.op_type == "DequantizeLinear"
    known = kit.stored(model)
    if wanted := [name for name in node.input if name not in known]:
        known |= {k: v[0] for k, v in kit.tensors(model, [feed], wanted).items()}
    codes, scale, zero = (known[name] for name in node.input)
    axis = next((item.i for item in node.attribute if item.name == "axis"), 1)
    zero = zero.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim)) if zero.ndim else zero
    return codes.astype(np.int64) - zero.astype(np.int64), scale.astype(np.float64)


def counts(bits, *sums):
    sums = [np.concatenate(parts, axis=None) for parts in sums]
    return [int(np.sum((s < -(2 ** (bits - 1))) | (s >= 2 ** (bits - 1)))) for s in sums]


def needed(*sums):
    return next(bits for bits in range(1, 64) if not any(counts(bits, *sums)))


def single(case):
    op, x_shape, w_shape, channels, attributes = CASES[case]
    weights = {"w": kit.normal(*w_shape, seed=1)}
    if channels:
        weights["b"] = kit.normal(channels, seed=2, scale=4)
    nodes = [kit.node(op, ["x", *weights], "y", "product", **attributes)]
    model = kit.model(nodes, {"x": ["n", *x_shape]}, "y", weights)
    return model, {"x": kit.normal(2, *x_shape) + 0.5}, weights.get("b")


@pytest.mark.parametrize("options", SCHEMES, ids=lambda options: options["scheme"])
@pytest.mark.parametrize("case", CASES)
def test_counts_equal_a_brute_force(case, options):
    op, _, _, channels, attributes = CASES[case]
    model, data, bias = single(case)
    written = plain_quantize(model, data, **options).model
    node = next(node for node in written.graph.node if node.name == "product")
    dots, accs = [], []
    for feed in kit.feeds(data):
        (x, s_x), (w, s_w) = (operand(written, name, feed) for name in node.input[:2])
        dots.append(brute_force(op, x, w, attributes))
        added = np.zeros(1)
        if channels:
            unit = np.resize(s_x * s_w, channels) * attributes.get("alpha", 1)
            added = np.rint(bias.astype(np.float64) * attributes.get("beta", 1) / unit)
        accs.append(dots[-1] + added.astype(np.int64).reshape(-1, *[1] * (dots[-1].ndim - 2)))
    bits = max(needed(dots) - 2, 8)
    row = plain_stats(model, data, acc_bits=bits, **options)["product"]
    assert row.overflow_dot
    assert [row.overflow_dot, row.overflow_acc] == counts(bits, dots, accs)
    assert row.acc_bits_needed == needed(dots, accs) <= row.acc_bits_worst


def test_the_last_unit_counts_where_float32_would_round_it_away():
    # 2·32767² + 32767·4 + 1·1 = 2³¹ − 1, the most that fits.
    w = np.array([[32767, 32767], [32767, 32767], [4, 4], [1, 2]], np.float32)
    x = np.array([[32767, 32767, 32767, 1]], np.float32)
    model = kit.model([kit.node("MatMul", "x w", "y")], {"x": ["n", 4]}, "y", {"w": w})
    recipe = {"version": 1, "scheme": "pow2-16", "ranges": {"x": {"low": 0, "high": 32767}}}
    (row,) = quick_stats(model, x, recipe=recipe, acc_bits=32).nodes
    assert (row.overflow_dot, row.overflow_acc, row.acc_bits_needed) == (1, 1, 33)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_worst_input_needs_the_worst_case(bits):
    w = kit.normal(300, 3)
    model = kit.model([kit.node("MatMul", "x w", "y")], {"x": ["n", 300]}, "y", {"w": w})
    worst = np.concatenate([w.T > 0, w.T < 0]).astype(np.float32)
    options = {"acc_bits": 32, "activation_bits": bits, "calib": worst}
    (usual,) = plain_stats(model, np.abs(kit.normal(2, 300, scale=0.2)), **options).nodes
    (hard,) = plain_stats(model, worst, **options).nodes
    assert usual.acc_bits_needed < usual.acc_bits_worst == hard.acc_bits_needed


def test_a_weight_may_come_first():
    weights = {"w": kit.normal(7, 24, seed=1)}
    model = kit.model([kit.node("MatMul", "w x", "y")], {"x": ["n", 24, 5]}, "y", weights)
    feed = {"x": kit.normal(1, 24, 5)}
    result = plain_stats(model, feed, acc_bits=14)
    node = next(node for node in result.model.graph.node if node.op_type == "MatMul")
    w, x = (operand(result.model, name, feed)[0] for name in node.input)
    assert [result.nodes[0].overflow_dot] == counts(14, [w @ x]) != [0]


def test_two_activations_multiply_and_padding_is_left_out():
    nodes = [
        kit.node("Cast", "attention_mask", "m", to=1),
        kit.node("Transpose", "x", "t", perm=[0, 2, 1]),
        kit.node("MatMul", "x t", "y", "scores"),
    ]
    inputs = {"x": ["n", 6, 9], "attention_mask": (np.int64, ["n", 6])}
    feed = {"x": kit.normal(1, 6, 9), "attention_mask": np.array([[1, 1, 1, 1, 0, 0]])}
    result = plain_stats(kit.model(nodes, inputs, "y m"), feed, acc_bits=12, mask="attention_mask")
    node = next(node for node in result.model.graph.node if node.op_type == "MatMul")
    x, t = (operand(result.model, name, feed)[0] for name in node.input)
    row = result["scores"]
    assert [row.overflow_dot] == counts(12, [(x @ t)[:, :4, :4]]) != counts(12, [x @ t])
    assert row.acc_bits_worst >= needed([np.array([9 * 128 * 128])])


def test_a_kernel_may_be_an_activation():
    model = kit.model([kit.node("Conv", "x k", "y")], {"x": [1, 2, 9], "k": [1, 2, 3]}, "y")
    feed = {"x": kit.normal(1, 2, 9), "k": kit.normal(1, 2, 3, seed=1)}
    result = plain_stats(model, [feed], acc_bits=13)
    node = next(node for node in result.model.graph.node if node.op_type == "Conv")
    x, k = (operand(result.model, name, feed)[0] for name in node.input)
    assert [result.nodes[0].overflow_dot] == counts(13, [brute_force("Conv", x, k, {})]) != [0]


def test_a_depthwise_input_may_have_a_scale_for_each_channel():
    x, w, bias = (
        kit.normal(1, 2, 9),
        np.rint(kit.normal(4, 1, 3, scale=40)),
        kit.normal(4, scale=99),
    )
    scales, zeros = np.array([0.02, 0.05], np.float32), np.array([100, 130], np.uint8)
    conv = kit.node("Conv", "x w b", "y", "product", group=2)
    model = kit.model([conv], {"x": ["n", 2, 9]}, "y", {"w": w, "b": bias})
    nodes = [
        kit.node("QuantizeLinear", "x s z", "codes", axis=1),
        kit.node("DequantizeLinear", "codes s z", "rounded", axis=1),
        kit.node("DequantizeLinear", "stored one", "w"),
        kit.node("Conv", "rounded w b", "y", "product", group=2),
    ]
    stored = {"s": scales, "z": zeros, "stored": w.astype(np.int8), "one": np.float32(1), "b": bias}
    other = kit.model(nodes, {"x": ["n", 2, 9]}, "y", stored)
    integers = operand(other, "rounded", {"x": x})[0]
    dots = brute_force("Conv", integers, w.astype(np.int64), {"group": 2})
    accs = dots + np.rint(bias / np.repeat(scales, 2).astype(np.float64))[:, None]
    row = quick_compare(model, other, x, acc_bits=12)["product"]
    assert [row.overflow_dot, row.overflow_acc] == counts(12, [dots], [accs]) != [0, 0]


def figures(result):
    keys = ("overflow_dot", "overflow_acc", "acc_bits_needed", "acc_bits_worst", "acc_skipped")
    return {row.name: [getattr(row, key) for key in keys] for row in result.nodes}


def test_shards_merge_from_files(samples, tmp_path):
    model, data = kit.sample(samples, "cnn", 6)
    paths = [tmp_path / f"{index}.json" for index in (1, 2)]
    for index, path in enumerate(paths, start=1):
        plain_stats(model, data, acc_bits=16, shard=(index, 2)).to_json(path)
    whole, merged = plain_stats(model, data, acc_bits=16), qanalyze.merge(paths)
    assert figures(merged) == figures(whole)
    assert merged.findings == whole.findings != []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scheme": "w8"}, "only its weights are integers"),
        ({"scheme": "w4"}, "only its weights are integers"),
        ({"scheme": "fp16"}, "it runs in float"),
        ({"scheme": "fp8-e4m3"}, "it runs in float"),
        ({"exclude": "fc0"}, "it runs in float"),
        ({"block_size": 4}, "each block of its weights has a sum of its own"),
    ],
)
def test_it_says_where_it_cannot_apply(options, reason):
    result = plain_stats(kit.dense(), kit.normal(2, 16), acc_bits=16, **options)
    assert figures(result) == {"fc0": [None, None, None, None, reason]}
    assert "--acc-bits does not apply" in str(result)
    assert reason in str(result)


def test_without_the_flag_nothing_is_counted():
    result = plain_stats(kit.dense(), kit.normal(2, 16))
    assert figures(result) == {"fc0": [None] * 5}
    assert "accumulator" not in str(result)


def test_the_view_gives_the_verdict(run, samples):
    data = samples / "digits_mlp_test.npz"
    words = ["stats", samples / "digits_mlp.onnx", "--data", data, "--samples", 4]
    words += ["--plain", "--quick", "--acc-bits"]
    assert "With 32-bit accumulators, none of" in run(*words, 32).stdout
    assert "accumulator-overflow" in run(*words, 12).stdout


@pytest.mark.parametrize("case", ["conv all", "gemm", "matmul"])
def test_other_tools_forms_of_one_product(case):
    op, _, _, _, attributes = CASES[case]
    model, data, _ = single(case)
    feeds = kit.feeds(data)
    qdq = tools.static(model, feeds, **tools.UNSIGNED)
    node = next(node for node in qdq.graph.node if node.op_type == op)
    dots, accs = [], []
    for feed in feeds:
        x, w, *bias = (operand(qdq, name, feed)[0] for name in node.input)
        dots.append(brute_force(op, x, w, attributes))
        accs.append(dots[-1] + np.reshape(bias or 0, (-1, *[1] * (dots[-1].ndim - 2))))
    for other in (qdq, tools.qoperator(model, feeds)):
        row = quick_compare(model, other, data, acc_bits=14)["product"]
        assert [row.overflow_dot, row.overflow_acc] == counts(14, dots, accs) != [0, 0]


@pytest.mark.parametrize("case", ["conv all", "gemm", "matmul"])
def test_a_dynamic_model_counts_its_own_int32_sums(case):
    model, data, bias = single(case)
    other = tools.FORMS["dynamic"](model, None)
    made = {node.op_type: node for node in other.graph.node}
    name = (made.get("ConvInteger") or made["MatMulInteger"]).output[0]
    unit = made["Mul"].input[1]
    seen = kit.tensors(other, data, [name, unit])
    dots = [sums.astype(np.int64) for sums in seen[name]]
    bias = np.reshape(0.0 if bias is None else bias, (-1, *[1] * (dots[0].ndim - 2)))
    accs = [d + np.rint(bias / np.float64(s)) for d, s in zip(dots, seen[unit], strict=True)]
    for form in (other, tools.optimized(other, None, "EXTENDED")):
        row = quick_compare(model, form, data, acc_bits=14)["product"]
        assert [row.overflow_dot, row.overflow_acc] == counts(14, dots, accs) != [0, 0]
