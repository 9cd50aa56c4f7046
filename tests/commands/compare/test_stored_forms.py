"""Weights, inputs and outputs in the forms that other tools store them in."""

from dataclasses import replace

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat

from tests import kit
from tests.kit import node, normal, quick_compare, quick_stats, quick_validate
from tests.matching import tools

GAINS = np.linspace(0.2, 2, 16, dtype=np.float32)
DQ = "DequantizeLinear"


def rounded(weight, axis):
    others = None if axis is None else tuple(a for a in range(weight.ndim) if a != axis)
    scale = np.abs(weight).max(others, keepdims=True) / np.float32(127)
    codes = np.rint(weight / scale).astype(np.int8)
    stored = {"c": codes, "s": scale.reshape(() if axis is None else -1), "wide": scale}
    return stored, kit.qsnr(weight, codes * scale)


def check(source, other, feeds, wanted):
    result = quick_compare(source, other, feeds)
    assert [(row.format, row.qsnr) for row in result.weights] == [("int8", pytest.approx(wanted))]
    assert (result.coverage.form, result.quantizers) == ("weight-only", [])
    # onnxruntime 1.24 cannot optimise a Transpose behind a signed DequantizeLinear.
    if result.verdict.reason is None:
        assert result.notes == result.findings == []
    assert result.skipped == []
    again = quick_stats(source, feeds, recipe=result.recipe).output_qsnr
    assert kit.same_db(again, result.output_qsnr) != bool(result.coverage.recipe_gaps)


@pytest.mark.parametrize(
    ("axis", "along", "nodes"),
    [
        (None, 0, [node(DQ, "g s", "e")]),
        (1, 0, [node(DQ, "g s", "e", axis=2)]),
        (0, 1, [node(DQ, "g s", "e", axis=0)]),
        (1, 0, [node("Cast", "g", "h", to=1), node("Mul", "s h", "e")]),
        (
            0,
            0,
            [
                node("Gather", "wide ids", "t"),
                node("Cast", "g", "h", to=1),
                node("Mul", "h t", "e"),
            ],
        ),
    ],
)
def test_a_table_that_is_decoded_behind_its_gather(axis, along, nodes):
    table, last = normal(16, 16) * GAINS[:, None], node("Tanh", "e", "y")
    stored, wanted = rounded(table, axis)
    ends = {"ids": (np.int64, [1, 5])}, "y"
    source = kit.model([node("Gather", "w ids", "e", axis=along), last], *ends, {"w": table})
    other = kit.model([node("Gather", "c ids", "g", axis=along), *nodes, last], *ends, stored)
    check(source, other, [{"ids": np.array([[1, 5, 9, 12, 15]])}], wanted)


@pytest.mark.parametrize("order", [(2, 3, 1, 0), (0, 2, 3, 1)])
@pytest.mark.parametrize("first", ["transpose", "decode", "cast"])
def test_a_kernel_behind_a_transpose(order, first):
    kernel, back = normal(16, 4, 3, 3) * GAINS[:, None, None, None], np.argsort(order).tolist()
    stored, wanted = rounded(kernel.transpose(order).copy(), back[0])
    turned = node("Transpose", "d", "w", perm=back)
    nodes = {
        "transpose": [node("Transpose", "c", "t", perm=back), node(DQ, "t s", "w", axis=0)],
        "decode": [node(DQ, "c s", "d", axis=back[0]), turned],
        "cast": [node("Cast", "c", "t", to=1), node("Mul", "t wide", "d"), turned],
    }[first]
    conv, ends = node("Conv", "x w", "y"), ({"x": [1, 4, 6, 6]}, "y")
    source, other = (
        kit.model([conv], *ends, {"w": kernel}),
        kit.model([*nodes, conv], *ends, stored),
    )
    check(source, other, [{"x": normal(1, 4, 6, 6)}], wanted)


