"""A rule for each tensor. Figures are checked against plain onnxruntime on the written model."""

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.errors import ModelError, OptionError, UnknownNameError
from tests import kit
from tests.kit import node, normal, quick_compress, quick_quantize


def product(w, opset=17, **more):
    spec = (w.dtype, ["n", len(w)])
    outputs = {"y": (w.dtype, ["n", w.shape[1]])}
    return kit.model([node("MatMul", "x w", "y")], {"x": spec}, outputs, {"w": w}, opset, **more)


def decoded(result, name="w"):
    return kit.stored(qanalyze.decompress(result.model).model)[name]


def pruned():
    return normal(100, 100) * (np.random.default_rng(1).random((100, 100)) > 0.88)


@pytest.mark.parametrize("name", kit.SAMPLE_NAMES)
def test_every_figure_is_that_of_the_written_file(samples, tmp_path, name):
    path, data = kit.sample(samples, name)
    result = quick_compress(path, data, mask="none")
    result.save(tmp_path / "small.onnx")
    onnx.checker.check_model(tmp_path / "small.onnx", full_check=True)
    assert result.bytes_before == path.stat().st_size
    assert (
        result.bytes_after == (tmp_path / "small.onnx").stat().st_size < result.bytes_before / 2.5
    )
    before, after = kit.stored(onnx.load(path)), kit.stored(result.model)
    done = [row for row in result.tensors if row.skipped is None]
    values = kit.tensors(result.model, kit.feeds(data)[:1], [row.name for row in done])
    for row in done:
        assert 30 <= row.qsnr == pytest.approx(kit.qsnr(before[row.name], values[row.name]))
        assert sum(row.histogram.counts) == before[row.name].size
        assert set(values[row.name][0].flat) <= set(np.float32(row.centroids))
    for row in result.tensors:
        assert row.skipped is None or after[row.name].tobytes() == before[row.name].tobytes()
    wanted = kit.output_qsnr(path, tmp_path / "small.onnx", data, "logits")
    assert kit.same_db(result.output_qsnr, wanted)
    result.to_json(tmp_path / "result.json")
    assert qanalyze.load_result(tmp_path / "result.json").to_dict() == result.to_dict()


@pytest.mark.parametrize("bits", range(1, 9))
def test_bits_cost_what_they_say(bits):
    row = quick_compress(product(normal(128, 128)), bits=bits)["w"]
    assert (row.bits, row.levels, row.sparse) == (bits, 2**bits, False)
    assert 0 < row.bytes_after - 128 * 128 * bits / 8 - 4 * 2**bits < 700


@pytest.mark.parametrize("count", [2, 4, 5, 16, 64, 256])
def test_auto_finds_planted_levels(count):
    w = np.random.default_rng(0).choice(np.linspace(-1, 1, count, dtype=np.float32), (160, 160))
    result = quick_compress(product(w), auto=True)
    assert result["w"].levels == result["w"].search.clusters == count
    np.testing.assert_array_equal(decoded(result), w)


@pytest.mark.parametrize("sparse", ["auto", "never"])
def test_a_pruned_tensor_keeps_every_zero(sparse):
    result = quick_compress(product(pruned()), sparse=sparse)
    assert result["w"].sparse == (sparse == "auto")
    assert not decoded(result)[pruned() == 0].any()


def test_the_threshold_counts_as_error():
    w = normal(100, 100)
    result = quick_compress(product(w), bits=6, threshold=1.0, table_bits=8)
    assert not decoded(result)[np.abs(w) < 1].any()
    assert result["w"].qsnr == pytest.approx(kit.qsnr(w, decoded(result)))


@pytest.mark.parametrize(
    ("w", "flags", "reason"),
    [
        (normal(64, 64), {"min_qsnr": 70}, "not 70 dB"),
        (normal(64, 64), {"bits": 2, "min_qsnr": 30}, "at 2 bits"),
        (normal(4, 4), {"bits": 4}, "would not shrink"),
        (normal(12, 12), {"bits": 3}, "would not shrink"),
    ],
)
def test_a_tensor_that_is_kept_says_why_and_force_overrules(w, flags, reason):
    result = quick_compress(product(w), **flags)
    assert reason in result["w"].skipped
    assert "nothing to compress" in result.notes[0]
    assert result.model.graph == product(w).graph
    if "bits" in flags:
        assert quick_compress(product(w), force=True, **flags)["w"].bits == flags["bits"]


def test_a_model_without_weights_says_so():
    source = kit.model([node("Relu", "x", "y")], {"x": [1, 4]}, "y")
    for flags in ({}, {"max_size": "1MB"}, {"archive": True}):
        result = quick_compress(source, normal(20, 4), **flags)
        assert (result.tensors, result.output_qsnr, result.missed) == ([], np.inf, None)
        assert "no float weights" in result.notes[0]


@pytest.mark.parametrize("fill", [-np.inf, -3.4e38, -1e4, 1])
def test_a_mask_is_never_clustered(fill):
    mask = np.triu(np.full((64, 64), fill, np.float32), 1)
    source = kit.model([node("Add", "x m", "y")], {"x": [64, 64]}, "y", {"m": mask})
    assert quick_compress(source, bits=4, force=True)["m"].skipped == "a mask"


def test_nan_and_parameters_are_kept_even_with_force():
    nodes = [node("MatMul", "x w", "h"), node("Resize", ["h", "", "s"], "y")]
    weights = {"w": np.where(np.eye(40), np.nan, normal(40, 40)), "s": np.float32([1, 2.5])}
    result = quick_compress(kit.model(nodes, {"x": [1, 40]}, "y", weights), bits=1, force=True)
    assert "NaN" in result["w"].skipped
    assert result["s"].skipped == "a parameter of Resize"


