"""The grade follows the evidence, and hides nothing that the result shows."""

import numpy as np
import onnx
import pytest
from onnx import helper

import qanalyze
from qanalyze.evaluate.grading import _headline
from qanalyze.evaluate.tasks.classification import Classification
from qanalyze.metrics.margins import estimate_flips, margins
from tests import kit
from tests.kit import (
    node,
    normal,
    quick_compare,
    quick_compress,
    quick_quantize,
    quick_stats,
    quick_validate,
)

X = normal(64, 16)
W = normal(16, 8, seed=1)


def linear(weight=W, *nodes, outputs="y", bias=0.0, **weights):
    weights |= {"w": np.float32(weight), "b": np.full(weight.shape[1], bias, np.float32)}
    first = node("Gemm", "x w b", "z" if nodes else outputs)
    return kit.model([first, *nodes], {"x": ["n", 16]}, outputs, weights)


def noisy(scale, weight=W):
    return weight + normal(*weight.shape, seed=9, scale=scale)


def judged(source, other, data=X, **options):
    return quick_validate(source, other, data, **options).verdict


def classifier(weight):
    return linear(weight, node("Softmax", "z", "y"))


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1, 0.3])
@pytest.mark.parametrize("classes", [2, 50])
def test_margins_estimate_the_flips_more_tightly_than_counting_them(noise, classes):
    x = normal(6400, classes)
    y = x + normal(6400, classes, seed=1, scale=noise)
    flipped = x.argmax(1) != y.argmax(1)
    draws = margins(x, y).reshape(100, 64, -1)
    estimates = np.array([estimate_flips(rows, rows[:16], 64, 16)[0] for rows in draws])
    counts = flipped.reshape(100, 64)[:, :16].mean(1)
    assert estimates.mean() == pytest.approx(flipped.mean(), rel=0.25, abs=0.002)
    assert estimates.std() < 0.6 * counts.std()


def headline_of(x, y):
    """From 64 samples' logits, of which the first 16 are unseen."""
    every = {"sample": np.arange(64), "positions": np.ones(64, int)}
    every |= {"flips": 1 * (x.argmax(1) != y.argmax(1))}
    every |= {"margins": np.column_stack([np.arange(64), margins(x, y)])}
    return _headline(Classification, "y", {k: v[:16] for k, v in every.items()}, every)


def test_close_calls_among_the_unseen_samples_do_not_make_a_model_broken():
    x = normal(6400, 10)
    y = x + normal(6400, 10, seed=1, scale=0.12)
    flipped = x.argmax(1) != y.argmax(1)
    drawn = np.r_[np.flatnonzero(flipped)[:6], np.flatnonzero(~flipped)[:58]]
    headline = headline_of(x[drawn], y[drawn])
    assert (headline.grade, headline.estimated) == ("degraded", True)
    assert headline.value == pytest.approx(1 - flipped.mean(), abs=0.08)


@pytest.mark.parametrize("fault", ["noise", "one answer", "half the samples"])
def test_a_broken_model_stays_broken_on_sixteen_unseen_samples(fault):
    for seed in range(8):
        x = normal(64, 10, seed=seed)
        y = {
            "noise": x + normal(64, 10, seed=99, scale=0.8),
            "one answer": np.tile(x[-1], (64, 1)),
            "half the samples": np.where(np.arange(64)[:, None] % 2, x, -x),
        }[fault]
        assert headline_of(x, y).grade == "broken"


def test_less_evidence_never_makes_good_easier():
    source, other, data = classifier(W), classifier(noisy(0.15)), normal(600, 16, seed=3)
    whole = judged(source, other, data, batch_size=600)
    assert (whole.grade, whole.headline.value < 0.92) == ("degraded", True)
    for count in (1, 2, 8, 24):
        draws = (data[at * count :][:count] for at in range(8))
        assert "good" not in {judged(source, other, draw, batch_size=count).grade for draw in draws}


def test_sixty_four_samples_show_a_good_model_and_few_say_how_many_would():
    source = classifier(W)
    for seed in range(3):
        verdict = quick_quantize(source, normal(64, 16, seed=seed)).verdict
        assert (verdict.grade, verdict.samples) == ("good", 16)
        assert verdict.headline.low >= 0.95
    result = quick_compare(source, classifier(noisy(0.05)), X[:4], fail_below=20)
    assert (result.verdict.grade, result.verdict.samples_needed > 4) == ("unknown", True)
    assert f"About {result.verdict.samples_needed} samples" in " ".join(str(result).split())
    assert result.target_met  # a gate in dB is judged on its dB alone


