"""`compare` on qanalyze's own models, on unusual pairs, and with its flags."""

import numpy as np
import pytest

import qanalyze
from qanalyze.errors import ModelError
from tests.kit import (
    plain_stats,
    qsnr,
    quick_compare,
    quick_compress,
    quick_quantize,
    quick_stats,
    stored,
)
from tests.matching import tools
from tests.matching.tools import parse, peer, run, sample, sample_feeds

HEAD = "(float[4, 8] x) => (float[4, 8] y)"
W = np.random.default_rng(0).normal(size=(8, 8))
FEEDS = [{"x": np.random.default_rng(1).normal(size=(4, 8)).astype(np.float32)}]
PLAIN = HEAD + "{ h = MatMul(x, w)  y = Tanh(h) }"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cnn", {}),
        ("cnn", {"scheme": "w4"}),
        ("cnn", {"scheme": "fp16"}),
        ("mlp", {"scheme": "int16"}),
        ("mlp", {"scheme": "pow2-8", "storage": "signed"}),
        ("mlp", {"scheme": "fp8-e4m3"}),
        ("mlp", {"scheme": "dynamic"}),
        ("mlp", {"activation_bits": 6}),
        ("transformer", {}),
    ],
)
def test_our_own_model_gives_the_rows_of_stats_and_its_recipe_again(name, options):
    model, feeds = sample(name), sample_feeds(name, 2)
    wanted = plain_stats(model, feeds, **options)
    found = quick_compare(model, wanted.model, feeds)
    for expected, actual in zip(wanted.nodes, found.nodes, strict=True):
        for key in ("step", "name", "tensor", "fused", "format", "q_format", "inputs"):
            assert getattr(actual, key) == getattr(expected, key)
        for key in ("qsnr", "local_qsnr", "clipped"):
            assert getattr(actual, key) == pytest.approx(getattr(expected, key), abs=0.01)
    for expected, actual in zip(wanted.weights, found.weights, strict=True):
        assert (actual.name, actual.format, actual.per) == (
            expected.name,
            expected.format,
            expected.per,
        )
        assert actual.qsnr == pytest.approx(expected.qsnr, abs=0.01)
    again = quick_stats(model, feeds, recipe=found.recipe)
    assert again.output_qsnr == pytest.approx(wanted.output_qsnr, abs=0.01)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("cnn", "qdq folded"),
        ("cnn", "qoperator folded"),
        ("cnn", "dynamic"),
        ("transformer", "4bit qdq"),
    ],
)
def test_a_recipe_repeats_another_tools_model_without_data(name, form):
    model, other, feeds = sample(name), peer(name, form), sample_feeds(name)
    result = quick_compare(model, other, feeds)
    assert result.coverage.recipe_gaps == []
    again = quick_quantize(model, recipe=result.recipe).model
    assert qsnr(run(other, feeds, ["logits"]), run(again, feeds, ["logits"])) > 60


def test_the_quantizers_of_a_float16_model_are_seen_behind_its_casts():
    model = peer("mlp", "fp16 inputs")
    wanted = quick_stats(model)
    found = quick_compare(model, wanted.model)
    assert found.coverage.form == "QDQ"
    assert [row.scale for row in found.quantizers] == [row.scale for row in wanted.quantizers]
    assert [row.format for row in found.weights] == ["int8"] * 3


def test_a_quantizer_that_a_recipe_cannot_hold_is_listed():
    result = quick_compare(sample("cnn"), peer("cnn", "qdq"), sample_feeds("cnn"))
    assert result.coverage.recipe_gaps == [row.name for row in result.nodes if row.op == "Conv"]


@pytest.mark.parametrize("file", ["small.onnx", "small.qnz"])
def test_codebook_models(file, tmp_path):
    model, feeds = sample("mlp"), sample_feeds("mlp")
    small = quick_compress(model, bits=4)
    small.save(tmp_path / file)
    result = quick_compare(model, tmp_path / file, feeds)
    assert result.coverage.form == "codebook"
    wanted = {
        row.name: pytest.approx(row.qsnr, abs=0.01) for row in small.tensors if not row.skipped
    }
    assert {row.name: row.qsnr for row in result.weights} == wanted
    outputs = (run(side, feeds, ["logits"]) for side in (model, small.model))
    assert result.output_qsnr == pytest.approx(qsnr(*outputs), abs=0.01)


