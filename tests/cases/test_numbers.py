"""Values that break a naive quantizer, and forms that break under onnxruntime's optimiser."""

import numpy as np
import pytest

from tests import kit
from tests.kit import node, plain_stats, quick_stats

LOWEST = np.finfo(np.float32).min


def attention(sentinel, as_input):
    """Scores plus a causal mask, which is a constant or an input."""
    mask = np.triu(np.full((1, 8, 8), sentinel, np.float32), 1)
    nodes = [
        node("MatMul", "x w", "scores"),
        node("Add", "scores mask", "sum"),
        node("Softmax", "sum", "p"),
        node("MatMul", "p x", "y"),
    ]
    inputs, weights, data = {"x": [1, 8, 8]}, {"w": kit.normal(8, 8)}, {"x": kit.normal(4, 8, 8)}
    if as_input:
        inputs["mask"], data["mask"] = [1, 8, 8], mask.repeat(4, axis=0)
    else:
        weights["mask"] = mask
    return kit.model(nodes, inputs, "y", weights), data


@pytest.mark.parametrize("as_input", [False, True])
@pytest.mark.parametrize("sentinel", [-np.inf, LOWEST, -10000])
def test_a_mask_stays_in_float_and_out_of_the_sums(check, sentinel, as_input):
    source, data = attention(sentinel, as_input)
    result = check(source, data, ops="default,Add,Softmax")
    x, y = (kit.flat(kit.tensors(m, data, ["sum"])["sum"]) for m in (source, result.model))
    assert result["sum"].qsnr == pytest.approx(kit.qsnr(x[x > -9000], y[x > -9000]))
    assert (result["sum"].sentinels, result["sum"].nonfinite) == (4 * 28, 0)
    assert "sum" in [row.name for row in result.skipped if "mask" in row.reason]
    assert "Masks stay in float" in result.notes[-1]


def test_a_large_offset_is_no_mask():
    nodes = [node("MatMul", "x w", "h"), node("Add", "h b", "y")]
    weights = {"w": kit.normal(4, 4), "b": np.full(4, -20000, np.float32)}
    assert quick_stats(kit.model(nodes, {"x": [1, 4]}, "y", weights))["y"].sentinels == 0


def test_large_ordinary_values_are_not_sentinels():
    result = quick_stats(kit.dense(), kit.normal(5, 16, scale=1e5))
    assert (result["y"].sentinels, result["y"].elements) == (0, 80)


@pytest.mark.parametrize("small", [0, 1e-42])
def test_an_empty_channel_gets_the_scale_1(check, small):
    weight = kit.normal(32, 32)
    weight[:, 3] = small
    result = check(
        kit.model([node("MatMul", "x w", "y")], {"x": [1, 32]}, "y", {"w": weight}),
        {"x": kit.normal(4, 32)},
    )
    assert kit.stored(result.model)["w_scale"][3] == 1


def test_data_of_zeros():
    result = quick_stats(kit.dense(depth=2), np.zeros((2, 16), np.float32))
    assert (result.quantizers, result.verdict.grade) == ([], "unknown")
    assert "all zeros" in result.verdict.reason
    assert not any(row.nonfinite for row in result.nodes)


@pytest.mark.parametrize("scheme", ["int8", "int8-per-tensor", "pow2-8"])
def test_a_bias_past_int32_widens_the_weight_scale(scheme):
    weights = {"w": kit.normal(16, 16, scale=1e-9), "b": kit.normal(16, scale=5)}
    result = quick_stats(
        kit.model([node("Gemm", "x w b", "y")], {"x": [1, 16]}, "y", weights), scheme=scheme
    )
    assert min(result.output_qsnr, result.outputs[0].qsnr_optimized) > 100
    assert result.weights[0].widened
    assert "widened" in result.notes[-1]


