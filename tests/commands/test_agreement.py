"""Every command that scores an output leaves out the same padding and the same sentinels."""

import numpy as np
import pytest

import qanalyze
from qanalyze.codecs import decode, encode
from qanalyze.context.model import ModelContext
from tests import kit, padded
from tests.kit import quick_compare, quick_compress, quick_quantize, quick_stats, quick_validate

MODEL, DATA = padded.attention(), padded.text()


def counted(model, rows=slice(None)):
    """The scores that are neither padding nor sentinels, from plain onnxruntime."""
    data = {name: array[rows] for name, array in DATA.items()}
    scores = np.concatenate(kit.tensors(model, data, ["scores"])["scores"])
    return scores[data["attention_mask"] == 1][:, np.arange(padded.WIDTH) % 4 > 0].astype("f8")


def truth(model, rows=slice(None)):
    return pytest.approx(kit.qsnr(counted(MODEL, rows), counted(model, rows)), abs=0.01)


def samples_of(part):
    return sorted(batch.first for batch in part)


def split_of(*sizes):
    context = ModelContext(MODEL, DATA)
    return context.holdout.split(context.data, *sizes)


def test_all_commands_give_one_quantized_model_one_figure():
    stats = quick_stats(MODEL, DATA)
    recipe, wanted = stats.recipe, truth(stats.model)
    shards = [quick_stats(MODEL, DATA, recipe=recipe, shard=(i, 2)) for i in (1, 2)]
    deviation = quick_validate(MODEL, DATA, recipe=recipe, task="regression")["deviation"]
    figures = {
        "stats": stats.output_qsnr,
        "its row": stats["scores"].qsnr,
        "quantize": quick_quantize(MODEL, DATA).output_qsnr,
        "compare": quick_compare(MODEL, stats.model, DATA).output_qsnr,
        "merge": qanalyze.merge(shards).output_qsnr,
        "sensitivity": qanalyze.sensitivity(MODEL, DATA).output_qsnr,
        "inspect": qanalyze.inspect(MODEL, DATA, "scores").qsnr,
        "validate": 10 * np.log10(np.mean(counted(MODEL) ** 2) / deviation.candidate**2),
    }
    assert figures == dict.fromkeys(figures, wanted)
    tuned = qanalyze.tune(MODEL, DATA, recipe=recipe, min_output_qsnr=0)
    split = split_of(4)
    assert tuned.model == stats.model
    assert tuned.held_out.output_qsnr == truth(stats.model, samples_of(split.held_out))
    searched = truth(stats.model, samples_of(split.fit))
    assert [tuned.search.output_qsnr, tuned.trials[0].output_qsnr] == [searched, searched]
    # Counting either would show: the test is not passed by accident.
    assert kit.output_qsnr(MODEL, stats.model, DATA, "scores") > stats.output_qsnr + 40
    assert quick_quantize(MODEL, DATA, recipe=recipe, mask="none").output_qsnr != wanted


def test_compression_agrees_with_them():
    by_rule = quick_compress(MODEL, DATA, bits=4, force=True)
    assert by_rule.output_qsnr == truth(by_rule.model)
    assert quick_compare(MODEL, by_rule.model, DATA).output_qsnr == truth(by_rule.model)
    budget = quick_compress(MODEL, DATA, min_output_qsnr=20, include="table")
    split = split_of(2, 3)
    assert budget.output_qsnr == truth(budget.model, samples_of(split.held_out))
    alone = kit.qsnr(*(counted(m, samples_of(split.validation)) for m in (MODEL, budget.model)))
    assert budget["table"].output_qsnr == pytest.approx(alone, abs=3)  # an estimate


def test_split_agrees_with_them():
    result = qanalyze.split(MODEL, DATA, at="mixed", codec="uniform:bits=6")
    head, tail = kit.session(result.head), kit.session(result.tail)
    sent = (decode(encode(head.run(None, f)[0], "uniform:bits=6")) for f in kit.feeds(DATA))
    scores = np.concatenate([tail.run(None, {"mixed": mixed})[0] for mixed in sent])
    found = scores[DATA["attention_mask"] == 1][:, np.arange(padded.WIDTH) % 4 > 0]
    assert result.cuts[0].codecs[0].qsnr == pytest.approx(kit.qsnr(counted(MODEL), found), abs=0.01)