def test_selectors_take_weights_or_nodes():
    def compressed(**flags):
        rows = quick_compress(kit.dense(64, 3), **flags).tensors
        return [row.name for row in rows if row.skipped is None]

    assert compressed(include="w[01]", exclude=["fc1"]) == ["w0"]
    assert compressed(include="fc2") == ["w2"]
    with pytest.raises(UnknownNameError, match="Did you mean"):
        compressed(exclude="fc7")


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("flags", [{"bits": 5}, {"max_size": 6000}])
def test_other_float_types_stay_as_they_are(dtype, flags):
    source, x = product(normal(80, 80).astype(dtype)), normal(16, 80).astype(dtype)
    result = quick_compress(source, x, **flags)
    assert decoded(result).dtype == dtype
    assert kit.output_qsnr(source, result.model, {"x": x}, optimized=True) > 18


@pytest.mark.parametrize(("w", "opset"), [(normal(99, 99), 9), (pruned(), 11)])
def test_an_old_opset_is_raised_only_for_a_decoder_that_needs_it(w, opset):
    source = product(w, 9, ir_version=3)
    source.graph.input.append(kit.info("w", list(w.shape)))
    result = quick_compress(source)
    onnx.checker.check_model(result.model)
    assert result.model.opset_import[0].version == opset
    assert any("opset 9 to 11" in note for note in result.notes) == (opset == 11)
    assert kit.output_qsnr(source, result.model, {"x": normal(4, len(w))}) > 29


def nested():
    """Weights in Constant nodes, in both branches, in a loop body, in an LSTM, and tied."""

    def constant(name, array):
        return node("Constant", [], name, value=onnx.numpy_helper.from_array(array))

    def square(seed):
        return normal(48, 48, seed=seed, scale=0.15)

    then = kit.graph([constant("c", square(1)), node("MatMul", "h c", "t")], {}, "t")
    other = kit.graph([node("MatMul", "h inner", "e")], {}, "e", {"inner": square(2)})
    flag, count = (np.bool_, []), (np.int64, [])
    steps = [node("Identity", "go", "on"), node("MatMul", "state looped", "next")]
    body = kit.graph(
        steps,
        {"i": count, "go": flag, "state": None},
        {"on": flag, "next": None},
        {"looped": square(3)},
    )
    nodes = [
        node("MatMul", "x tied", "h"),
        node("Size", "x", "size"),
        node("Greater", "size two", "big"),
        node("If", "big", "b", then_branch=then, else_branch=other),
        node("Loop", ["two", "", "b"], "l", body=body),
        node("Transpose", "tied", "back"),
        node("MatMul", "l back", "m"),
        node("Unsqueeze", "m axis", "s"),
        node("LSTM", "s W R", "y", hidden_size=16),
    ]
    weights = {"tied": square(4), "two": np.int64(2), "axis": np.int64([0])}
    weights |= {"W": normal(1, 64, 48, scale=0.2), "R": normal(1, 64, 16, scale=0.2)}
    return kit.model(nodes, {"x": ["n", 48]}, "y", weights)


@pytest.mark.parametrize("suffix", ["onnx", "qnz"])
@pytest.mark.parametrize("flags", [{}, {"max_size": "35%"}])
def test_weights_at_any_depth_are_compressed_once(tmp_path, suffix, flags):
    data, path = {"x": normal(16, 48)}, tmp_path / f"small.{suffix}"
    result = quick_compress(nested(), data, archive=suffix == "qnz", **flags)
    done = sorted(row.name for row in result.tensors if row.skipped is None)
    assert done == ["R", "W", "c", "inner", "looped", "tied"]
    assert min(row.qsnr for row in result.tensors) > 15
    result.save(path)
    assert path.stat().st_size == result.bytes_after
    restored = qanalyze.decompress(path)
    assert sorted(row.name for row in restored.tensors) == done
    assert kit.output_qsnr(nested(), result.model, data, optimized=True) > 15
    assert kit.output_qsnr(restored.model, result.model, data) > 100


def test_weights_that_are_returned():
    branch = kit.graph([], {}, "inner", {"inner": normal(50, 50)})
    nodes = [node("If", "flag", "y", then_branch=branch, else_branch=branch)]
    source = kit.model(nodes, {"flag": (np.bool_, [])}, "y w", {"w": normal(50, 50, seed=1)})
    packed = quick_compress(source).model
    for written in (packed, qanalyze.decompress(packed).model):
        y, w = kit.session(written, optimized=True).run(["y", "w"], {"flag": np.array(True)})
        assert 30 <= kit.qsnr(normal(50, 50), y) < 40
        assert 30 <= kit.qsnr(normal(50, 50, seed=1), w) < 40


def test_compressed_and_quantized_models_are_refused():
    with pytest.raises(ModelError, match="already compressed"):
        quick_compress(quick_compress(kit.dense(64)).model)
    quantized = quick_quantize(kit.dense()).model
    for command in (quick_compress, qanalyze.decompress):
        with pytest.raises(ModelError, match="quantized"):
            command(quantized)


@pytest.mark.parametrize(
    "flags",
    [
        {"bits": 0},
        {"bits": 2.5},
        {"min_qsnr": float("nan")},
        {"min_qsnr": "30"},
        {"bits": 4, "auto": True},
        {"max_size": "1MB", "min_qsnr": 30},
        {"max_size": "lots"},
        {"min_output_qsnr": 20},
        {"force": True},
        {"sparse": "yes"},
        {"table_bits": 4},
        {"threshold": -1},
        {"bit": 4},
    ],
    ids=str,
)
def test_nonsense_is_refused(flags):
    with pytest.raises(OptionError):
        quick_compress(kit.dense(), **flags)