def test_a_model_equals_itself_through_casts_and_identities():
    body = """{ i = Identity(x)  h = MatMul(i, w)  c = Cast<to=10>(h)  d = Cast<to=1>(c)
                t = Tanh(d)  y = Identity(t) }"""
    model = parse(HEAD + body, w=W)
    result = quick_compare(model, tools.scrambled(model), FEEDS)
    assert [row.tensor for row in result.nodes] == list("ihcdty")
    assert {(row.qsnr, row.local_qsnr) for row in result.nodes} == {(np.inf, np.inf)}
    assert (result.coverage.form, result.weights, result.quantizers) == ("float", [], [])


def test_a_changed_attribute_shows_as_the_nodes_own_error():
    text = HEAD + "{ h = LayerNormalization<epsilon=%s>(x, g)  y = Tanh(h) }"
    model, other = (parse(text % epsilon, g=np.ones(8)) for epsilon in ("0.00001", "0.1"))
    norm, tanh = quick_compare(model, other, FEEDS).nodes
    wanted = qsnr(*(run(side, FEEDS, ["h"]) for side in (model, other)))
    assert (norm.local_qsnr, tanh.local_qsnr) == (pytest.approx(wanted), np.inf)


def test_a_smoothed_input_leaves_the_weight_comparable():
    gain = 2.0 ** np.arange(-3, 5)
    body = """{ m = Mul(x, g)  q = QuantizeLinear(m, s, z)  d = DequantizeLinear(q, s, z)
                h = MatMul(d, w)  y = Tanh(h) }"""
    rounded = (W / gain[:, None]).round(2)
    other = parse(HEAD + body, g=gain, s=0.3, z=np.int8(0), w=rounded)
    result = quick_compare(parse(PLAIN, w=W), other, FEEDS)
    assert result.weights[0].qsnr == pytest.approx(qsnr(W, rounded * gain[:, None]), abs=0.01)
    assert result.nodes[0].local_qsnr == pytest.approx(result.nodes[0].qsnr)
    assert any("smoothed" in note for note in result.notes)


def test_smoothing_goes_into_the_recipe():
    model, feeds = sample("transformer"), sample_feeds("transformer")
    scales = np.geomspace(0.3, 3, stored(model)["embed.weight"].shape[1]).tolist()
    adjustments = [{"kind": "smooth", "node": "/block1/query/MatMul", "scales": scales}]
    wanted = quick_stats(model, feeds, recipe={"version": 1, "adjustments": adjustments})
    found = quick_compare(model, wanted.model, feeds)
    assert found.recipe.adjustments[0].scales == pytest.approx(scales)
    again = quick_stats(model, feeds, recipe=found.recipe)
    assert again.output_qsnr == pytest.approx(wanted.output_qsnr, abs=0.01)


@pytest.mark.parametrize("scale", [np.inf, np.nan, 0.0])
def test_a_scale_that_is_no_use_is_measured_like_any_other(scale):
    body = "{ q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  h = MatMul(d, w)  y = Tanh(h) }"
    result = quick_compare(parse(PLAIN, w=W), parse(HEAD + body, w=W, s=scale), FEEDS)
    assert result["h"].local_qsnr <= 0
    assert result["y"].local_qsnr == np.inf
    assert "h_node" in str(result)


def test_both_models_are_followed_into_the_branch_that_the_data_takes():
    text = (
        HEAD
        + """{ s = ReduceMax<keepdims=0>(x)  c = Greater(s, low)
        y = If(c) <then_branch = a () => (float[4, 8] t) { h = MatMul(x, w)  t = Tanh(h) },
                   else_branch = b () => (float[4, 8] e) { e = Neg(x) }> }"""
    )
    model, other = (parse(text, w=weight, low=0.0) for weight in (W, W.round(1)))
    result = quick_compare(model, other, FEEDS)
    x = FEEDS[0]["x"]
    assert result["h"].qsnr == pytest.approx(qsnr(x @ W, x @ W.round(1)), abs=0.01)
    assert result.output_qsnr == pytest.approx(result["t"].qsnr)


