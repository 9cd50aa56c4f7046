import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax
from scipy.stats import entropy
from sklearn import metrics
from sklearn.neighbors import NearestNeighbors

import qanalyze
from qanalyze.context.model import ModelContext
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.recognition import reading_of
from qanalyze.graph.load import load_model
from tests.commands.validate.models import parsed, scaled
from tests.kit import normal, plain_quantize, quick_validate, session

TILT = np.linspace(0.3, 2, 8)


def both(result, name):
    return pytest.approx([result[name].reference, result[name].candidate], abs=1e-9)


@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer"])
def test_metrics_equal_scikit_learn_on_the_samples(samples, name):
    model, data = samples / f"digits_{name}.onnx", samples / f"digits_{name}_test.npz"
    labels = np.load(samples / "digits_test_labels.npy")
    flags = {"calib": samples / f"digits_{name}_calib.npz", "weight_bits": 3, "batch_size": 64}
    result = quick_validate(model, data, labels=labels, top_k=2, plain=True, **flags)
    written = plain_quantize(model, **flags).model
    logits = [session(each).run(None, dict(np.load(data)))[0] for each in (model, written)]
    before, after = classes = [each.argmax(1) for each in logits]
    assert both(result, "top1") == [metrics.accuracy_score(labels, each) for each in classes]
    assert both(result, "topk") == [metrics.top_k_accuracy_score(labels, s, k=2) for s in logits]
    assert both(result, "f1") == [metrics.f1_score(labels, c, average="macro") for c in classes]
    assert result["agreement"].candidate == metrics.accuracy_score(before, after) < 1
    kl = entropy(*(softmax(each.astype("f8"), 1) for each in logits), axis=1)
    assert result["kl"].candidate == pytest.approx(kl.mean(), rel=1e-4)
    assert result.broken == ((before == labels) & (after != labels)).sum()
    flips = np.flatnonzero(before != after)
    worst = sorted(flips, key=lambda sample: -kl[sample])[:100]
    assert [row.sample for row in result.changed[: len(worst)]] == worst
    assert all(score.low <= score.change <= score.high for score in result.metrics)


def test_regression():
    x, targets = normal(50, 8), normal(50, 8, seed=1)
    result = quick_validate(scaled("n, 8"), scaled("n, 8", TILT), x, labels=targets)
    outputs = [x.astype("f8"), (x * TILT.astype("f4")).astype("f8")]
    assert (result.task, result.metrics[0].name) == ("regression", "rmse")
    assert both(result, "rmse") == [metrics.mean_squared_error(targets, y) ** 0.5 for y in outputs]
    assert both(result, "mae") == [metrics.mean_absolute_error(targets, y) for y in outputs]
    assert result["rmse"].drop == result["rmse"].change > 0
    assert result.changed[0].sample == ((outputs[0] - outputs[1]) ** 2).sum(1).argmax()


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
def test_one_score_with_labels_of_0_and_1_is_a_binary_classifier(last):
    text = f"(float[n, 1] x) => (float[n, 1] y) {{ s = Add(x, b) \n y = {last}(s) }}"
    x, labels = normal(40, 1), normal(40, seed=1) > 0
    models = [parsed(text, b=np.float32(shift)) for shift in (0, 0.5)]
    result = quick_validate(*models, x, labels=labels)
    assert both(result, "top1") == [metrics.accuracy_score(labels, x > t) for t in (0, -0.5)]
    p, q = (np.hstack([expit(-z), expit(z)]) for z in (x, x + 0.5))
    assert result["kl"].candidate == pytest.approx(entropy(p, q, axis=1).mean(), rel=1e-4)


def test_an_output_of_classes():
    text = "(float[n, 8] x) => (int64[n] y) { s = Mul(x, w) \n y = ArgMax<axis=1, keepdims=0>(s) }"
    x, labels = normal(30, 8), np.arange(30) % 8
    models = [parsed(text, w=np.float32(w)) for w in (1, TILT)]
    result = quick_validate(*models, x, labels=labels)
    assert both(result, "top1") == [((x * w).argmax(1) == labels).mean() for w in (1, TILT)]


def with_mask(output, factor):
    inputs = "float[n, t, 8] x, int64[n, t] attention_mask"
    text = f"({inputs}) => (float[n, t, 8] {output}) {{ {output} = Mul(x, w) }}"
    return parsed(text, w=np.float32(factor))


@pytest.fixture
def tokens():
    mask = (np.arange(6) <= np.arange(40)[:, None] % 6).astype(np.int64)
    return {"x": normal(40, 6, 8), "attention_mask": mask}


def test_embeddings_are_pooled_over_real_tokens(tokens):
    result = quick_validate(with_mask("y", 1), with_mask("y", TILT), tokens, neighbours=4)
    pooled = (tokens["x"] * tokens["attention_mask"][..., None]).sum(1)
    sides = [pooled, pooled * TILT]
    cosines = np.diag(metrics.pairwise.cosine_similarity(*sides))
    near = [NearestNeighbors(n_neighbors=4, metric="cosine").fit(s).kneighbors()[1] for s in sides]
    recall = np.mean([len(set(a) & set(b)) / 4 for a, b in zip(*near, strict=True)])
    assert result.task == "embedding"
    assert result["cosine"].candidate == pytest.approx(cosines.mean(), abs=1e-6)
    assert result["recall"].candidate == pytest.approx(recall)
    assert result.changed[0].sample == cosines.argmin()