def test_calibration_samples_lend_their_margins_to_a_count():
    source, options = (
        linear(W[:, :1]),
        {"task": "ranking", "weight_bits": 7, "activation_bits": 7, "plain": True},
    )
    result = quick_quantize(source, X, **options)
    assert (result.verdict.grade, result.verdict.samples) == ("good", 16)
    alone = judged(source, result.model, X[kit.held_out(64)], task="ranking")
    assert (alone.grade, alone.samples) == ("unknown", 16)


@pytest.mark.parametrize(("noise", "is_good"), [(0.008, True), (0.12, False)])
def test_a_few_sparse_labels_are_graded_from_their_margins(noise, is_good):
    models = [linear(w[:, :3] / 2, node("Sigmoid", "z", "y"), bias=-2) for w in (W, noisy(noise))]
    draws = normal(3200, 16, seed=4)
    truth = judged(*models, draws, batch_size=3200).headline.value
    assert truth > 0.99 if is_good else truth < 0.93
    grades = [judged(*models, draw, batch_size=64).grade for draw in np.split(draws[:640], 10)]
    assert grades.count("good") == (10 if is_good else 0)


def test_an_offset_is_no_signal():
    source, other = linear(bias=1013), linear(noisy(0.5), bias=1013)
    result = quick_compare(source, other, X, fail_below=30)
    x, y = (kit.tensors(model, {"x": X}, ["y"])["y"] for model in (source, other))
    assert kit.same_db(result.verdict.qsnr, kit.varying_qsnr(x, y))
    assert kit.same_db(result.output_qsnr, kit.qsnr(x, y))
    assert (result.output_qsnr > 50, result.verdict.grade, result.target_met) == (
        True,
        "broken",
        False,
    )


def test_without_variation_a_model_can_be_broken_but_not_good():
    for data in (X[:1], np.repeat(X[:1], 8, 0)):
        assert judged(linear(), linear(noisy(0.001)), data).grade == "unknown"
        assert judged(linear(), linear(noisy(2)), data).grade == "broken"


def test_a_constant_output_leaves_the_others_to_decide():
    nodes = node("Neg", "z", "y"), node("Mul", "z zero", "anchors")
    source, other = (
        linear(w, *nodes, outputs="anchors y", zero=np.float32(0)) for w in (W, noisy(0.01))
    )
    assert judged(source, other).grade == "good"


def joined(small):
    nodes = [node("MatMul", "x v", "s"), node("Concat", "z s", "c", axis=1)]
    nodes += [node("Reshape", "c shape", "r"), node("Transpose", "r", "y", perm=[0, 2, 1])]
    return linear(500 * W, *nodes, v=np.float32(small), shape=np.array([-1, 3, 4]))


def test_the_operands_of_a_final_concat_are_judged_apart():
    small = W[:, :4]
    verdict = judged(joined(small), joined(noisy(0.5, small)), batch_size=5)
    assert verdict.grade == "broken"
    assert kit.same_db(verdict.qsnr, kit.varying_qsnr(X @ small, X @ noisy(0.5, small)))


def test_the_guard_and_tune_repair_a_part_that_the_whole_would_hide():
    rows = np.float32(10 ** np.linspace(-1.5, 1.5, 16))
    data, small = X * rows, normal(16, 400, seed=2) / rows[:, None]
    nodes = [node("MatMul", "x v", "s"), node("Concat", "z s", "y", axis=1)]
    source = linear(500 * normal(16, 400), *nodes, v=small)

    def small_part(model):
        found = np.concatenate(kit.tensors(model, {"x": data}, ["y"])["y"])
        return kit.varying_qsnr(data @ small, found[:, 400:])

    unguarded = quick_compress(source, data, min_qsnr=12, no_guard=True)
    assert unguarded.output_qsnr > 10 > small_part(unguarded.model)
    assert small_part(quick_compress(source, data, min_qsnr=12).model) > 20
    tuned = qanalyze.tune(source, data, plain=True)
    assert (tuned.target_met, tuned.verdict.grade) == (True, "good")
    assert small_part(tuned.model) > 20