def test_outputs_whose_shapes_differ_are_not_comparable():
    text = "(float[4, 8] x) => (float[n] y) { h = MatMul(x, w)  c = Greater(h, low)  %s }"
    body = "f = Reshape(c, flat)  y = Compress(h, f)"
    model, other = (parse(text % body, w=w, low=1.0, flat=[-1]) for w in (W, W * 2))
    result = quick_compare(model, other, FEEDS)
    assert result.output_qsnr is None
    assert "shape" in result.outputs[0].not_comparable
    assert result["h"].qsnr == pytest.approx(0)


def test_an_output_with_another_name_is_found():
    other = parse(
        "(float[4, 8] x) => (float[4, 8] z) { h = MatMul(x, w)  z = Tanh(h) }", w=W.round(1)
    )
    result = quick_compare(parse(PLAIN, w=W), other, FEEDS)
    assert result.outputs[0].qsnr == result.outputs[0].qsnr_optimized == result["y"].qsnr < 60


def test_the_output_is_the_other_models_own_even_if_a_row_stops_short_of_it():
    other = parse(HEAD + "{ h = MatMul(x, w)  t = Tanh(h)  y = Neg(t) }", w=W)
    result = quick_compare(parse(PLAIN, w=W), other, FEEDS)
    assert (result.nodes[-1].qsnr, result.output_qsnr) == (np.inf, pytest.approx(-6.02, abs=0.01))


def test_an_inner_integer_tensor_can_stand_for_the_model():
    model, other, feeds = sample("mlp"), peer("mlp", "qoperator"), sample_feeds("mlp")
    row = quick_compare(model, other, feeds).nodes[1]
    (output,) = quick_compare(model, other, feeds, output=row.tensor).outputs
    assert (output.qsnr, output.qsnr_optimized) == pytest.approx((row.qsnr, row.qsnr), abs=0.01)


def test_shards_merge_and_the_other_flags_of_stats_work():
    given = sample("mlp"), peer("mlp", "qoperator"), sample_feeds("mlp")
    whole = quick_compare(*given, acc_bits=12)
    merged = qanalyze.merge([quick_compare(*given, acc_bits=12, shard=(i, 2)) for i in (1, 2)])
    assert (merged.kind, merged.coverage) == ("compare", whole.coverage)
    assert merged.output_qsnr == pytest.approx(whole.output_qsnr)
    assert merged.nodes[0].overflow_acc == whole.nodes[0].overflow_acc > 0
    short = quick_compare(*given, limit=1, no_local=True)
    assert [(row.step, row.local_qsnr) for row in short.nodes] == [(0, None), (1, None)]


def test_a_batch_that_only_the_other_model_fixes_is_obeyed():
    model = parse(PLAIN.replace("4, 8", "n, 8"), w=W)
    data = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    result = quick_compare(model, parse(PLAIN, w=W.round(1)), data)
    assert result["h"].qsnr == pytest.approx(qsnr(data @ W, data @ W.round(1)), abs=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[4, 8] v) => (float[4, 8] y) { y = Neg(v) }", r"takes 'x', but .* 'v'.*--match"),
        ("(float[4, 9] x) => (float[4, 9] y) { y = Neg(x) }", r"float32 \[4, 8\].*\[4, 9\]"),
        ("(int64[4, 8] x) => (int64[4, 8] y) { y = Neg(x) }", r"float32.*int64"),
        ("(float[4, 8] x) => (float[8, 4] z) { z = Transpose(x) }", "no tensor or output in"),
        (HEAD + "{ y = com.microsoft.Nothing(x) }", "^the other model: "),
    ],
)
def test_an_unrelated_or_broken_model_is_refused(text, message):
    with pytest.raises(ModelError, match=message):
        quick_compare(parse(PLAIN, w=W), parse(text), FEEDS)


def test_the_float_model_comes_first():
    with pytest.raises(ModelError, match="Swap the two"):
        quick_compare(peer("mlp", "qdq"), sample("mlp"))