def test_scores_joined_with_boxes_collapse_in_their_channels():
    nodes = [
        node("MatMul", "x w", "boxes"),
        node("Sigmoid", "x", "scores"),
        node("Concat", "boxes scores", "both", axis=1),
        node("Neg", "both", "y"),  # a Concat that ends the model would get no 8-bit scale
    ]
    source = kit.model(nodes, {"x": [1, 4]}, "y", {"w": kit.normal(4, 4, scale=300)})
    data = kit.normal(30, 4)
    result = quick_stats(source, data, calib=data, ops="default,Concat")
    assert result.output_qsnr > 30
    assert result["y"].chan_qsnr[4:] == [0] * 4
    assert "mixed-ranges" in [finding.cause for finding in result.findings]


def test_nan_in_the_data_or_a_weight_is_shown():
    data = kit.normal(4, 16)
    data[1, 2] = np.nan
    result = quick_stats(kit.dense(), data)
    assert result["y"].nonfinite == 16
    assert result["y"].qsnr > 30
    assert "NaN" in result.notes[0]
    broken = kit.model([node("MatMul", "x w", "y")], {"x": [1, 4]}, "y", {"w": data})
    assert "'w'" in quick_stats(broken).notes[-1]


@pytest.mark.parametrize(
    ("op", "shape", "attributes", "axis"),
    [
        ("Conv", (6, 4, 1), {}, 0),
        ("ConvTranspose", (4, 6, 1), {}, 1),
        ("Gemm", (4, 6), {}, 1),
        ("Gemm", (6, 4), {"transB": 1}, 0),
        ("MatMul", (4, 6), {}, 1),
        ("MatMul first", (6, 4), {}, 0),
    ],
)
def test_scales_follow_the_output_channels(op, shape, attributes, axis):
    sizes = np.geomspace(1e-4, 1, 6, dtype=np.float32).reshape(
        [-1 if a == axis else 1 for a in range(len(shape))]
    )
    first = op.endswith("first")
    product = node(op.split()[0], "w x" if first else "x w", "y", **attributes)
    fed = [1, 4, 9] if first or len(shape) == 3 else [1, 4]
    result = plain_stats(kit.model([product], {"x": fed}, "y", {"w": kit.normal(*shape) * sizes}))
    assert len(result["y"].chan_qsnr) == 6
    assert min(result["y"].chan_qsnr) > 30


@pytest.mark.parametrize(
    "flags",
    [
        {"scheme": name}
        for name in (
            "int8",
            "int8-sym",
            "int16",
            "w8a16",
            "w4a8",
            "fp8-e4m3",
            "fp8-e5m2",
            "fp16",
            "w8",
        )
    ]
    + [{"storage": "signed", "activation_bits": 6, "weight_bits": 6}]
    + [{"activation_bits": 12}, {"activation_bits": 6, "scheme": "int8-sym"}, {"block_size": 8}],
    ids=str,
)
def test_default_optimisations_keep_the_quality(flags):
    """Large products saturate signed kernels, and a large bias overflows 16-bit ones."""
    nodes = [
        node("Conv", "x w b", "c"),
        node("Relu", "c", "r"),
        node("MaxPool", "r", "p", kernel_shape=[2, 2]),
        node("Transpose", "p", "t", perm=[0, 1, 3, 2]),
        node("Conv", "t w b", "d"),
        node("Flatten", "d", "f"),
        node("MatMul", "f v", "y"),
    ]
    weights = {
        "w": np.sign(kit.normal(16, 16, 1, 1)) + kit.normal(16, 16, 1, 1, seed=3, scale=0.05),
        "b": kit.normal(16, scale=4),
        "v": kit.normal(144, 8),
    }
    source = kit.model(nodes, {"x": [1, 16, 4, 4]}, "y", weights, 21, 10)
    data = {"x": np.abs(kit.normal(8, 16, 4, 4))}
    result = quick_stats(source, data, **flags)
    optimized = kit.output_qsnr(source, result.model, data, optimized=True)
    assert kit.same_db(result.outputs[0].qsnr_optimized, optimized)
    assert 14 < result.output_qsnr < 95
    fuses_weights = result.settings["activation_bits"] > 8  # into MatMulNBits, which rounds inputs
    assert optimized > min(result.output_qsnr - (4 if fuses_weights else 0.5), 50)