def test_the_default_repairs_what_an_offset_would_hide():
    source, data = linear(bias=0, weight=W - W.mean(0)), X + 1013
    assert quick_quantize(source, data, plain=True).verdict.grade == "broken"
    nodes = [node("Gemm", "x w", "z"), node("Add", "z level", "y")]
    weights = {"w": W - W.mean(0), "level": np.float32(1013)}
    source = kit.model(nodes, {"x": ["n", 16]}, "y", weights)
    result = quick_quantize(source, data)
    x, y = (
        kit.tensors(m, {"x": normal(64, 16, seed=5) + 1013}, ["y"])["y"]
        for m in (source, result.model)
    )
    assert (result.verdict.grade, kit.varying_qsnr(x, y) > 20) == ("good", True)


def test_one_ruined_column_rules_out_good_but_does_not_break_the_model():
    weight = W * np.float32([1000] * 7 + [1])
    other = weight.copy()
    other[:, 7] = noisy(1)[:, 7]
    verdict = judged(linear(weight), linear(other))
    assert (verdict.grade, verdict.qsnr > 40) == ("degraded", True)
    assert "column 7 of 'y'" in verdict.reason


def test_lost_rare_positives_rule_out_good():
    def heat_map(limit):
        return linear(W[:, :1], node("Min", "z limit", "y"), bias=-5, limit=np.float32(limit))

    data = normal(2000, 16, seed=2)
    logits = data @ W[:, 0] - 5
    verdict = judged(heat_map(100), heat_map(-0.1), data[logits < 2], batch_size=500)
    assert (verdict.grade, verdict.qsnr > 20) == ("degraded", True)
    assert "rare positives" in verdict.reason


def test_a_presumed_task_is_judged_both_ways():
    cuts = np.float32([8, 4, 0, -4])
    ordinal = [
        linear(w, node("Add", "z cuts", "logits"), outputs="logits", cuts=cuts)
        for w in (W[:, :1], noisy(1, W[:, :1]))
    ]
    verdict = judged(*ordinal)
    assert (verdict.headline.value, verdict.grade) == (1, "degraded")
    assert judged(*ordinal, task="classification").grade == "good"
    alike = np.repeat(W[:, :1], 6, 1) + normal(16, 6, seed=3, scale=0.001)
    models = [linear(w, outputs="logits") for w in (alike, noisy(0.01, alike))]
    assert (judged(*models).grade, judged(*models, task="classification").grade) == (
        "degraded",
        "broken",
    )


def test_a_clear_loss_against_the_labels_rules_out_good():
    source, other, data = classifier(W), classifier(noisy(0.05)), normal(4000, 16, seed=3)
    labels, options = (data @ W).argmax(1), {"batch_size": 1000}
    assert judged(source, other, data, **options).grade == "good"
    verdict = judged(source, other, data, labels=labels, **options)
    accuracy = np.mean((data @ noisy(0.05)).argmax(1) == labels)
    assert (verdict.loss.reference, verdict.loss.candidate) == pytest.approx((1, accuracy))
    assert (verdict.grade, accuracy < 0.97) == ("degraded", True)
    assert judged(source, other, data, labels=labels, max_drop=0.1, **options).grade == "good"


def branching(other_weight):
    def body(name):
        return kit.graph([node("MatMul", f"x {name}", f"{name}_y")], {}, f"{name}_y", name=name)

    choice = helper.make_node(
        "If", ["c"], ["y"], "choice", then_branch=body("a"), else_branch=body("b")
    )
    inputs = {"x": ["n", 16], "c": (bool, [])}
    return kit.model([choice], inputs, "y", {"a": 100 * W, "b": np.float32(other_weight)})


def test_a_ruined_branch_and_one_that_no_sample_takes():
    source, other = branching(W), branching(noisy(1))
    feeds = [{"x": x[None], "c": np.array(at != 5)} for at, x in enumerate(X)]
    verdict = judged(source, other, feeds)
    assert (verdict.grade, verdict.qsnr > 40) == ("degraded", True)
    assert "one branch of an If" in verdict.reason
    result = quick_compare(source, other, feeds[6:], fail_below=30)
    assert (result.verdict.grade, result.target_met) == ("good", True)
    assert "the else branch of 'choice'" in result.verdict.reason


