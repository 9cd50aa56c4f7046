"""Each task is recognised, and its headline equals a direct calculation on both models' outputs."""

import json
from itertools import combinations

import numpy as np
import onnx
import pytest
from scipy import special
from sklearn import metrics

import qanalyze
from tests import kit
from tests.kit import node, normal, quick_compare, quick_compress, quick_quantize, quick_validate

X = normal(96, 16)
W = normal(16, 12, seed=1)
INTEGERS = (np.int64, None)


def layer(*nodes, outputs="y", weight=W, **weights):
    first = node("MatMul", "x w", "z")
    return kit.model([first, *nodes], {"x": ["n", 16]}, outputs, {"w": weight, **weights})


def pair(*nodes, noise=0.05, weight=W, **more):
    """A model, and the same with noise on its weight."""
    noisy = weight + normal(*weight.shape, seed=9, scale=noise)
    return [layer(*nodes, weight=each, **more) for each in (weight, noisy)]


def outputs(models, name="y", data=None):
    found = (kit.tensors(model, data or {"x": X}, [name])[name] for model in models)
    return [np.concatenate(side).astype(np.float64) for side in found]


@pytest.mark.parametrize(
    ("nodes", "output", "task", "presumed"),
    [
        ([node("Softmax", "z", "y")], "y", "classification", False),
        ([node("ArgMax", "z", "y", axis=1)], {"y": INTEGERS}, "classification", False),
        ([node("Identity", "z", "logits")], "logits", "classification", True),
        ([node("Sigmoid", "z", "y")], "y", "multilabel", True),
        ([node("LpNormalization", "z", "y")], "y", "embedding", False),
        ([node("Identity", "z", "embedding")], "embedding", "embedding", True),
        ([node("Identity", "z", "y")], "y", "regression", False),
    ],
)
def test_every_command_finds_the_same_task(nodes, output, task, presumed):
    source, other = pair(*nodes, outputs=output)
    results = [
        quick_validate(source, other, X[:16]),
        quick_compare(source, other, X[:16]),
        quick_compress(source, X[:16], bits=6, force=True),
    ]
    assert {(r.verdict.task, r.verdict.presumed) for r in results} == {(task, presumed)}
    assert results[0].task == task
    assert results[0].verdict.headline == results[1].verdict.headline
    said = "No task was recognised" if task == "regression" else task
    assert said in " ".join(str(results[1]).split())


