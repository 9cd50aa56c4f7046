"""Sound files as data, against tones whose values are known at every rate."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import soundfile

from qanalyze.context.model import ModelContext
from qanalyze.data import DataOptions, open_data
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.state_patterns import expand_states
from qanalyze.errors import DataError, OptionError, UnknownNameError
from qanalyze.folder.configuration import Configuration
from tests import kit
from tests.data.helpers import joined, spec

WAVE = spec(("batch", "time"))
WAV2VEC2 = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1}
ZIPFORMER = {"model_type": "zipformer2", "T": "13", "decode_chunk_len": "8"}


def tone(count, rate=16000):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(count) / rate)).astype(np.float32)


def noise(count):
    return kit.normal(count, scale=0.1) + np.float32(0.05)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, wave, rate=16000):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, wave, rate, "FLOAT" if name.endswith(".wav") else None)
    return name


def opened(source, *specs, config=None, metadata=None, run=dict, **options):
    Path("preprocessor_config.json").write_text(json.dumps(config or {}))
    hooks = ModelHooks(configuration=Configuration((Path(),)), metadata=metadata or {}, run=run)
    return open_data(source, specs, DataOptions(**options), model=hooks)


def feeds(data):
    return [batch.feed for batch in data]


def told(data):
    return " ".join(data.notes)


@pytest.mark.parametrize(("suffix", "least"), [("WAV", 45), ("flac", 45), ("mp3", 20), ("ogg", 20)])
def test_a_file_is_mixed_down_and_resampled(suffix, least):
    stereo = np.stack([1.5 * tone(11025, 44100), 0.5 * tone(11025, 44100)], 1)
    data = opened(write(f"a.{suffix}", stereo, 44100), WAVE)
    assert joined(data).shape == (1, 4000)
    assert kit.qsnr(tone(4000)[100:-100], joined(data)[0, 100:-100]) > least
    assert "16,000 Hz, which was assumed" in told(data)


@pytest.mark.parametrize(
    ("rate", "given"),
    [
        (8000, {"config": {"sampling_rate": 8000}, "metadata": {"sample_rate": "4000"}}),
        (4000, {"metadata": {"sample_rate": "4000"}}),
        (2000, {"config": {"sampling_rate": 8000}, "sample_rate": 2000}),
        (32000, {}),
    ],
)
def test_the_rate_comes_from_the_flag_the_folder_the_metadata_or_a_default(rate, given):
    sr = spec((), np.int64, "sr", default=ir.tensor(np.array(32000)))
    [feed] = feeds(opened(write("a.wav", tone(1600)), WAVE, sr, **given))
    assert (feed["sr"], feed["x"].shape) == (rate, (1, rate // 10))


def test_a_batch_is_normalised_before_it_is_padded_and_has_its_mask_and_lengths():
    write("set/no/a.wav", noise(300)), write("set/yes/b.wav", noise(500))
    Path("set/notes.txt").touch()
    mask = spec(("batch", "time"), np.int64, "attention_mask")
    lengths = spec(("batch",), np.int32, "x_lens")
    data = opened("set", WAVE, mask, lengths, config=WAV2VEC2, batch_size=2)
    [feed] = feeds(data)
    wanted = (noise(300) - noise(300).mean()) / noise(300).std()
    np.testing.assert_allclose(feed["x"][0], np.pad(wanted, (0, 200)), atol=1e-4)
    assert feed["attention_mask"].tolist() == [[1] * 300 + [0] * 200, [1] * 500]
    assert feed["x_lens"].tolist() == [300, 500]
    assert (data.classes, data.labels.tolist()) == (("no", "yes"), [0, 1])
    assert "their batch: 'no/a.wav'" in told(data)
    assert "notes.txt" in told(data)


@pytest.mark.parametrize("shape", [(1, 400), (400,), ("batch", 1, 400), ("batch", 400, 1)])
def test_a_fixed_length_cuts_and_pads(shape):
    write("set/a.wav", tone(300)), write("set/b.wav", tone(400)), write("set/c.wav", tone(401))
    data = opened("set", spec(shape), config=WAV2VEC2 | {"do_normalize": False})
    wanted = [np.pad(tone(300), (0, 100)), tone(400), tone(400)]
    np.testing.assert_array_equal([feed["x"].ravel() for feed in feeds(data)], wanted)
    assert "first 0.025 s: 'c.wav'." in told(data)
    assert "the input's length: 'a.wav'." in told(data)


def test_a_long_file_is_cut_with_a_note():
    data = opened(write("a.wav", noise(31000), 1000), WAVE, sample_rate=1000)
    np.testing.assert_array_equal(joined(data)[0], noise(31000)[:30000])
    assert "cut to their first 30 s: 'a.wav'" in told(data)


def test_an_integer_input_gets_the_files_own_values():
    values = np.array([-32768, -1, 0, 7, 32767], np.int16)
    data = opened(write("a.flac", values), spec((1, "time"), np.int16))
    np.testing.assert_array_equal(joined(data)[0], values)


def test_features_are_the_extractors_and_are_computed_once():
    mask = spec(("batch", 100), np.int64, "attention_mask")
    data = opened(write("a.wav", noise(8000)), spec(("batch", 80, 100)), mask, config=WHISPER)
    from transformers import WhisperFeatureExtractor

    wanted = WhisperFeatureExtractor(chunk_length=1)(noise(8000), sampling_rate=16000)
    Path("a.wav").unlink()
    [feed] = feeds(data)
    np.testing.assert_allclose(feed["x"], wanted["input_features"], atol=1e-6)
    assert feed["attention_mask"].tolist() == [[1] * 50 + [0] * 50]


def test_features_with_time_first_are_cut_to_the_input():
    config = {"feature_extractor_type": "SeamlessM4TFeatureExtractor"}
    data = opened(write("a.wav", noise(8000)), spec((1, 10, 160)), config=config)
    from transformers import SeamlessM4TFeatureExtractor

    wanted = SeamlessM4TFeatureExtractor()(noise(8000), sampling_rate=16000)["input_features"]
    np.testing.assert_allclose(joined(data)[0], wanted[0][:10], atol=1e-6)
    assert "first 10 frames" in told(data)


def test_only_features_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert len(opened(write("a.wav", noise(800)), WAVE, config=WAV2VEC2)) == 1
    with pytest.raises(DataError, match=r"qanalyze\[hub\]"):
        opened("a.wav", spec((1, 80, 100)), config=WHISPER)


@pytest.mark.parametrize(
    ("specs", "given", "message"),
    [
        ([spec(("batch", "time", 80))], {}, "preprocessor_config.json"),
        ([spec((1, 1, 257))], {}, "not a waveform"),
        ([spec(("batch", 30))], {}, "not a waveform"),
        ([spec((1, "time"), np.int64)], {}, "no input can take it"),
        ([WAVE, spec((1, 4), name="h")], {}, "--state IN=OUT"),
        ([WAVE], {"mean": 0.5}, "a.wav is sound"),
        ([WAVE], {"sample_rate": 16}, "1000 or more"),
        ([WAVE], {"metadata": {"sample_rate": "16k"}}, "--sample-rate"),
        ([spec((1, 80, 9))], {"config": {"feature_extractor_type": "Own"}}, "'Own'.*npy files"),
        ([WAVE, spec((1, 4), name="h")], {"state": "h=g"}, "--shape x:1x512"),
    ],
)
def test_what_does_not_fit_is_refused(specs, given, message):
    with pytest.raises((DataError, OptionError), match=message):
        opened(write("a.wav", noise(800)), *specs, **given)


def test_bad_files_and_a_rate_without_sound_are_refused():
    Path("text.wav").write_text("no sound")
    Path("a.m4a").touch()
    write("empty.wav", noise(0))
    for name, message in ("text.wav", "as sound"), ("empty.wav", "no sound"), ("a.m4a", "to WAV"):
        with pytest.raises(DataError, match=message):
            opened(name, WAVE)
    with pytest.raises(OptionError, match="--sample-rate"):
        opened(noise(4)[None], WAVE, sample_rate=8000)


def test_arrays_beside_their_recordings_are_still_the_data():
    write("set/a.wav", noise(800))
    np.save("set/a.npy", np.ones((1, 4), np.float32))
    assert joined(opened("set", WAVE)).tolist() == [[1] * 4]


def test_each_file_is_a_stream_whose_states_a_pattern_names():
    nodes = [kit.node("Add", "x sum", "new_sum"), kit.node("Neg", "x", "y")]
    model = kit.model(nodes, {"x": [1, 160], "sum": [1, 160]}, "y new_sum")
    write("set/a.wav", noise(400)), write("set/b.wav", tone(320))
    Path("set/metadata.csv").write_text("a|one\nb|two\n")
    data = ModelContext(model, "set", {"state": "*=new_*"}).data
    a, b = np.pad(noise(400), (0, 80)).reshape(3, 160), tone(320).reshape(2, 160)
    np.testing.assert_array_equal(joined(data), [*a, *b])
    np.testing.assert_array_equal(
        joined(data, "sum"), [0 * a[0], a[0], a[0] + a[1], 0 * b[0], b[0]]
    )
    assert "metadata.csv" in told(data)
    Path("set/b.wav").write_text("never read")
    assert len(ModelContext(model, "set", {"state": "*=new_*", "samples": 2}).data) == 2


@pytest.mark.parametrize(("rate", "length", "shift"), [(16000, 576, 512), (8000, 288, 256)])
def test_silero_gets_its_chunks_with_their_context(rate, length, shift):
    specs = spec((None, None), name="input"), spec((2, None, 4), name="state"), spec((), "i8", "sr")
    wave = noise(length + shift)
    given = {"state": "state=next", "run": lambda feed: {"next": feed["state"]}}
    data = opened(write("a.wav", wave, rate), *specs, sample_rate=rate, **given)
    np.testing.assert_array_equal(joined(data, "input"), [wave[:length], wave[shift:]])
    assert [feed["sr"] for feed in feeds(data)] == [rate, rate]


def test_a_zipformer_gets_kaldi_filter_banks_in_overlapping_chunks():
    specs, wave = (spec(("N", 13, 80)), spec((4, "N", 2), name="h")), noise(3360)
    given = {"state": "h=new_h", "run": lambda feed: {"new_h": feed["h"]}, "metadata": ZIPFORMER}
    data = opened(write("a.wav", wave), *specs, **given)
    from transformers import audio_utils

    filters = audio_utils.mel_filter_bank(257, 80, 20, 7600, 16000, None, "kaldi", True)
    window = audio_utils.window_function(400, "povey", periodic=False)
    kaldi = {"center": False, "preemphasis": 0.97, "remove_dc_offset": True, "log_mel": "log"}
    mirrored = np.pad(wave, 120, "symmetric")
    banks = audio_utils.spectrogram(
        mirrored, window, 400, 160, 512, 2, mel_filters=filters, **kaldi
    )
    np.testing.assert_allclose(joined(data), [banks.T[:13], banks.T[8:]], atol=2e-3)


INPUTS = ["x", "cached_key_0", "cached_val_1", "lens", "a*"]
OUTPUTS = ["y", "new_cached_key_0", "new_cached_val_1", "new_lens", "key.0"]
CACHES = {"cached_key_0": "new_cached_key_0", "cached_val_1": "new_cached_val_1"}


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"cached_*": "new_cached_*"}, CACHES),
        ({"*": "new_*"}, CACHES | {"lens": "new_lens"}),
        ({"lens": "y", "*": "new_*"}, CACHES | {"lens": "y"}),
        ({"cached_*_*": "*.*"}, {"cached_key_0": "key.0"}),
        ({"a*": "y"}, {"a*": "y"}),
    ],
)
def test_a_pattern_names_the_inputs_whose_outputs_exist(given, wanted):
    assert expand_states(given, INPUTS, OUTPUTS) == wanted


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"past_*": "new_*"}, "matches no input"),
        ({"cached_*": "next_*"}, "matches no output.*'next_key_0'"),
        ({"cached_*": "y"}, "same number"),
        ({"*": "new_*", "cached_*_*": "*.*"}, "two outputs for 'cached_key_0'"),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused(given, message):
    with pytest.raises((OptionError, UnknownNameError), match=message):
        expand_states(given, INPUTS, OUTPUTS)
