"""Each figure of the verdict, against plain onnxruntime on the written file."""

import json

import numpy as np
import onnx
import pytest
from scipy import special, stats

import qanalyze
from qanalyze.errors import RefusalError
from qanalyze.report import render
from tests import kit, padded
from tests.kit import (
    node,
    normal,
    plain_quantize,
    quick_compare,
    quick_quantize,
    quick_stats,
    quick_validate,
)

X = normal(32, 16)
HELD_OUT = {"x": X[kit.held_out(len(X))]}
W = {"w": normal(16, 6, seed=1), "b": np.full(6, 30, np.float32)}
LAYER = node("Gemm", "x w b", "z")
INTEGERS = (np.int64, None)


def head(*nodes, outputs="y", opset=17, **weights):
    return kit.model([LAYER, *nodes], {"x": ["n", 16]}, outputs, W | weights, opset)


CLASSIFIER = head(node("Softmax", "z", "y"))


def both(source, other, data, name):
    sides = (
        kit.tensors(m, data, [name], fast)[name] for m, fast in ((source, False), (other, True))
    )
    return [np.concatenate(side).astype(np.float64) for side in sides]


def centred(logits, axis=-1):
    return logits - logits.mean(axis, keepdims=True)


def metric(verdict, name):
    return next(found for found in verdict.metrics if found.name == name)


@pytest.mark.parametrize(
    ("command", "options", "samples"),
    [
        ("stats", {"plain": True, "weight_bits": 4}, kit.held_out(32)),
        ("quantize", {"plain": True, "weight_bits": 4}, kit.held_out(32)),
        ("quantize", {"plain": True, "weight_bits": 4, "batch_size": 5}, kit.held_out(32)),
        ("quantize", {"plain": True, "scheme": "w4"}, slice(None)),
        ("quantize", {"plain": True, "calib": normal(9, 16, seed=7)}, slice(None)),
        ("tune", {"plain": True, "min_output_qsnr": 8, "weight_bits": 4}, kit.held_out(32)),
        ("compress_weights", {"bits": 3, "force": True}, slice(None)),
        ("compress_weights", {"max_size": "200%"}, kit.held_out(32, every=8)),
        ("compare", {}, slice(None)),
        ("validate", {}, slice(None)),
    ],
)
def test_every_figure_is_that_of_the_written_file(tmp_path, command, options, samples):
    source, written = tmp_path / "float.onnx", tmp_path / "out.onnx"
    onnx.save(CLASSIFIER, source)
    if command in ("compare", "validate"):
        plain_quantize(source, scheme="w4").save(written)
        result = getattr(qanalyze, command)(source, written, X)
    else:
        result = getattr(qanalyze, command)(source, X, **options)
        result.save(written)
    verdict, (x, y) = result.verdict, both(source, written, {"x": X[samples]}, "z")
    assert (verdict.tensors, verdict.samples, verdict.unseen) == (["z"], len(x), True)
    assert kit.same_db(verdict.qsnr, kit.qsnr(centred(x), centred(y)))
    assert verdict.size_ratio == written.stat().st_size / source.stat().st_size
    same = x.argmax(1) == y.argmax(1)
    wilson = stats.binomtest(same.sum(), len(x)).proportion_ci(method="wilson")
    found = metric(verdict, "agreement")
    assert (found.value, found.low, found.high) == pytest.approx((same.mean(), *wilson))
    each = special.rel_entr(special.softmax(x, 1), special.softmax(y, 1)).sum(1)
    found, half = metric(verdict, "kl"), stats.norm.ppf(0.975) * stats.sem(each)
    assert (found.value, found.high) == pytest.approx((each.mean(), each.mean() + half), 1e-3, 1e-9)
    headline = verdict.headline
    assert (verdict.task, headline.name, headline.good_from) == (
        "classification",
        "agreement",
        0.95,
    )
    assert headline.estimated or headline.value == same.mean()
    assert wilson.low <= headline.value <= wilson.high
    assert (verdict.grade == "good") == (headline.low >= 0.95)
    opening = f"{verdict.grade.capitalize()}: {headline.phrase} ("
    assert str(result).startswith(opening)
    page = result._repr_html_()
    assert page.index(opening) < page.index('<div class="tiles">')
    result.to_json(tmp_path / "r.json")
    assert qanalyze.load_result(tmp_path / "r.json").verdict == verdict


def test_the_sentence_and_the_report():
    result = quick_stats(CLASSIFIER, X, scheme="int16")
    verdict = result.verdict
    sentence = (
        f"Good: 100% of top-1 answers kept ({verdict.qsnr:.1f} dB) on 8 unseen samples. "
        f"{verdict.size_ratio:.0%} of the size. The task is classification, from its Softmax."
    )
    assert render.blocks(result)[0].text == sentence
    assert sentence in result.to_html().split("<main>")[1].splitlines()[1]
    assert str(quick_stats(CLASSIFIER, X, scheme=["w8", "w4"])).startswith("w8 is good: ")