@pytest.mark.parametrize(
    ("config", "output", "task"),
    [
        ({"problem_type": "multi_label_classification"}, "logits", "multilabel"),
        ({"problem_type": "regression"}, "logits", "regression"),
        ({}, "y", "classification"),
        ({}, "last_hidden_state", "embedding"),
    ],
)
def test_a_configuration_beside_the_model_gives_the_task(tmp_path, config, output, task):
    config = {"architectures": ["BertForSequenceClassification"], **config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source, other = pair(node("Identity", "z", output), outputs=output)
    onnx.save(source, path := tmp_path / "model.onnx")
    verdict = quick_validate(path, other, X[:16]).verdict
    assert verdict.task == task
    assert (verdict.task_basis == "config.json") == (task != "embedding")
    assert quick_validate(path, other, X[:16], task="signal").verdict.task == "signal"


def test_a_configuration_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{")
    onnx.save(layer(node("Neg", "z", "y")), path := tmp_path / "model.onnx")
    assert any("config.json" in note for note in quick_quantize(path, X[:16]).notes)


def test_multilabel():
    models = pair(node("Sigmoid", "z", "y"), noise=0.2)
    truth = (X @ (W + normal(16, 12, seed=4)) > 0).astype(int)
    result = quick_validate(*models, X, labels=truth)
    x, y = (side > 0.5 for side in outputs(models))
    headline = result.verdict.headline
    assert (result.task, headline.name, result.verdict.presumed) == (
        "multilabel",
        "label_f1",
        False,
    )
    assert headline.value == pytest.approx(metrics.f1_score(x, y, average="micro"))
    assert headline.low < headline.value < headline.high
    wanted = [metrics.f1_score(truth, side, average="micro") for side in (x, y)]
    assert [result.verdict.loss.reference, result.verdict.loss.candidate] == pytest.approx(wanted)


def test_the_common_mean_of_embeddings_hides_no_error():
    nodes = [node("Add", "z mean", "sentence_embedding")]
    models = pair(*nodes, outputs="sentence_embedding", noise=0.3, mean=np.full(12, 200, "f4"))
    result = quick_validate(*models, X[:64])
    x, y = outputs(models, "sentence_embedding", {"x": X[:64]})
    cosines = np.diag(metrics.pairwise.cosine_similarity(x - x.mean(0), y - x.mean(0)))
    assert result["cosine"].candidate > 0.9999
    assert result.verdict.headline.value == pytest.approx(cosines.mean(), abs=1e-6)
    assert result.verdict.grade == "degraded"


def in_order(x, y, pairs):
    return np.mean([np.sign(x[a] - x[b]) == np.sign(y[a] - y[b]) for a, b in pairs])


def test_ranking_without_queries_compares_near_scores():
    models = pair(node("Identity", "z", "y"), weight=W[:, :1])
    verdict = quick_validate(*models, X, task="ranking").verdict
    x, y = (side[:, 0] for side in outputs(models))
    pairs = sorted(combinations(range(len(x)), 2), key=lambda p: abs(x[p[0]] - x[p[1]]))
    assert verdict.headline.name == "pair_order"
    assert verdict.headline.value == pytest.approx(in_order(x, y, pairs[: len(pairs) // 2]))


def test_a_reranker_is_judged_within_each_query():
    def reranker(table):
        nodes = [
            node("Gather", "table input_ids", "e"),
            node("Gather", "kinds token_type_ids", "k"),
            node("Mul", "e k", "m"),
            node("ReduceMean", "m", "p", axes=[1], keepdims=0),
            node("MatMul", "p w", "logits"),
        ]
        inputs = dict.fromkeys(("input_ids", "token_type_ids"), (np.int64, ["n", 6]))
        weights = {"table": table, "kinds": normal(2, 16, seed=2), "w": W[:, :1]}
        return kit.model(nodes, inputs, "logits", weights)

    ids = np.random.default_rng(0).integers(50, size=(40, 6))
    ids[:, :3] = np.repeat(ids[:8, :3], 5, 0)
    data = {"input_ids": ids, "token_type_ids": np.tile([0, 0, 0, 1, 1, 1], (40, 1))}
    models = [reranker(normal(50, 16) + normal(50, 16, seed=3, scale=s)) for s in (0, 0.3)]
    relevance = normal(40, seed=5)
    result = quick_validate(*models, data, labels=relevance, batch_size=7)
    x, y = (side[:, 0] for side in outputs(models, "logits", data))
    pairs = [(a, b) for a, b in combinations(range(40), 2) if a // 5 == b // 5]
    assert (result.task, result.metrics[0].name) == ("ranking", "concordance")
    assert result.verdict.headline.value == pytest.approx(in_order(x, y, pairs))
    assert result["concordance"].candidate == pytest.approx(in_order(relevance, y, pairs))


def test_a_language_model_is_graded_by_its_divergence():
    def decoder(noise):
        nodes = [node("Gather", "table input_ids", "e"), node("MatMul", "e w", "logits")]
        weight = normal(16, 40, seed=1, scale=0.01) + normal(16, 40, seed=2, scale=noise)
        inputs, outputs = {"input_ids": (np.int64, ["n", "t"])}, {"logits": ["n", "t", 40]}
        return kit.model(nodes, inputs, outputs, {"table": normal(40, 16), "w": weight})

    data = {"input_ids": np.random.default_rng(0).integers(40, size=(12, 10))}
    models = decoder(0), decoder(0.02)
    result = quick_validate(*models, data)
    p, q = (special.softmax(side, -1) for side in outputs(models, "logits", data))
    verdict = result.verdict
    assert verdict.headline.value == pytest.approx(special.rel_entr(p, q).sum(-1).mean(), 1e-4)
    # Nearly every next token is a near tie, so that few are kept, and that does no harm.
    assert (verdict.task, verdict.grade, result["agreement"].candidate < 0.5) == (
        "language",
        "good",
        True,
    )


def test_an_image_has_a_psnr_and_a_sound_an_snr():
    def filtering(shape, gain):
        nodes = [node("Mul", "x gain", "y")]
        return kit.model(nodes, {"x": ["n", *shape]}, "y", {"gain": np.float32(gain)})

    images = np.random.default_rng(0).random((6, 3, 8, 8), np.float32)
    sounds = np.float32(np.sin(np.arange(4000) * np.linspace(0.05, 0.1, 6)[:, None]))
    for data, name, signal in ((images, "psnr", 1.0), (sounds, "snr", np.mean(sounds**2.0))):
        models = [filtering(data.shape[1:], gain) for gain in (1, 0.99)]
        result = quick_validate(*models, data)
        wanted = 10 * np.log10(signal / np.mean((0.01 * data.astype(float)) ** 2))
        assert (result.task, result[name].candidate) == ("signal", pytest.approx(wanted, abs=0.01))
        assert kit.same_db(result.verdict.qsnr, kit.varying_qsnr(data, 0.99 * data))
        assert f"{name.upper()} against the float output" in " ".join(str(result).split())


def test_each_output_has_its_task_and_the_worst_one_gives_the_grade():
    nodes = [node("Softmax", "z", "probabilities"), node("MatMul", "x v", "age")]
    models = [
        layer(*nodes, outputs="probabilities age", v=W[:, :1] + normal(16, 1, seed=5, scale=scale))
        for scale in (0, 0.2)
    ]
    result = quick_validate(*models, X)
    verdict = result.verdict
    assert (result.task, result["agreement"].candidate) == ("classification", 1)
    assert (verdict.grade, verdict.task, verdict.headline.output) == (
        "degraded",
        "regression",
        "age",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "nonsense"}, "Choose 'classification'"),
        ({"task": "segmentation"}, "for each pixel"),
        ({"task": "transcription"}, "scores for each frame"),
        ({"task": "detection"}, "--decode"),
        ({"task": "multilabel", "labels": np.arange(96)}, "a 0 or a 1"),
        ({"task": "regression", "decode": lambda outputs: []}, "Leave one out"),
        ({"decode": "boxes"}, "Name a function"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(options, message):
    with pytest.raises(qanalyze.QAnalyzeError, match=message):
        quick_quantize(layer(node("Neg", "z", "y")), X, **options)


def test_an_analyzer_holds_a_task_and_follows_a_change_of_it():
    analyzer = qanalyze.Analyzer(layer(node("Neg", "z", "y")), X[:32], task="multilabel")
    assert analyzer.quantize(quick=True).verdict.task == "multilabel"
    assert analyzer.stats(task="embedding", quick=True).verdict.task == "embedding"
    assert (
        analyzer.quantize(task=None, labels=np.arange(32) % 12, quick=True).verdict.loss.name
        == "top1"
    )