def test_ruined_calibration_samples_rule_out_good():
    def clipped(limit):
        nodes = [node("Clip", "x low high", "c"), node("MatMul", "c w", "y")]
        weights = {"w": W, "low": np.float32(-limit), "high": np.float32(limit)}
        return kit.model(nodes, {"x": ["n", 16]}, "y", weights)

    data = X.copy()
    data[np.flatnonzero(~kit.held_out(64))[:5]] *= 30
    recipe = quick_quantize(clipped(1000), data, plain=True).recipe
    narrow = quick_quantize(clipped(1000), calib=X, plain=True).recipe
    verdict = quick_quantize(
        clipped(1000), data, recipe=type(recipe)(**vars(narrow) | {"seen": recipe.seen})
    ).verdict
    assert (verdict.grade, verdict.samples, verdict.qsnr > 25) == ("degraded", 16, True)
    assert "keeps only" in verdict.reason


@pytest.mark.parametrize(
    ("name", "state", "is_judged"),
    [
        ("face_present", None, True),
        ("load_kva", "other", True),
        ("present.0.key", "past_key_values.0.key", False),
        ("state_out", "state", False),
    ],
)
def test_an_output_is_left_out_only_if_an_input_takes_it_back(name, state, is_judged):
    nodes = [node("MatMul", "x w", "y"), node("Add", f"y {state or 'y'}", name)]
    inputs = {"x": ["n", 16]} | ({state: ["n", 8]} if state else {})
    source = kit.model(nodes, inputs, {"y": ["n", 8], name: ["n", 8]}, {"w": W})
    data = {"x": X} | ({state: normal(64, 8)} if state else {})
    assert (name in judged(source, source, data).tensors) == is_judged


def test_rows_that_a_topk_orders_are_matched():
    def picking(keys):
        nodes = [
            node("MatMul", "x keys", "scores"),
            node("TopK", "scores k", "best picks", axis=1),
            node("Expand", "picks shape", "places"),
            node("GatherElements", "x places", "rows", axis=1),
            node("MatMul", "rows w", "y"),
        ]
        weights = {"keys": keys, "k": np.array([10]), "shape": np.array([1, 10, 16]), "w": W}
        return kit.model(nodes, {"x": [1, 10, 16]}, "y", weights)

    source, other = picking(W[:, :1]), picking(W[:, 1:2])
    result = quick_compare(source, other, normal(8, 10, 16), fail_below=60)
    assert (result.output_qsnr < 5, result.verdict.selected) == (True, ["y"])
    assert (result.verdict.grade, result.target_met) == ("good", True)


def test_tune_aims_for_the_grade_and_not_for_decibels():
    centres = 3 * normal(8, 16, seed=4) ** 3
    data = np.tile(centres, (8, 1)) + X / 4
    source = classifier(centres.T / np.linalg.norm(centres, axis=1))
    result = qanalyze.tune(source, data, weight_bits=3, plain=True)
    assert (result.target_met, result.verdict.grade, result.changes) == (True, "good", [])
    assert result.verdict.qsnr < 20, result.verdict
    close = qanalyze.tune(classifier(W), X, weight_bits=3, plain=True)
    assert (close.target_met, close.verdict.grade, close.cost > close.cost_start) == (
        True,
        "good",
        True,
    )


def test_saved_results_hold_samples_only_on_request(tmp_path):
    source = linear()
    for show in (False, True):
        result = quick_stats(source, X, show_samples=show)
        worst = result.worst_samples[0]
        start = ", ".join(f"{value:.4g}" for value in X[worst.index, :3])
        assert (start in result.to_json(), start in result.to_html()) == (show, show)
    onnx.save(source, path := tmp_path / "model.onnx")
    drawn = quick_stats(
        path,
        np.tile(X, (4, 1)) + np.float32(np.arange(256)[:, None]),
        samples=16,
        show_samples=True,
    )
    for worst in drawn.worst_samples:
        assert float(worst.input.text.split(",")[0]) == pytest.approx(worst.index, abs=5)


def test_max_drop_is_refused_if_the_float_model_gets_no_label_right():
    wrong = (X @ W).argmin(1)
    with pytest.raises(qanalyze.QAnalyzeError, match="the labels do not fit it"):
        quick_compress(classifier(W), X, labels=wrong, max_drop=0.01)
    wrong[-1] = (X @ W).argmax(1)[-1]
    assert qanalyze.tune(classifier(W), X, labels=wrong, max_drop=0.1).target_met