def test_the_bias_of_a_qgemm_is_scaled_by_alpha():
    weights = {"w": normal(16, 16), "b": normal(16, seed=2)}
    source = kit.model(
        [node("Gemm", "x w b", "y", alpha=0.5)], {"x": [4, 16]}, {"y": [4, 16]}, weights
    )
    feeds = [{"x": normal(4, 16, seed=3)}]
    other = tools.static(source, feeds, quant_format=QuantFormat.QOperator)
    zeros = [{"x": np.zeros((4, 16), np.float32)}]  # which leaves the bias alone
    result = quick_compare(source, other, feeds)
    wanted = kit.output_qsnr(source, other, zeros)
    assert result.weights[0].bias_qsnr == pytest.approx(wanted, abs=1 if wanted < 20 else 60)
    assert bool(result.coverage.recipe_gaps) == (wanted < 20)


def test_scales_for_scattered_groups_are_a_gap_in_the_recipe():
    weight, groups = normal(64, 24), np.random.default_rng(0).permutation(np.arange(64) // 16)
    scales = np.stack([np.abs(weight[groups == at]).max(0) for at in range(4)], 1) / 7
    codes = np.rint(weight.T / scales[:, groups])
    stored = (codes + 8).astype(np.uint8).reshape(24, 4, 16)
    weights = {"q": stored[..., ::2] | stored[..., 1::2] << 4, "s": scales, "g": np.int32(groups)}
    sizes = {"K": 64, "N": 24, "bits": 4, "block_size": 16, "domain": "com.microsoft"}
    packed, ends = (
        node("MatMulNBits", ["x", "q", "s", "", "g"], "y", **sizes),
        ({"x": ["n", 64]}, "y"),
    )
    source = kit.model([node("MatMul", "x w", "y")], *ends, {"w": weight})
    result = quick_compare(source, kit.model([packed], *ends, weights), normal(4, 64))
    assert kit.same_db(result.weights[0].qsnr, kit.qsnr(weight.T, codes * scales[:, groups]))
    assert result.coverage.recipe_gaps == ["n_y"]


def test_products_inside_a_fused_attention_are_named_and_their_weights_compared():
    weights = {
        name: normal(16, 16, seed=at, scale=0.3) for at, name in enumerate(["wq", "wk", "wv"])
    }
    nodes = [node("MatMul", f"x w{name}", name) for name in "qkv"]
    nodes += [node("Transpose", "k", "kt", perm=[0, 2, 1]), node("MatMul", "q kt", "s")]
    nodes += [node("Softmax", "s", "p"), node("MatMul", "p v", "a"), node("Tanh", "a", "y")]
    ends = {"x": [1, 6, 16]}, "y"
    stored, _ = rounded(np.hstack(list(weights.values())), None)
    fused = node("Attention", "x w b", "a", num_heads=1, scale=1.0, domain="com.microsoft")
    other = kit.model(
        [node(DQ, "c s", "w"), fused, nodes[-1]], *ends, stored | {"b": np.zeros(48, "f4")}
    )
    result = quick_compare(kit.model(nodes, *ends, weights), other, normal(4, 6, 16))
    found = dict(zip(weights, np.split(stored["c"] * stored["s"], 3, 1), strict=True))
    wanted = {name: kit.qsnr(weights[name], found[name]) for name in weights}
    assert {row.name: row.qsnr for row in result.weights} == pytest.approx(wanted)
    named = {row.name for row in result.skipped if row.reason.endswith("model's Attention")}
    assert named >= {"n_q", "n_k", "n_v", "n_s"}
    assert result.notes[0].startswith("4 layers have no row")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_model_that_takes_and_gives_integers(dtype):
    weight, x = normal(16, 8), np.random.default_rng(0).random((8, 1, 16), np.float32)
    stored, _ = rounded(weight, None)
    low = np.iinfo(dtype).min
    stored |= {
        "sx": np.float32(1 / 255),
        "zx": dtype(low),
        "sy": np.float32(0.1),
        "zy": dtype(low + 128),
    }
    nodes = [node("Identity", "x", "i"), node(DQ, "i sx zx", "f"), node(DQ, "c s", "w")]
    nodes += [node("MatMul", "f w", "p"), node("QuantizeLinear", "p sy zy", "y")]
    source = kit.model([node("MatMul", "x w", "y")], {"x": [1, 16]}, "y", {"w": weight})
    other = kit.model(nodes, {"x": (dtype, [1, 16])}, {"y": (dtype, [1, 8])}, stored)
    codes = kit.tensors(other, [{"x": dtype(np.rint(one * 255) + low)} for one in x], ["y"])["y"]
    wanted = (x @ weight).ravel(), (kit.flat(codes) - (low + 128)) * 0.1
    assert kit.same_db(quick_compare(source, other, x[:, 0]).output_qsnr, kit.qsnr(*wanted))
    scored = quick_validate(source, other, x[:, 0], task="regression", metric="deviation")
    assert scored.metrics[0].candidate < 0.05


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("scales", ["input first", "weight first", "folded"])
def test_a_product_that_reads_a_tables_integers(scales, per_channel):
    table, weight = normal(40, 16) * 3, normal(16, 16, seed=1) / 4
    inputs, data = {"ids": (np.int64, ["n", 5])}, {"ids": np.arange(40).reshape(8, 5)}
    nodes = [node("Gather", "table ids", "e"), node("MatMul", "e w", "y")]
    source = kit.model(nodes, inputs, "y z", {"table": table, "w": weight})
    rows, table_qsnr = rounded(table, None)
    columns, weight_qsnr = rounded(weight, 1 if per_channel else None)
    stored = {"rows": rows["c"], "a": rows["s"], "columns": columns["c"], "b": columns["s"]}
    nodes = [node("Gather", "rows ids", "g"), node("MatMulInteger", "g columns", "sums")]
    if scales == "folded":
        stored["ab"] = rows["s"] * columns["s"]
    else:
        nodes.append(node("Mul", "a b" if scales == "input first" else "b a", "ab"))
    nodes += [node("Cast", "sums", "real", to=1), node("Mul", "real ab", "y")]
    # Between two single numbers, only another reader of the rows can tell which is whose.
    if scales == "weight first" and not per_channel:
        nodes += [node(DQ, "g a", "e"), node("Neg", "e", "z")]
        source.graph.node.append(node("Neg", "e", "z"))
    else:
        source.graph.output.pop()
    outputs = " ".join(value.name for value in source.graph.output)
    result = quick_compare(source, kit.model(nodes, inputs, outputs, stored), data)
    found = {row.name: row.qsnr for row in result.weights}
    assert found["w"] == pytest.approx(weight_qsnr, abs=0.1)
    if scales != "folded":
        assert found["table"] == pytest.approx(table_qsnr, abs=0.01)


@pytest.mark.parametrize("named", ["before", "after", "neither"])
def test_a_quantizer_between_transposes_is_read_as_without_them(named):
    weights = {"w0": normal(6, 3, 1, 1), "w1": normal(4, 6, 1, 1, seed=1)}
    qparams, data = {"s": np.float32(0.01), "zero": np.uint8(128)}, {"x": normal(8, 3, 6, 6)}

    def model(first, between, last, stored):
        nodes = [node("Conv", "x w0", first), *between, node("Conv", f"{last} w1", "y")]
        return kit.model(nodes, {"x": ["n", 3, 6, 6]}, "y", weights | stored)

    def coders(source):
        return [node("QuantizeLinear", f"{source} s zero", "q"), node(DQ, "q s zero", "d")]

    first, last = {"before": ("c", "back"), "after": ("raw", "c")}.get(named, ("raw", "back"))
    between = [node("Transpose", first, "t", perm=[0, 2, 3, 1]), *coders("t")]
    between.append(node("Transpose", "d", last, perm=[0, 3, 1, 2]))
    source = model("c", [], "c", {})
    straight = quick_compare(source, model("c", coders("c"), "d", qparams), data)
    result = quick_compare(source, model(first, between, last, qparams), data)
    assert [finding.cause for finding in result.findings] == ["clipping"]
    (found,), (wanted,) = result.quantizers, straight.quantizers
    assert replace(found, nodes=wanted.nodes) == wanted
    assert result.notes == straight.notes
    assert result.coverage.by == {"structure": 2}
    again = quick_stats(source, data, recipe=result.recipe)
    assert kit.same_db(again.output_qsnr, result.output_qsnr)