def test_the_samples_of_a_given_model_are_not_called_unseen():
    written = quick_quantize(CLASSIFIER, X).model
    for result in (quick_validate(CLASSIFIER, written, X), quick_compare(CLASSIFIER, written, X)):
        assert result.verdict.calibration_unknown
        assert " on 32 samples" in render.blocks(result)[0].text
    assert " on 8 unseen samples" in render.blocks(quick_validate(CLASSIFIER, X))[0].text


@pytest.mark.parametrize(
    ("name", "value", "reason", "words"),
    [
        ("execute.timing._MOST_SPREAD", 0, "unsteady", "The timings varied too much"),
        ("evaluate.latency._MOST_BYTES", 0, "large", "timed only by `qanalyze bench`"),
    ],
)
def test_a_verdict_says_why_it_has_no_speed(monkeypatch, name, value, reason, words):
    monkeypatch.setattr(f"qanalyze.{name}", value)
    result = qanalyze.quantize(CLASSIFIER, X)
    assert (result.verdict.speedup, result.verdict.untimed) == (None, reason)
    assert words in render.blocks(result)[0].text
    assert quick_quantize(CLASSIFIER, X).verdict.untimed is None
    assert qanalyze.tune(CLASSIFIER, X, min_output_qsnr=20).verdict.untimed == reason


@pytest.mark.parametrize(
    ("source", "tensors", "is_centred"),
    [
        (head(node("Tanh", "z", "y")), ["y"], False),
        (head(node("Identity", "z", "logits"), outputs="logits"), ["logits"], True),
        (head(node("LogSoftmax", "z", "p"), node("Flatten", "p", "y")), ["z"], True),
        (head(node("Sigmoid", "z", "y")), ["z"], False),
        (head(node("ArgMax", "z", "y", axis=1), outputs={"y": INTEGERS}), ["z"], True),
        (
            head(node("TopK", "z k", "y i"), outputs={"y": None, "i": INTEGERS}, k=np.array([2])),
            ["z"],
            False,
        ),
    ],
    ids=["plain", "logits", "softmax", "sigmoid", "argmax", "topk"],
)
def test_the_tensors_that_decide(source, tensors, is_centred):
    if source.graph.node[1].op_type == "Tanh":
        source.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(0 * W["b"], "b"))
    result = quick_quantize(source, X)
    pair = both(source, result.model, HELD_OUT, tensors[0])
    assert result.verdict.tensors == tensors
    wanted = kit.qsnr(*(map(centred, pair) if is_centred else pair))
    if result.verdict.task == "regression":
        wanted = kit.varying_qsnr(*pair, both(source, source, {"x": X}, tensors[0])[0])
    assert kit.same_db(result.verdict.qsnr, wanted)


