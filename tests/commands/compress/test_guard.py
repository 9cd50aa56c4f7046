"""The default rule must not ruin a model whose tensors all have their dB."""

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.search.compression.weight_noise import WeightEvaluator
from tests import kit
from tests.kit import node, normal, quick_compress

UNITS = np.geomspace(1e-2, 1e3, 64).astype(np.float32)


def tabular(dtype=np.float32, transposed=False):
    """Unscaled features: the largest have the smallest weights."""
    weight = (normal(64, 128, seed=1) / UNITS[:, None]).astype(dtype)
    step = node("Gemm", "x w", "y", transB=int(transposed))
    weights = {"w": weight.T.copy() if transposed else weight}
    source = kit.model([step], {"x": (dtype, ["n", 64])}, {"y": (dtype, None)}, weights)
    return source, {"x": (normal(32, 64) * UNITS).astype(dtype)}


def cancelling():
    """Even weights, but two products nearly cancel, so their noise is large at the output."""
    first = normal(64, 64, seed=1)
    weights = {"a": first, "b": first + normal(64, 64, seed=2, scale=0.05), "c": normal(64, 64)}
    nodes = [node("MatMul", "x a", "p"), node("MatMul", "x b", "q"), node("Sub", "p q", "d")]
    nodes.append(node("MatMul", "d c", "y"))
    return kit.model(nodes, {"x": ["n", 64]}, "y", weights), {"x": normal(32, 64, seed=3)}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("suffix", ["onnx", "qnz"])
def test_small_channels_survive_without_data(dtype, transposed, suffix, tmp_path):
    source, data = tabular(dtype, transposed)
    released = quick_compress(source, no_guard=True)
    assert released["w"].qsnr >= 30
    assert kit.output_qsnr(source, released.model, data) < 10
    result = quick_compress(source, archive=suffix == "qnz")
    result.save(path := tmp_path / f"small.{suffix}")
    plain = qanalyze.decompress(path).model
    assert kit.output_qsnr(source, plain, data) > 25
    assert kit.same_db(result["w"].qsnr, kit.qsnr(kit.stored(source)["w"], kit.stored(plain)["w"]))
    assert (result["w"].qsnr >= 30, result.verdict.grade) == (True, "unknown")


@pytest.mark.parametrize("suffix", ["onnx", "qnz"])
def test_the_features_of_a_recurrent_layer_survive_without_data(suffix, tmp_path):
    weights = {"w": normal(1, 256, 64, seed=1) / 8 / UNITS, "r": normal(1, 256, 64, seed=2) / 8}
    step = node("LSTM", "x w r", "y", hidden_size=64)
    source = kit.model([step], {"x": ["steps", 8, 64]}, "y", weights)
    result = quick_compress(source, archive=suffix == "qnz")
    result.save(path := tmp_path / f"small.{suffix}")
    data = {"x": normal(16, 8, 64) * UNITS}
    assert kit.output_qsnr(source, qanalyze.decompress(path).model, data) > 25


def test_a_grouped_transposed_convolution_meets_a_budget():
    weight = normal(64, 32, 3, 3, seed=1) / UNITS[:, None, None, None]
    step = node("ConvTranspose", "x w", "y", group=2)
    source = kit.model([step], {"x": ["n", 64, 4, 4]}, "y", {"w": weight})
    data, unseen = ({"x": normal(32, 64, 4, 4, seed=s) * UNITS[:, None, None]} for s in (2, 3))
    result = quick_compress(source, data, max_size="17%")
    assert (result.missed, result.bytes_after <= 0.17 * result.bytes_before) == (None, True)
    assert kit.output_qsnr(source, result.model, unseen) > 18


def test_bits_go_where_the_output_needs_them_and_the_verdict_is_unseen():
    source, data = cancelling()
    released = quick_compress(source, data, no_guard=True)
    assert (released.verdict.grade, released.missed) == ("broken", None)
    result = quick_compress(source, data)
    assert (result.verdict.grade, result.verdict.unseen) == ("good", True)
    assert result.samples + result.search_samples == 32
    assert kit.output_qsnr(source, result.model, {"x": normal(64, 64, seed=9)}) > 20
    assert result["a"].bytes_after > released["a"].bytes_after
    assert result["c"].bits == released["c"].bits
    assert result.bytes_after < result.bytes_before


def test_a_map_of_probabilities_is_guarded_though_its_logits_are_good():
    weights = {"w": normal(64, 256, seed=1, scale=16), "b": np.full(256, -400, np.float32)}
    nodes = [node("Gemm", "x w b", "z"), node("Sigmoid", "z", "y")]
    source = kit.model(nodes, {"x": ["n", 64]}, "y", weights)
    data, unseen = ({"x": normal(512, 64, seed=seed)} for seed in (3, 4))
    released, result = (
        quick_compress(source, data, no_guard=off, batch_size=16) for off in (True, False)
    )
    assert released.verdict.grade == result.verdict.grade == "good"
    before, after = (kit.output_qsnr(source, r.model, unseen) for r in (released, result))
    assert before < 20 < after