def test_a_label_for_each_token(tokens):
    labels = normal(40, 6, 8, seed=1).argmax(2)
    labels[:, 1] = -100
    models = with_mask("logits", 1), with_mask("logits", TILT)
    result = quick_validate(*models, tokens, labels=labels, batch_size=7)
    keep = (tokens["attention_mask"] == 1) & (labels >= 0)
    classes = [(tokens["x"] * w).argmax(2)[keep] for w in (1, TILT)]
    assert both(result, "top1") == [metrics.accuracy_score(labels[keep], c) for c in classes]
    assert both(result, "f1") == [
        metrics.f1_score(labels[keep], c, average="macro") for c in classes
    ]


def test_class_folders_label_their_images(tmp_path):
    for name, colour in (("a red", "red"), ("b green", "lime"), ("c blue", "blue")):
        (tmp_path / name).mkdir()
        Image.new("RGB", (4, 4), colour).save(tmp_path / name / "1.png")
    text = (
        "(float[n, 3, 4, 4] x) => (float[n, 3, 1, 1] y) { s = Mul(x, w) \n y = GlobalMaxPool(s) }"
    )
    models = [parsed(text, w=np.float32(w).reshape(3, 1, 1)) for w in ([1, 1, 1], [1, -1, 1])]
    result = quick_validate(*models, tmp_path)
    assert both(result, "top1") == [1, 2 / 3]
    assert (result.changed[0].file, result.classes[1]) == ("b green/1.png", "b green")


def test_a_callable_metric_comes_first():
    x, labels = normal(30, 8), np.arange(30) % 8

    def margin(truth, outputs):
        return outputs[np.arange(len(truth)), truth].mean(dtype="f8")

    result = quick_validate(scaled("n, 8"), scaled("n, 8", 2), x, labels=labels, metric=margin)
    main = result.metrics[0]
    assert both(result, "margin") == [margin(labels, x), margin(labels, 2 * x)]
    assert (main.name, main.low < main.change < main.high) == ("margin", True)


def test_nan_is_never_right(tmp_path):
    x = normal(10, 8)
    models = scaled("n, 8"), scaled("n, 8", np.nan)
    result = quick_validate(*models, x, labels=x.argmax(1), max_drop=0.5)
    assert [result[name].candidate for name in ("top1", "topk", "kl")] == [0, 0, np.inf]
    assert (result.nonfinite, result.target_met) == (10, False)
    result.to_json(tmp_path / "result.json")
    assert str(qanalyze.load_result(tmp_path / "result.json")) == str(result)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"labels": [0] * 9}, "holds 9 labels"),
        ({"labels": [8] * 10}, "classes are 0 to 7"),
        ({"labels": [0] * 10, "task": "regression"}, "holds 8 numbers for each sample"),
        ({"labels": [0] * 10, "task": "embedding"}, "is an embedding"),
        ({"metric": "top1"}, "without labels gives 'deviation', 'cosine'"),
        ({"metric": lambda labels, outputs: outputs}, "must return one number"),
        ({"top_k": 3}, "needs --labels"),
        ({"scheme": "int8"}, "a second model was given"),
        ({"max_drop": -1}, "--max-drop is -1"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(qanalyze.QAnalyzeError, match=message):
        quick_validate(scaled("n, 8"), scaled("n, 8", 2), normal(10, 8), **flags)


def test_the_evaluator_scores_part_of_the_data():
    x = normal(30, 8)
    context = ModelContext(scaled("n, 8"), x, {"labels": x.argmax(1)})
    evaluator = Evaluator(context, [], reading_of(context).main)
    other, part = load_model(scaled("n, 8", TILT)).model, context.data.subset(range(10, 30))
    score = evaluator.measure(other, part).task.metrics(None)[0].score()
    assert score.name == "top1"
    assert score.drop == pytest.approx(((x * TILT).argmax(1) != x.argmax(1))[10:].mean())


def test_an_output_whose_length_varies():
    text = """(float[1, 4] x) => (float[k, 1] y) {
        keep = Greater(x, zero)
        flat = Reshape(keep, line)
        s = Mul(x, w)
        picked = Compress(s, flat)
        y = Unsqueeze(picked, one)
    }"""
    fixed = {"zero": np.float32(0), "line": [-1], "one": [1]}
    x = np.array([[1, 2, -1, 3], [-1, -1, -1, -1], [4, -1, -1, -1]], np.float32)
    result = quick_validate(*(parsed(text, w=np.float32(w), **fixed) for w in (1, 2)), x)
    assert result["deviation"].candidate == pytest.approx(np.sqrt(np.mean(x[x > 0] ** 2)))


def test_a_label_for_each_pixel():
    x, labels = normal(5, 8, 6, 6), normal(5, 8, 6, 6, seed=1).argmax(1)
    tilt = TILT.reshape(8, 1, 1)
    result = quick_validate(scaled("n, 8, 6, 6"), scaled("n, 8, 6, 6", tilt), x, labels=labels)
    assert both(result, "top1") == [((x * w).argmax(1) == labels).mean() for w in (1, tilt)]
