"""An encoder with its decoder is judged by the text that they generate."""

import json
from functools import cache

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qanalyze
from qanalyze.errors import OptionError, RefusalError, UnknownNameError
from qanalyze.evaluate.generation import TextChanges
from qanalyze.folder.configuration import Configuration
from qanalyze.folder.generation import GenerationRules
from sample_models import sequences
from tests.several import translator

TEXTS = translator.texts(16)
ENCODER, DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return translator.write(tmp_path_factory.mktemp("translator"))


def distance(one, other):
    @cache
    def between(i, j):
        if not (i and j):
            return i + j
        swap = between(i - 1, j - 1) + (one[i - 1] != other[j - 1])
        return min(swap, between(i - 1, j) + 1, between(i, j - 1) + 1)

    return between(len(one), len(other))


def check_against_a_plain_loop(verdict, source, other):
    pairs = list(zip(*(translator.translate(x, TEXTS) for x in (source, other)), strict=True))
    figures = {metric.name: metric.value for metric in verdict.metrics}
    assert 0 < figures["identical"] < 1
    assert figures["identical"] == np.mean([x == y for x, y in pairs])
    wer = sum(distance(x, y) for x, y in pairs) / sum(len(x) for x, _ in pairs)
    assert (verdict.task, verdict.headline.name) == ("generation", "wer")
    assert verdict.headline.value == pytest.approx(wer)


@pytest.mark.parametrize("merged", [True, False])
def test_the_verdict_agrees_with_a_plain_loop_on_the_written_folder(tmp_path, merged):
    source = translator.write(tmp_path / "source", merged=merged)
    options = {"scheme": "w8", "weight_bits": 5, "plain": True, "quick": True}
    result = qanalyze.quantize(source, TEXTS, calib=translator.texts(4, seed=1), **options)
    result.save(tmp_path / "out")
    assert sorted(f.name for f in (tmp_path / "out").iterdir()) == sorted(
        f.name for f in source.iterdir()
    )
    assert result.verdict.unseen
    check_against_a_plain_loop(result.verdict, source, tmp_path / "out")


def test_the_default_gives_the_decoder_weights_only_in_both_branches(run, folder, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    words = "--data", tmp_path / "texts.txt", "--quick", "--json", tmp_path / "result.json"
    assert run("quantize", folder, *words, "-o", tmp_path / "out").exit_code == 0
    result = qanalyze.load_result(tmp_path / "result.json")
    assert [(row.name, row.scheme) for row in result.parts] == [(ENCODER, "int8"), (DECODER, "w8")]
    assert {"n_thenlogits", "n_elselogits"} <= set(result[DECODER].quantized)
    assert (result.verdict.samples, result.verdict.unseen, result.changed) == (4, True, [])
    assert "Name a folder" in run("quantize", folder, "-o", tmp_path / "one.onnx").stderr


def test_the_part_that_changes_the_text_is_named(folder, tmp_path):
    other = translator.write(tmp_path / "other")
    onnx.save(translator.encoder(noise=0.03), other / ENCODER)
    result = qanalyze.validate(folder, other, TEXTS, quick=True, max_drop=0.001)
    check_against_a_plain_loop(result.verdict, folder, other)
    assert "unseen" not in str(result)
    changed = round(len(TEXTS) * (1 - result.verdict.metrics[1].value))
    assert [row.changes_alone for row in result.parts] == [changed, 0]
    assert f"comes from {ENCODER}" in " ".join(str(result).split())
    assert result.target_met is False


def test_each_precision_of_a_folder_is_one_variant(tmp_path):
    source = translator.write(tmp_path)
    onnx.save(translator.encoder(noise=3), source / "encoder_model_q4.onnx")
    onnx.save(translator.merged_decoder(), source / "decoder_model_merged_fp16.onnx")
    rows = qanalyze.compare(source, TEXTS, quick=True).variants
    assert {row.name: row.grade for row in rows} == {"*_q4.onnx": "broken", "*_fp16.onnx": "good"}
    with pytest.raises(OptionError, match="no QSNR"):
        qanalyze.compare(source, TEXTS, fail_below=90)


def test_a_table_of_sources_and_answers_asks_for_the_column(run, folder, tmp_path):
    rows = (f"{text} w1 w2\t{text} w3 w4" for text in TEXTS)
    (tmp_path / "pairs.tsv").write_text("\n".join(["en\tde", *rows]))
    assert "with --column" in run("validate", folder, "--data", tmp_path / "pairs.tsv").stderr


def test_a_broken_pair_is_not_written(folder, tmp_path):
    result = qanalyze.quantize(folder, TEXTS, scheme="w8", weight_bits=2, plain=True, quick=True)
    with pytest.raises(RefusalError, match="of the words change"):
        result.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_glob_applies_to_the_models_that_it_matches(folder):
    result = qanalyze.quantize(folder, TEXTS[:2], exclude="*nlogits", scheme="w8", quick=True)
    assert "n_thenlogits" not in result[DECODER].quantized
    assert "n_thenk" in result[DECODER].quantized
    with pytest.raises(UnknownNameError, match="in any model"):
        qanalyze.quantize(folder, TEXTS, exclude="*nothing*")
    with pytest.raises(OptionError, match="Name one"):
        qanalyze.stats(folder, TEXTS, labels=[0] * len(TEXTS))


def test_a_few_identical_outputs_do_not_show_that_a_model_is_good():
    for count, grade in ((4, "unknown"), (32, "good")):
        texts = ["word " * 40] * count
        assert TextChanges.of(texts, texts).verdict(unseen=True).grade == grade


def test_each_character_is_a_word_in_a_script_without_spaces():
    assert TextChanges.of(["你好世界 ok"], ["你好世间 ok"]) == TextChanges([1], [5])


def test_whisper_detects_the_language_and_then_transcribes_without_timestamps(tmp_path):
    config = {"decoder_start_token_id": 9, "forced_decoder_ids": [[1, None], [2, 4]]}
    config |= {"lang_to_id": {"<|en|>": 1, "<|de|>": 2}, "task_to_id": {"transcribe": 4}}
    config |= {"no_timestamps_token_id": 5, "suppress_tokens": [8], "begin_suppress_tokens": [7]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    rules, scores = GenerationRules.of(Configuration((tmp_path,))), np.arange(9.0)[None]
    chosen = [rules.choose(scores, np.zeros((1, length)))[0] for length in range(1, 6)]
    assert chosen == [2, 4, 5, 6, 7]


@pytest.mark.parametrize("bits", [8, 3])
def test_a_language_models_continuations_agree_with_a_plain_loop(tmp_path, bits):
    model = sequences.language_model(tmp_path)
    prompts = np.random.default_rng(0).integers(1, len(sequences.WORDS), (8, 6))
    result = qanalyze.quantize(
        model, {"input_ids": prompts}, scheme="w8", weight_bits=bits, plain=True
    )

    def continuations(source):
        session, tokens = ort.InferenceSession(source), prompts[:, :2]
        empty = np.zeros((8, 1, 0, sequences.WIDTH), np.float32)
        for _ in range(16):
            feed = {f"past_key_values.0.{part}": empty for part in ("key", "value")}
            feed |= {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
            feed["position_ids"] = np.ones_like(tokens).cumsum(1) - 1
            tokens = np.column_stack([tokens, session.run(None, feed)[0][:, -1].argmax(1)])
        return tokens

    kept = (continuations(model) == continuations(result.model.SerializeToString())).all(1).sum()
    assert f"Of 8 greedy continuations of 16 tokens, {kept} stay" in " ".join(str(result).split())