def test_of_many_tensors_the_noisy_ones_are_found_in_a_bounded_number_of_runs(monkeypatch):
    first = normal(64, 64, seed=1)
    weights = {f"w{i}": normal(64, 64, seed=10 + i, scale=0.001) for i in range(150)}
    weights |= {"w70": first, "w141": normal(64, 64, seed=2, scale=0.05) - first}
    nodes = [node("MatMul", f"x {name}", f"p_{name}") for name in weights]
    nodes.append(node("Sum", [f"p_{name}" for name in weights], "y"))
    source, data = kit.model(nodes, {"x": ["n", 64]}, "y", weights), {"x": normal(32, 64, seed=3)}
    measure, runs = WeightEvaluator.worst_noise, []
    monkeypatch.setattr(WeightEvaluator, "worst_noise", lambda *a: runs.append(1) or measure(*a))
    result = quick_compress(source, data)
    assert 0 < len(runs) < 100
    assert kit.output_qsnr(source, result.model, {"x": normal(64, 64, seed=9)}) > 20
    assert {row.name for row in result.tensors if row.qsnr is None or row.qsnr > 37} == {
        "w70",
        "w141",
    }


def with_predicted_length(outputs):
    """`sound` has as many elements as the weights predict, like the speech of a voice."""
    source, data = cancelling()
    nodes = [node("Abs", "y", "sizes"), node("ReduceSum", "sizes", "total", keepdims=0)]
    nodes += [node("Range", "zero total one", "times"), node("Sin", "times", "sound")]
    weights = kit.stored(source) | {"zero": np.float32(0), "one": np.float32(1)}
    return kit.model([*source.graph.node, *nodes], {"x": [1, 64]}, outputs, weights), data


def test_an_output_whose_length_follows_from_the_weights_asks_for_no_bits():
    source, data = with_predicted_length("sound")
    unguarded, result = (quick_compress(source, data, no_guard=off) for off in (True, False))
    assert result.bytes_after == unguarded.bytes_after
    assert any("its shape changes with the weights" in note for note in result.notes)


def test_the_outputs_beside_one_of_changing_length_are_guarded():
    source, data = with_predicted_length("y sound")
    result = quick_compress(source, data)
    before, after = (kit.tensors(model, data, ["y"])["y"] for model in (source, result.model))
    assert kit.qsnr(before, after) > 20
    assert result["c"].bits is not None


def test_generated_inputs_guard_it_without_data():
    source, data = cancelling()
    models = (quick_compress(source, no_guard=off).model for off in (True, False))
    before, after = (kit.output_qsnr(source, model, data) for model in models)
    assert after > before + 6


@pytest.mark.parametrize("seed", range(10))
def test_noise_that_few_generated_inputs_show_is_mended_and_not_refused(seed):
    first = normal(64, 64, seed=1)
    weights = {"a": first, "b": first + normal(64, 64, seed=2, scale=0.02)}
    weights |= {"first": np.array([0]), "limit": np.float32(0.7), "small": np.float32(0.002)}
    nodes = [node("MatMul", "x a", "p"), node("MatMul", "x b", "q"), node("Sub", "p q", "d")]
    nodes += [node("Gather", "x first", "g", axis=1), node("Greater", "g limit", "rare")]
    nodes += [node("Mul", "p small", "usual"), node("Where", "rare d usual", "y")]
    source = kit.model(nodes, {"x": ["n", 64]}, "y", weights)
    assert quick_compress(source, seed=seed).verdict.grade == "unknown"


def test_a_bit_count_is_obeyed_and_a_broken_model_fails_the_command(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, data = cancelling()
    onnx.save(source, "model.onnx")
    np.savez("data.npz", **data)
    words = "compress-weights", "model.onnx", "--data", "data.npz", "--bits", 3, "-o", "out.onnx"
    outcome = run(*words, "--json", "out.json")
    assert (outcome.exit_code, "the model is broken" in outcome.output) == (1, True)
    assert {row.bits for row in qanalyze.load_result("out.json").tensors} == {3}
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    assert run(*words).exit_code == 1
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"


def test_a_drop_in_accuracy_is_a_budget(samples):
    source, data = samples / "digits_mlp.onnx", samples / "digits_mlp_test.npz"
    labels = np.load(samples / "digits_test_labels.npy")
    options = {"labels": labels, "batch_size": 90}
    tight, loose = (quick_compress(source, data, max_drop=x, **options) for x in (0, 1))
    feed = dict(np.load(data))
    before, after = (kit.session(m).run(None, feed)[0].argmax(1) for m in (source, tight.model))
    assert np.mean(after == labels) >= np.mean(before == labels)
    assert (tight.missed, loose.missed, tight.score.drop <= 0) == (None, None, True)
    assert loose.bytes_after <= tight.bytes_after < 0.2 * tight.bytes_before
    assert loose.verdict.grade != "broken"


def test_a_metric_of_ones_own_is_a_budget():
    source, data = kit.dense(64, 2), {"x": normal(128, 64)}
    (truth,) = kit.session(source).run(None, data)

    def closeness(labels, outputs):
        return -float(np.abs(np.asarray(outputs) - np.asarray(labels)).mean())

    for share in (0.1, 0.03):
        limit = share * float(np.abs(truth).mean())
        options = {"labels": truth, "metric": closeness, "max_drop": limit, "batch_size": 16}
        result = quick_compress(source, data, **options)
        (found,) = kit.session(result.model).run(None, data)
        assert limit / 2 < -closeness(found, truth) < limit * 1.05
