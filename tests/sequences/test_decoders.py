"""Language models with a cache, against loops in plain onnxruntime."""

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax

import qanalyze
from qanalyze.context.model import ModelContext
from qanalyze.errors import DataError
from sample_models.sequences import WIDTH, WORDS, sentences
from tests import kit
from tests.kit import quick_quantize, quick_stats

CACHES = [f"past_key_values.0.{part}" for part in ("key", "value")]
TEST = sentences(np.random.default_rng(1), 32)


def ids(lines):
    return np.array([WORDS.index(word) for word in " ".join(lines).split()])


def generate(source, tokens, prompt):
    """The logits of `tokens`: some as a prompt, and the others one by one through the cache."""
    session, logits, start = kit.session(source, optimized=True), [], 0
    caches = [np.zeros((1, 1, 0, WIDTH), np.float32)] * 2
    for end in range(prompt, len(tokens) + 1):
        feed = {"input_ids": tokens[None, start:end], "attention_mask": np.ones((1, end), int)}
        feed |= {
            "position_ids": np.arange(start, end)[None],
            **dict(zip(CACHES, caches, strict=True)),
        }
        if len(session.get_inputs()) > len(feed):
            feed["use_cache_branch"] = np.array([start > 0])
        scores, *caches = session.run(None, feed)
        logits.append(scores[0])
        start = end
    return log_softmax(np.concatenate(logits).astype(np.float64), axis=1)


@pytest.fixture(scope="module")
def merged(decoder):
    onnx.save(kit.merged(onnx.load(decoder)), path := decoder.with_name("merged.onnx"))
    return path


@pytest.mark.parametrize("form", ["decoder", "merged"])
def test_the_verdict_is_that_of_a_loop_through_the_written_models_cache(form, request, tmp_path):
    source = request.getfixturevalue(form)
    result = quick_quantize(source, TEST, calib=decoder_text(source), scheme="w4")
    result.save(tmp_path / "w4.onnx", force=True)  # so small a model barely bears 4 bits
    tokens = ids(TEST)
    p, q = (generate(model, tokens, len(tokens) - 4) for model in (source, tmp_path / "w4.onnx"))
    at = np.arange(len(tokens) - 1), tokens[1:]
    wanted = {
        "perplexity_float": np.exp(-p[at].mean()),
        "perplexity": np.exp(-q[at].mean()),
        "kl": (np.exp(p) * (p - q)).sum(1).mean(),
        "agreement": (p.argmax(1) == q.argmax(1)).mean(),
    }
    assert {m.name: m.value for m in result.verdict.metrics} == pytest.approx(wanted, rel=1e-3)
    assert all(metric.low <= metric.value <= metric.high for metric in result.verdict.metrics)
    assert [point.step for point in result.verdict.drift] == [0, 1, 2, 3, 4]
    assert "next-token agreement" in str(result)
    assert result.bytes_after < 0.25 * result.bytes_before
    assert not any("No sample" in note for note in result.notes)


def decoder_text(source):
    return source.with_name("text.txt")


def test_the_head_has_eight_bits_and_is_stored_once_with_its_table(decoder):
    made = quick_quantize(decoder, scheme="w4").model
    nodes = {item.name: item for item in made.graph.node}
    bits = {
        n: next(a.i for a in nodes[n].attribute if a.name == "bits")
        for n in ("embed", "head", "up")
    }
    assert bits == {"embed": 8, "head": 8, "up": 4}
    assert (nodes["embed"].op_type, nodes["head"].op_type) == (
        "GatherBlockQuantized",
        "MatMulNBits",
    )
    assert [a.size for a in kit.stored(made).values()].count(len(WORDS) * WIDTH) == 1
    narrow = quick_quantize(decoder, scheme="w4", weight_bits=4)
    assert {row.format for row in narrow.weights} == {"int4"}


def test_a_merged_decoder_has_figures_in_both_branches_and_stores_each_weight_once(merged, decoder):
    result = quick_stats(merged, decoder_text(merged), samples=8)
    for branch in ("prompt", "step"):
        assert 20 < result[f"{branch}/up"].local_qsnr < 60
    assert result.bytes_after < 1.25 * quick_quantize(decoder, scheme="w8").bytes_after
    again = quick_quantize(merged, recipe=result.recipe).model
    assert again.SerializeToString() == result.model.SerializeToString()


def test_token_ids_get_the_other_inputs_as_text_does(decoder):
    tokens = ids(TEST)
    given, text = (ModelContext(decoder, data).data for data in (tokens[None], TEST))
    assert "filled: the mask, the positions, empty caches" in " ".join(given.notes)
    for one, other in zip(given, text, strict=True):
        assert all(np.array_equal(one.feed[name], other.feed[name]) for name in other.feed)
    last = list(given)[-1].feed
    assert [last[name].shape for name in ("input_ids", "attention_mask", CACHES[0])] == [
        (1, 1),
        (1, len(tokens)),
        (1, 1, len(tokens) - 1, WIDTH),
    ]
    with pytest.raises(DataError, match="has caches, but no data for the input 'attention_mask'"):
        quick_stats(decoder, [{"input_ids": tokens[None], CACHES[0]: last[CACHES[0]]}])


def test_positions_skip_padding_on_the_left(decoder):
    feed = {"input_ids": np.array([[0, 0, 1, 2], [1, 2, 3, 4]])}
    feed["attention_mask"] = (feed["input_ids"] > 0).astype(int)
    (batch,) = ModelContext(decoder, [feed]).data
    assert batch.feed["position_ids"].tolist() == [[0, 0, 0, 1], [0, 1, 2, 3]]


@pytest.mark.parametrize("plain", [False, True])
def test_the_caches_are_as_good_under_the_optimiser(decoder, plain):
    for row in quick_quantize(decoder, decoder_text(decoder), samples=4, plain=plain).outputs:
        assert row.qsnr_optimized > row.qsnr - 0.5


def test_tune_meets_a_metric_from_a_file_that_its_start_misses(decoder, run, tmp_path):
    (tmp_path / "m.py").write_text(
        "def near(wanted, found):\n    return -abs(wanted - found).mean()\n"
    )
    words = [decoder, "--data", decoder_text(decoder), "--scheme", "w4"]
    words += ["--metric", f"{tmp_path / 'm.py'}:near", "--max-drop", 0.02]
    assert run("validate", *words).exit_code == 1
    assert run("tune", *words, "-o", tmp_path / "tuned.onnx").exit_code == 0
    feed = next(iter(ModelContext(decoder, TEST).data)).feed
    x, y = (
        kit.tensors(m, [feed], ["logits"], True)["logits"][0]
        for m in (decoder, tmp_path / "tuned.onnx")
    )
    assert 0 < np.abs(x - y).mean() < 0.022


@pytest.mark.parametrize("large", [False, True])
def test_a_size_budget_keeps_the_logits_better_than_one_width(decoder, large, monkeypatch):
    if large:
        monkeypatch.setattr("qanalyze.graph.weights._LARGE_MODEL_ELEMENTS", 1)
        monkeypatch.setattr("qanalyze.search.compression.hessians.HELD_BYTES", 1)
    even = qanalyze.compress_weights(decoder, decoder_text(decoder), bits=4, quick=True)
    size = even.bytes_after
    spent = qanalyze.compress_weights(decoder, decoder_text(decoder), max_size=size, quick=True)
    assert spent.bytes_after <= size
    assert spent.verdict.qsnr > even.verdict.qsnr + 3
    assert "perplexity" in {metric.name for metric in spent.verdict.metrics}
