"""Without data, pictures and text stand in for it. They give an estimate, and never a grade."""

from itertools import pairwise

import numpy as np
import onnx
import pytest

import qanalyze
from qanalyze.context.model import ModelContext
from qanalyze.errors import OptionError, RefusalError
from sample_models import sequences
from tests import kit
from tests.kit import node, normal

FEW = {"samples": 8, "quick": True}
IMAGE_MODEL = kit.model(
    [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("Conv", "r v", "y")],
    {"x": ["n", 3, 16, 16]},
    "y",
    {"w": normal(8, 3, 3, 3), "v": normal(4, 8, 1, 1)},
)


def samples_of(model, name, **options):
    return [batch.feed[name] for batch in ModelContext(model, options=options).data]


def test_an_image_model_gets_pictures_that_follow_the_flags_and_the_seed():
    plain = np.concatenate(samples_of(IMAGE_MODEL, "x", samples=16))
    assert (plain.min(), plain.max()) == pytest.approx((0, 1), abs=0.05)
    assert np.corrcoef(plain[..., 1:].ravel(), plain[..., :-1].ravel())[0, 1] > 0.5  # noise has 0
    signed = np.concatenate(samples_of(IMAGE_MODEL, "x", samples=16, mean=0.5, std=0.5))
    assert np.allclose(signed, 2 * plain - 1, atol=1e-6)
    assert not np.array_equal(samples_of(IMAGE_MODEL, "x", samples=1, seed=1)[0][0], plain[0])


def test_the_verdict_is_an_estimate_that_names_its_assumption_and_fails_every_gate():
    result = qanalyze.stats(IMAGE_MODEL, **FEW, fail_below=5)
    verdict = result.verdict
    assert (verdict.grade, verdict.stand_in, result.target_met) == ("unknown", True, False)
    assert verdict.headline.value > 20
    assert "pixels from 0 to 1" in verdict.reason
    assert qanalyze.validate(IMAGE_MODEL, **FEW, max_drop=100, plain=True).target_met is False


def test_only_the_flag_lets_the_model_that_stats_measures_be_written(tmp_path):
    measured = qanalyze.stats(IMAGE_MODEL, **FEW)
    for result in (measured, qanalyze.quantize(IMAGE_MODEL, recipe=measured.recipe, quick=True)):
        with pytest.raises(RefusalError, match="--stand-in"):
            result.save(tmp_path / "out.onnx")
    qanalyze.quantize(IMAGE_MODEL, **FEW, stand_in=True).save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph == measured.model.graph


def test_ranges_from_pictures_have_room_for_real_peaks_but_the_pixels_do_not():
    pictures = np.concatenate(samples_of(IMAGE_MODEL, "x", samples=4))
    options = {"ops": "default", "quick": True}
    real = qanalyze.quantize(IMAGE_MODEL, pictures, **options).recipe.ranges
    roomy = qanalyze.quantize(IMAGE_MODEL, samples=4, stand_in=True, **options).recipe.ranges
    assert roomy["x"] == real["x"]
    assert roomy["y"].high == pytest.approx(1.3 * real["y"].high)


def test_weights_alone_learn_from_stand_ins_only_if_asked():
    assert qanalyze.quantize(IMAGE_MODEL, **FEW, scheme="w4").steps == []
    assert qanalyze.quantize(IMAGE_MODEL, **FEW, scheme="w4", stand_in=True).steps != []


def test_other_inputs_stay_random_and_the_flag_does_not_vouch_for_them():
    assert ModelContext(kit.dense()).data.random
    with pytest.raises(OptionError, match="--data"):
        qanalyze.quantize(kit.dense(), stand_in=True)


def test_a_language_model_gets_its_own_writing(tmp_path):
    model = sequences.language_model(tmp_path)
    text = np.concatenate([ids[0, 4:] for ids in samples_of(model, "input_ids", samples=4)])
    places = [set(words.split()) for words in sequences.GRAMMAR]
    allowed = {
        (a, b)
        for at, words in enumerate(places)
        for a in words
        for b in places[(at + 1) % len(places)]
    }
    words = [sequences.WORDS[token] for token in text]
    # Of random words, about one in seven would follow the grammar.
    assert np.mean([pair in allowed for pair in pairwise(words)]) > 0.6