def test_a_shape_alone_makes_no_classifier_and_output_overrides_all():
    plain = head(node("Neg", "z", "y"))
    result = quick_quantize(plain, X)
    x, y = both(plain, result.model, HELD_OUT, "y")
    cosines = (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
    assert metric(result.verdict, "cosine").value == pytest.approx(cosines.mean(), abs=1e-9)
    assert (result.verdict.task, result.verdict.task_basis) == ("regression", None)
    result = quick_quantize(CLASSIFIER, X, output="y")
    assert kit.same_db(
        result.verdict.qsnr, kit.qsnr(*both(CLASSIFIER, result.model, HELD_OUT, "y"))
    )
    assert quick_validate(plain, X).task == "regression"
    labelled = quick_validate(plain, X, labels=np.arange(32) % 6)
    assert metric(labelled.verdict, "agreement").tensor == "y"


def test_a_router_is_no_answer():
    nodes = [
        node("TopK", "z k", "gate i"),
        node("Gemm", "x w", "expert"),
        node("Mul", "expert gate", "y"),
    ]
    assert quick_quantize(head(*nodes, k=np.array([1])), X).verdict.tensors == ["y"]


def test_a_detector_is_judged_ahead_of_its_suppression():
    nodes = [
        node("MatMul", "x w", "boxes"),
        node("MatMul", "x v", "s"),
        node("Transpose", "s", "scores", perm=[0, 2, 1]),
    ]
    nodes.append(node("NonMaxSuppression", "boxes scores most overlap least", "kept"))
    nodes += [node("Gather", "kept two", "rows", axis=1), node("Gather", "boxes rows", "y", axis=1)]
    weights = {
        "w": normal(16, 4),
        "v": normal(16, 2, seed=1),
        "most": np.array([50]),
        "two": np.array(2),
    }
    weights |= {"overlap": np.float32([0.5]), "least": np.float32([1])}
    source = kit.model(nodes, {"x": [1, 60, 16]}, {"y": None, "kept": INTEGERS}, weights)
    data = {"x": normal(16, 60, 16)}
    result = quick_stats(source, data, weight_bits=5)
    held = {"x": data["x"][kit.held_out(len(data["x"]))]}
    wanted = min(kit.qsnr(*both(source, result.model, held, name)) for name in ("boxes", "scores"))
    assert (result.output_qsnr, sorted(result.verdict.tensors)) == (None, ["boxes", "scores"])
    assert kit.same_db(result.verdict.qsnr, wanted)
    kept = (kit.tensors(m, held, ["kept"], m is not source)["kept"] for m in (source, result.model))
    rows = [[set(map(tuple, side)) for side in pair] for pair in zip(*kept, strict=True)]
    share = sum(len(a & b) for a, b in rows) / sum(max(len(a), len(b)) for a, b in rows)
    assert metric(result.verdict, "agreement").value == pytest.approx(share)
    assert quick_quantize(source, data, scheme="int16", fail_below=30).target_met
    assert qanalyze.tune(source, data, min_output_qsnr=45).verdict.qsnr >= 45


def test_padding_and_sentinels_stay_out_of_the_centring_and_the_answers():
    source, data = padded.attention([node("Softmax", "scores", "y")], "y"), padded.text()
    result = plain_quantize(source, data, scheme="w4")
    real, legal = data["attention_mask"] == 1, np.arange(padded.WIDTH) % 4 > 0
    x, y = (side[real][:, legal] for side in both(source, result.model, data, "scores"))
    assert kit.same_db(result.verdict.qsnr, kit.qsnr(centred(x), centred(y)), 0.05)
    assert metric(result.verdict, "agreement").value == np.mean(x.argmax(1) == y.argmax(1))


def test_an_integer_output_counts_in_every_gate():
    nodes = [
        node("Neg", "z", "y"),
        node("Gemm", "x near", "close"),
        node("ArgMax", "close", "label", axis=1),
    ]
    near = normal(16, 1, seed=4) + normal(16, 6, seed=5, scale=0.002)
    source = head(*nodes, outputs={"y": None, "label": INTEGERS}, near=near)
    result = quick_quantize(source, X, fail_below=-50)
    assert result.output_qsnr > 40
    assert (result.outputs[1].agreement < 0.8, result.target_met) == (True, False)
    assert "'label'" in quick_validate(source, X, max_drop=1).missed
    tuned = qanalyze.tune(source, X, min_output_qsnr=5)
    assert tuned.target_met
    assert np.mean(np.equal(*both(source, tuned.model, {"x": X}, "label"))) > 0.9


def test_a_gate_holds_for_the_model_as_deployed():
    source = kit.model([node("MatMul", "x w", "y")], {"x": ["n", 64]}, "y", {"w": normal(64, 8)})
    x = normal(16, 64)
    x[:, 0] *= 300  # the fused kernel rounds this activation to 8 bits, and loses the others
    source.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(normal(64, 8) * (np.arange(64) > 0)[:, None], "w")
    )
    written = quick_quantize(source, scheme="w8").model
    plain, fast = (kit.output_qsnr(source, written, {"x": x}, optimized=on) for on in (False, True))
    if fast > plain - 6:
        pytest.skip("this runtime does not fuse the product")
    between = (plain + fast) / 2
    result = quick_compare(source, written, x, fail_below=between)
    assert (result.output_qsnr > between, result.target_met) == (True, False)
    assert kit.same_db(result.verdict.qsnr, fast)
    scored = quick_validate(source, written, x)["deviation"]
    middle = (scored.candidate + scored.candidate_optimized) / 2
    assert "as deployed" in quick_validate(source, written, x, max_drop=middle).missed


@pytest.mark.parametrize(
    ("data", "options", "samples"),
    [(X[:7], {}, 7), (None, {"calib": X}, 32), (X, {"calib": X[::-1].copy()}, 32)],
    ids=["too few", "only calib", "the same samples"],
)
def test_calibration_samples_are_never_called_unseen(data, options, samples):
    result = quick_quantize(CLASSIFIER, data, **options)
    assert (result.verdict.unseen, result.verdict.samples) == (False, samples)
    assert f"on {samples} calibration samples" in str(result).replace("\n", " ")


def test_a_recipe_remembers_its_samples_and_shards_give_the_whole_verdict():
    whole = quick_stats(CLASSIFIER, X)
    assert whole.model == quick_quantize(CLASSIFIER, calib=X[~kit.held_out(len(X))]).model
    recipe = json.loads(whole.to_json())["recipe"]
    assert quick_stats(CLASSIFIER, X[:16], recipe=recipe, batch_size=3).verdict.samples == 4
    for options in ({}, {"recipe": recipe}):
        shards = [
            quick_stats(CLASSIFIER, X, shard=(i, 11), fail_below=5, **options) for i in range(11)
        ]
        assert (min(s.verdict.samples for s in shards), all(s.target_met for s in shards)) == (
            0,
            True,
        )
        merged = qanalyze.merge(shards).verdict
        assert (merged.grade, merged.samples, merged.unseen) == ("good", 8, True)
        assert merged.qsnr == pytest.approx(whole.verdict.qsnr)
        for found, wanted in zip(merged.metrics, whole.verdict.metrics, strict=True):
            assert vars(found) == pytest.approx(vars(wanted))