def test_a_regression_is_also_judged_after_its_sigmoid():
    def risk(*rounding):
        nodes = [node("Sigmoid", "z", "p" if rounding else "y"), *rounding]
        return linear(W[:, :1] / 20, *nodes, bias=-5.3, step=np.float32(1 / 255))

    rounding = node("QuantizeLinear", "p step", "q"), node("DequantizeLinear", "q step", "y")
    verdict = judged(risk(), risk(*rounding))
    assert (verdict.grade, "'y' itself" in verdict.reason) == ("degraded", True)


@pytest.mark.parametrize("last", ["Softmax", "Greater"])
def test_a_classifier_that_loses_its_rare_class_is_not_good(last):
    def alarm(bias):
        if last == "Greater":
            nodes, outputs = [node("Greater", "z zero", "y")], {"y": (bool, None)}
            return linear(W[:, :1], *nodes, outputs=outputs, bias=bias, zero=np.float32(0))
        nodes = node("Add", "z shift", "s"), node("Softmax", "s", "y")
        return linear(W[:, :1] * [0, 1], *nodes, shift=np.float32([0, bias]))

    data, level = normal(1000, 16, seed=2), -2.1 * np.linalg.norm(W[:, 0])
    verdict = judged(alarm(level), alarm(1.25 * level), data, batch_size=500)
    assert (verdict.grade, verdict.headline.low > 0.95) == ("degraded", True)
    assert "outside its commonest class" in verdict.reason


def test_one_lost_label_among_many_rules_out_good():
    weight = normal(16, 40, seed=1)
    models = (linear(w, node("Sigmoid", "z", "y")) for w in (weight, weight * ([1] * 39 + [-1])))
    verdict = judged(*models, task="multilabel")
    assert (verdict.grade, "its label 39" in verdict.reason) == ("degraded", True)


def test_presumed_scores_may_be_quantities_of_different_size():
    sizes = np.float32([1000, 30, 1])
    other = W[:, :3] * sizes
    other[:, 2] = noisy(1)[:, 2]
    models = (linear(w, outputs="scores", bias=[9000, 0, 0]) for w in (W[:, :3] * sizes, other))
    verdict = judged(*models)
    assert (verdict.headline.value, verdict.grade) == (1, "degraded")
    assert "column 2" in verdict.reason


def test_copies_of_one_sample_are_one_sample():
    verdict = judged(classifier(W), classifier(noisy(0.3)), np.repeat(X[:1], 64, 0))
    assert (verdict.headline.value, verdict.grade) == (1, "unknown")


def test_very_little_noise_makes_few_labels_enough():
    source = linear(W[:, :3], node("Sigmoid", "z", "y"), bias=-6)
    assert (X @ W[:, :3] > 6).sum() < 20
    assert quick_quantize(source, X, scheme="fp16").verdict.grade == "good"


def test_answers_that_are_cast_to_float_are_still_answers():
    source = linear(W, node("ArgMax", "z", "a", axis=1), node("Cast", "a", "y", to=1))
    verdict = quick_quantize(source, X).verdict
    assert (verdict.task, verdict.task_basis, verdict.grade) == (
        "classification",
        "its ArgMax",
        "good",
    )


def test_new_nans_rule_out_good():
    def rooted(shift):
        nodes = node("Add", "z shift", "s"), node("Sqrt", "s", "r"), node("Softmax", "r", "y")
        return linear(W, *nodes, shift=np.float32(shift))

    data = normal(400, 16, seed=2)
    least = -(data @ W).min()
    verdict = judged(rooted(least + 0.01), rooted(least - 0.01), data, batch_size=100)
    assert (verdict.grade, "NaNs" in verdict.reason) == ("degraded", True)


@pytest.mark.parametrize("scheme", ["w8", "dynamic", "codebooks"])
def test_without_data_a_bias_that_cancels_an_offset_is_not_upset(scheme):
    weight = normal(16, 256, seed=1)
    source, data = linear(weight, bias=-1013 * weight.sum(0)), {"x": X + 1013}
    if scheme == "codebooks":
        result = quick_compress(source)
    else:
        result = quick_quantize(source, scheme=scheme)
    assert kit.output_qsnr(source, result.model, data) > 30
