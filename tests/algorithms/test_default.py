"""The default model, checked on the written file in plain onnxruntime."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qanalyze
from qanalyze.errors import FormatError, OptionError
from qanalyze.steps import GPTQ
from tests import kit
from tests.kit import node, normal

WIDTH = 48


def block(shape=("n", 8, WIDTH)):
    """A LayerNorm with outliers, and two biased products around a decomposed GELU."""
    gamma = np.where(np.arange(WIDTH) % 24 == 5, 40, 1).astype(np.float32)
    weights = {"g": gamma, "b": normal(WIDTH), "b1": normal(WIDTH), "b2": normal(WIDTH)}
    weights |= {"w1": normal(WIDTH, WIDTH) / gamma[:, None] / 7, "w2": normal(WIDTH, WIDTH, seed=1)}
    weights |= {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    nodes = [
        node("LayerNormalization", "x g b", "n"),
        *(node("MatMul", "n w1", "p"), node("Add", "p b1", "h")),
        *(node("Div", "h root", "d"), node("Erf", "d", "e"), node("Add", "e one", "s")),
        *(node("Mul", "h s", "m"), node("Mul", "m half", "a")),
        *(node("MatMul", "a w2", "q"), node("Add", "q b2", "y")),
    ]
    return kit.model(nodes, {"x": list(shape)}, "y", weights)


def tokens(count, seed=0):
    return {"x": normal(count, 8, 6, seed=seed) @ normal(6, WIDTH) + normal(count, 8, WIDTH) / 4}


def fused_ops(model, folder):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    ort.InferenceSession(model.SerializeToString(), options)
    return kit.op_types(onnx.load(folder / "fused.onnx"))


@pytest.mark.parametrize("shape", [("n", 8, WIDTH), (1, 8, WIDTH), ("n", "t", WIDTH)], ids=str)
def test_every_product_fuses_and_so_does_gelu_for_any_shape(shape, tmp_path):
    ops = fused_ops(qanalyze.quantize(block(shape), tokens(16), ops="default").model, tmp_path)
    assert ops.count("MatMulIntegerToFloat") == ops.count("QuantizeLinear") == 2
    assert not {"MatMul", "Gemm", "DequantizeLinear", "Erf"} & set(ops)


def test_a_residual_network_stays_in_integers_from_end_to_end(tmp_path):
    weights = {f"w{i}": normal(32, 32, 3, 3, seed=i) / 17 for i in range(3)}
    weights |= {"g": 1 + normal(32) / 9, "b": normal(32), "v": np.ones(32, np.float32)}
    nodes = [
        node("Conv", "x w0", "c0", pads=[1] * 4),
        *(node("BatchNormalization", "c0 g b b v", "n0"), node("Relu", "n0", "r0")),
        *(node("Conv", "r0 w1", "c1", pads=[1] * 4), node("Add", "c1 r0", "s")),
        *(node("Relu", "s", "r1"), node("Conv", "r1 w2", "y")),
    ]
    model = kit.model(nodes, {"x": ["n", 32, 8, 8]}, "y", weights)
    ops = fused_ops(qanalyze.quantize(model, normal(8, 32, 8, 8)).model, tmp_path)
    assert (ops.count("QLinearConv"), ops.count("QLinearAdd")) == (3, 1)
    assert ops.count("QuantizeLinear") == ops.count("DequantizeLinear") == 1


@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_weights_in_standard_operators_fold_to_the_float_models_graph(scheme, tmp_path):
    recipe = replace(qanalyze.quantize(block(), scheme=scheme).recipe, native=False)
    written = qanalyze.quantize(block(), recipe=recipe).model
    assert sorted(fused_ops(written, tmp_path)) == sorted(fused_ops(block(), tmp_path))
    assert written.ByteSize() < 0.45 * block().ByteSize()


def test_it_beats_plain_on_other_data_and_its_recipe_repeats_it_without_data(tmp_path):
    model, other = block(), tokens(16, seed=1)
    made, plain = (qanalyze.quantize(model, tokens(32), plain=p) for p in (False, True))
    better, worse = (kit.output_qsnr(model, r.model, other, optimized=True) for r in (made, plain))
    assert better > worse + 10
    assert made.recipe.adjustments
    assert any(scales.rounding for scales in made.recipe.weight_scales.values())
    made.recipe.save(tmp_path / "recipe.json")
    assert qanalyze.quantize(model, recipe=tmp_path / "recipe.json").model == made.model
    assert qanalyze.quantize(model, tokens(32), threads=2).model == made.model


def test_every_command_measures_that_model_under_the_float_names(tmp_path):
    model, data = block(), tokens(16)
    analyzer = qanalyze.Analyzer(model, data)
    stats = analyzer.stats()
    assert "n_scaled" in {name for item in stats.model.graph.node for name in item.output}
    assert stats.model == analyzer.quantize().model
    assert [row.name for row in stats.nodes] == [r.name for r in analyzer.stats(plain=True).nodes]
    kit.check_rows(model, stats, data)
    assert kit.same_db(analyzer.sensitivity().output_qsnr, stats.output_qsnr)
    assert analyzer.validate().verdict.qsnr == stats.verdict.qsnr
    analyzer.dump(tmp_path / "run.npz", scheme="int8")
    floats = kit.tensors(model, data, ["n", "y"])
    for name in floats:
        assert kit.same_db(
            kit.qsnr(floats[name], np.load(tmp_path / "run.npz")[name]), stats[name].qsnr
        )
    for command in (analyzer.stats, analyzer.quantize, analyzer.sensitivity):
        assert kit.same_db(command(output=["n", "h"]).output_qsnr, stats["h"].qsnr)
    assert analyzer.validate(output="n").verdict.qsnr > 100
    read = analyzer.inspect("n_p").tensors[0]
    assert (read.name, read.clipped < 0.01, 30 < read.qsnr < 60) == ("n", True, True)


def test_compare_tells_our_rescaling_from_an_error():
    model, data = block(), tokens(16)
    stats = qanalyze.stats(model, data)
    found = qanalyze.compare(model, stats.model, data)
    assert "rescales" in next(row.reason for row in found.skipped if row.name == "n_n")
    assert all(kit.same_db(row.qsnr, stats[row.tensor].qsnr) for row in found.nodes)
    assert "n_q" in found.coverage.recipe_gaps  # its scales do not tell how it was rounded


@pytest.mark.parametrize("scheme", ["w4", "w4a8", "w8", "int8-per-tensor", "pow2-8", "dynamic"])
def test_gptq_beats_the_nearest_integers_on_other_data(scheme):
    model = kit.model(
        [node("MatMul", "x w", "y")], {"x": ["n", WIDTH]}, "y", {"w": normal(WIDTH, 32)}
    )
    data = {"x": normal(256, 4) @ normal(4, WIDTH) + normal(256, WIDTH, seed=1) / 20}
    seen, other = ({"x": part} for part in np.split(data["x"], 2))
    options = {"scheme": scheme, "weight_bits": 4, "plain": True, "batch_size": 8}
    nearest, gptq = (
        kit.output_qsnr(model, qanalyze.quantize(model, seen, rounding=how, **options).model, other)
        for how in ("nearest", "gptq")
    )
    assert gptq > nearest + 5


@pytest.mark.parametrize(("group", "stride"), [(1, 1), (2, 2), (8, 1)])
def test_gptq_helps_convolutions_also_with_a_hessian_in_blocks(group, stride):
    conv = node("Conv", "x w", "y", group=group, strides=[stride] * 2, pads=[1] * 4)
    model = kit.model([conv], {"x": ["n", 8, 10, 10]}, "y", {"w": normal(8, 8 // group, 3, 3)})
    x = normal(32, 8, 10, 10).cumsum(2).cumsum(3)

    def quality(**options):
        made = qanalyze.quantize(model, x[:24], scheme="w8", weight_bits=4, plain=True, **options)
        return kit.output_qsnr(model, made.model, {"x": x[24:]})

    narrow = GPTQ(coarse=replace(GPTQ().coarse, widest_hessian=6))
    nearest, whole, in_blocks = quality(), quality(rounding="gptq"), quality(steps=[narrow])
    assert whole > in_blocks > nearest + 1


def test_integers_are_left_out_where_they_ruin_the_model():
    """The input's small values matter, and one sample in two has a huge one in any channel."""
    x = normal(32, WIDTH)
    x[np.arange(32), np.arange(32) % WIDTH] = 3000
    weights = {"w0": np.eye(WIDTH, dtype=np.float32) + 0, "w1": normal(WIDTH, WIDTH)}
    nodes = [node("MatMul", "x w0", "h"), node("Tanh", "h", "t"), node("MatMul", "t w1", "y")]
    model = kit.model(nodes, {"x": ["n", WIDTH]}, "y", weights)
    made, plain = (qanalyze.stats(model, x, plain=plain) for plain in (False, True))
    assert (plain.verdict.grade, made.verdict.grade) == ("broken", "good")
    assert (made["h"].format, made["y"].format) == ("int8/float", "int8")
    assert any("they are float: 'n_h'" in note for note in made.notes)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_weights_are_quantized_unasked(op, gates):
    weights = {"w": normal(1, 32 * gates, 32) / 5, "r": normal(1, 32 * gates, 32, seed=1) / 5}
    model = kit.model([node(op, "x w r", "y", hidden_size=32)], {"x": [5, 1, 32]}, "y", weights)
    feeds = [{"x": normal(5, 1, 32, seed=seed)} for seed in range(8)]
    result = qanalyze.quantize(model, feeds)
    assert result.bytes_after < 0.35 * result.bytes_before
    assert 30 < kit.output_qsnr(model, result.model, feeds, optimized=True) < 60


def test_bad_rounding_names_the_fix():
    model, data = block(), tokens(16)
    for given, options, message in (
        (data, {"rounding": "up"}, "nearest or gptq"),
        (None, {"rounding": "gptq"}, "Pass --data"),
        (data, {"rounding": "gptq", "scheme": "fp16"}, "integer weights"),
    ):
        with pytest.raises(OptionError, match=message):
            qanalyze.quantize(model, given, **options)
    recipe = json.loads(qanalyze.quantize(model, data).to_json())["recipe"]
    next(iter(recipe["weight_scales"].values()))["rounding"] = "AAAA"
    with pytest.raises(FormatError, match="damaged"):
        qanalyze.quantize(model, recipe=recipe)