def test_a_batch_that_cannot_be_divided_is_held_out_whole():
    source = head(node("Reshape", "z shape", "y"), shape=np.array([2, 12]))
    result = quick_quantize(source, X, batch_size=4)
    held = [{"x": batch} for batch in X.reshape(8, 4, -1)[kit.held_out(8)]]
    every = both(source, source, [{"x": batch} for batch in X.reshape(8, 4, -1)], "y")[0]
    x, y = (side.reshape(-1, 2, 12) for side in both(source, result.model, held, "y"))
    assert kit.same_db(result.verdict.qsnr, kit.varying_qsnr(x, y, every.reshape(-1, 2, 12)))


def test_sixteen_bits_have_room_for_values_beyond_the_calibration():
    source = kit.dense(depth=2)
    result = quick_quantize(source, calib=X, scheme="int16")
    assert kit.output_qsnr(source, result.model, {"x": 1.5 * X}) > 70


def test_a_broken_model_is_written_only_by_force(run, tmp_path):
    onnx.save(kit.dense(depth=3), source := tmp_path / "float.onnx")
    np.save(data := tmp_path / "x.npy", X)
    out, flags = tmp_path / "out.onnx", {"weight_bits": 2, "activation_bits": 2}
    missed = qanalyze.tune(source, X, min_output_qsnr=1, **flags)
    for result in (
        quick_stats(source, X, **flags),
        quick_quantize(source, X, **flags),
        missed,
    ):
        assert (result.verdict.grade, result.model.ByteSize() > 0) == ("broken", True)
        with pytest.raises(RefusalError, match=r"it is broken: what varies keeps .* --force"):
            result.save(out)
    words = (
        "quantize",
        source,
        "--data",
        data,
        "--weight-bits",
        2,
        "--activation-bits",
        2,
        "-o",
        out,
    )
    done = run(*words, "--save-recipe", tmp_path / "r.json")
    assert (done.exit_code, done.stdout[:7]) == (1, "Broken:")
    assert {file.name for file in tmp_path.iterdir()} == {"float.onnx", "x.npy"}
    assert (run(*words, "--force").exit_code, out.exists()) == (0, True)


def test_random_inputs_grade_nothing_and_their_ranges_are_not_written(tmp_path):
    out, noisy = tmp_path / "out.onnx", quick_stats(CLASSIFIER)
    assert (noisy.verdict.grade, noisy.verdict.qsnr) == ("unknown", None)
    assert str(noisy).startswith("Unknown: random inputs grade nothing.")
    for result in (
        noisy,
        quick_quantize(CLASSIFIER),
        quick_quantize(CLASSIFIER, X, recipe=noisy.recipe),
    ):
        with pytest.raises(RefusalError, match="set on random inputs"):
            result.save(out)
    with pytest.raises(qanalyze.QAnalyzeError, match="needs real samples"):
        qanalyze.tune(CLASSIFIER, min_output_qsnr=20)
    real = quick_quantize(CLASSIFIER, calib=X, recipe=noisy.recipe).recipe
    for options in ({"recipe": real}, {"scheme": "w8"}, {"scheme": "dynamic"}):
        quick_quantize(CLASSIFIER, **options).save(out)
    quick_stats(CLASSIFIER, scheme="w4").save(out)


def test_a_state_that_is_always_zero_sets_no_range():
    nodes = [
        node("MatMul", "x wx", "a"),
        node("MatMul", "state wh", "b"),
        node("Add", "a b", "new_state"),
    ]
    nodes.append(node("MatMul", "new_state wx", "y"))
    weights = {"wx": normal(16, 16, scale=0.25), "wh": normal(16, 16, seed=1, scale=0.25)}
    source = kit.model(nodes, {"x": ["n", 16], "state": ["n", 16]}, "y new_state", weights)
    result = quick_stats(source, {"x": X, "state": np.zeros((1, 16), np.float32)})
    assert {row.tensor for row in result.quantizers} <= {"x", "a"}
    assert (result.verdict.zero_inputs, result.verdict.tensors) == (["state"], ["y"])
    assert "'state' was zero in every sample" in render.blocks(result)[0].text
    assert kit.output_qsnr(source, result.model, {"x": X, "state": 5 * X[::-1]}) > 30
    assert quick_quantize(source, recipe=result.recipe).model == result.model
