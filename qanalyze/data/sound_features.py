"""A model's front end: what it takes in place of a waveform, and at which sample rate.

It takes the waveform itself, the features of the transformers extractor that its configuration
names, or the Kaldi filter banks of an icefall export.
"""

import importlib
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input
from qanalyze.data.options import LEAST_SAMPLE_RATE, DataOptions
from qanalyze.data.sound_inputs import SoundInputs
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array

_USUAL_RATE = 16000
_RATE_KEYS = ("sampling_rate", "sample_rate", "sr")
_FEATURE_NAME = re.compile(r"feat|mel|fbank|spec|mfcc|stft", re.IGNORECASE)
_LEAST_WAVEFORM = 160
"""10 ms at 16 kHz. A shorter axis holds features."""
_SPECTRUM_BINS = (161, 201, 257, 481, 513, 1025, 2049)
"""The sizes of usual spectra: half a window plus one. An axis of such a size is no waveform."""
_VARIANCE_FLOOR = 1e-7
"""What wav2vec2 adds to the variance, so that silence stays finite."""
_ICEFALL_TYPE = re.compile(r"zipformer.*|lstm|conformer")
_KALDI_SILENCE = math.log(np.finfo(np.float32).eps)
_INSTALL = "Install the extra that computes them: pip install 'qanalyze[hub]'."


@dataclass(frozen=True)
class FrontEnd:
    """Turns a waveform into one sample of a model's input."""

    description: str
    convert: Callable[[Array], tuple[Array, int]]
    """Gives the sample without a batch axis, and its length before any padding."""
    time_axis: int
    """The time axis of a sample, counted from the end."""
    silence: float = 0.0
    """The value that pads a sample."""
    is_waveform: bool = False
    needs_whole_clips: bool = False


def sample_rate(inputs: SoundInputs, options: DataOptions, model: ModelHooks) -> tuple[int, str]:
    """The rate that the model takes, and a phrase that says how it is known."""
    if options.sample_rate is not None:
        return options.sample_rate, "as --sample-rate says"
    defaults = [spec.default.numpy().max() for spec in inputs.rates if spec.default is not None]
    places: dict[str, Mapping[str, Any]] = {
        "its configuration": _extractor_settings(model),
        "its metadata": model.metadata,
        "the default of its input": {"sr": next(iter(defaults), None)},
    }
    for place, settings in places.items():
        for value in (settings[key] for key in _RATE_KEYS if settings.get(key) is not None):
            digits = re.fullmatch(r"([0-9]{1,7})(\.0*)?", str(value))
            if digits is None or int(digits[1]) < LEAST_SAMPLE_RATE:
                raise DataError(
                    f"the model's sample rate is {value!r} in {place}, which is not a rate in Hz. "
                    "Give it with --sample-rate."
                )
            return int(digits[1]), f"the model's rate in {place}"
    if inputs.rates:
        return _USUAL_RATE, f"which {inputs.rates[0].name!r} was given (--sample-rate sets another)"
    return _USUAL_RATE, "which was assumed, as the model names no rate (--sample-rate sets one)"


def front_end(spec: Input, rate: int, model: ModelHooks, origin: str) -> FrontEnd:
    """The front end for the input `spec`."""
    settings = _extractor_settings(model)
    if (time_axis := _waveform_axis(spec)) is not None:
        return _waveform(spec, time_axis, settings)
    if isinstance(settings.get("feature_extractor_type"), str):
        return _extracted({**settings, "sampling_rate": rate})
    is_icefall = _ICEFALL_TYPE.fullmatch(model.metadata.get("model_type", ""))
    if is_icefall and model.metadata.get("feature", "fbank") == "fbank":
        match spec.shape:
            case (_, _, int(bins)):
                return _filter_banks(bins, rate)
    raise DataError(
        f"{origin} is sound, but input {spec.name!r} wants {spec}, which is not a waveform, and "
        "nothing says how its features are computed. Put the model's preprocessor_config.json "
        "beside it, or compute the features yourself and give them as .npy files."
    )


def _extractor_settings(model: ModelHooks) -> Mapping[str, Any]:
    """The feature extractor's settings. transformers 5 saves them inside the processor's file."""
    processor = model.configuration.record("processor_config.json")
    nested = processor.get("feature_extractor") or processor.get("audio_processor")
    if isinstance(nested, Mapping):
        return nested
    return model.configuration.record("preprocessor_config.json")


def _waveform_axis(spec: Input) -> int | None:
    """The time axis, if every other axis is the batch or a single channel."""
    shape = (None, None) if spec.shape is None else spec.shape
    if _FEATURE_NAME.search(spec.name) or not 1 <= len(shape) <= 3:
        return None
    axes = [
        axis - len(shape)
        for axis, size in enumerate(shape)
        if size != 1 and "chan" not in str(size).lower()
        if axis != spec.batch_axis or len(shape) == 1
    ]
    if len(axes) != 1 or spec.batch_axis not in (0, None):
        return None
    size = shape[axes[0]]
    is_features = isinstance(size, int) and (size < _LEAST_WAVEFORM or size in _SPECTRUM_BINS)
    return None if is_features else axes[0]


def _waveform(spec: Input, time_axis: int, settings: Mapping[str, Any]) -> FrontEnd:
    # With a feature extractor, `do_normalize` applies to the features and not to the waveform.
    is_wav2vec2 = settings.get("feature_extractor_type") == "Wav2Vec2FeatureExtractor"
    is_plain = is_wav2vec2 or "feature_extractor_type" not in settings
    normalises = is_plain and settings.get("do_normalize", is_wav2vec2)
    is_pcm = spec.dtype == np.int16
    rank = 2 if spec.shape is None else len(spec.shape)
    shape = [1] * max(rank - (spec.batch_axis == 0), 1)
    shape[time_axis] = -1

    def convert(wave: Array) -> tuple[Array, int]:
        if is_pcm:
            wave = np.rint(wave * 2**15).clip(-(2**15), 2**15 - 1)
        elif normalises:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + _VARIANCE_FLOOR)
        return wave.reshape(shape), len(wave)

    scale = "normalised to a mean of 0 and a variance of 1" if normalises else "from -1 to 1"
    description = f"a waveform {'of 16-bit integers' if is_pcm else scale}"
    return FrontEnd(description, convert, time_axis, is_waveform=True)


def _extracted(settings: Mapping[str, Any]) -> FrontEnd:
    """Use the extractor that the settings name.

    It is transformers' own, so no outside code runs.
    """
    name = settings["feature_extractor_type"]
    try:
        with _quiet_transformers():
            import transformers
    except ImportError as error:
        raise DataError(f"the model takes the features of {name!r}. {_INSTALL}") from error
    with _extracting(name):
        extractor = getattr(transformers, name).from_dict(dict(settings))
        if not isinstance(extractor, transformers.SequenceFeatureExtractor):
            raise TypeError("it does not read sound")

    def convert(wave: Array) -> tuple[Array, int]:
        with _extracting(name):
            made = extractor(
                wave,
                sampling_rate=extractor.sampling_rate,
                return_attention_mask=True,
                return_tensors="np",
            )
            features = np.asarray(made[extractor.model_input_names[0]][0])
        masks = [np.asarray(made[key]) for key in made if key.endswith("mask")]
        return features, int(masks[0].sum()) if masks else features.shape[time_axis]

    time_axis = -1 if _has_time_last(extractor) else -2
    description = f"the features of {name}"
    if frames := settings.get("max_length"):
        description += f" (cut or padded to {frames} frames)"
    return FrontEnd(description, convert, time_axis, needs_whole_clips=True)


def _has_time_last(extractor: Any) -> bool:
    """Whether an extractor gives [features, time], as Whisper's does, or else [time, features]."""
    rate = extractor.sampling_rate
    with _extracting(type(extractor).__name__):
        made = extractor(np.zeros(rate // 2, np.float32), sampling_rate=rate, return_tensors="np")
        return bool(np.shape(made[extractor.model_input_names[0]])[-2] == extractor.feature_size)


@contextmanager
def _extracting(name: str) -> Iterator[None]:
    """Turn any failure of an extractor into a DataError. Unexpected settings can cause any kind."""
    try:
        with _quiet_transformers(), np.errstate(all="ignore"):
            yield
    except Exception as error:
        reason = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        fix = "Install that, or compute" if isinstance(error, ImportError) else "Compute"
        raise DataError(
            f"the model's configuration names {name!r}, which transformers could not run "
            f"({reason}). {fix} the features yourself and give them as .npy files."
        ) from error


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silence transformers' advice to install torch, which the extractors do not need."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)


def _filter_banks(bins: int, rate: int) -> FrontEnd:
    """Compute Kaldi filter banks, with the settings that icefall and sherpa-onnx use."""
    try:
        kaldi = importlib.import_module("kaldi_native_fbank")
    except ImportError as error:
        raise DataError(f"the model takes Kaldi filter banks. {_INSTALL}") from error
    settings = kaldi.FbankOptions()
    settings.frame_opts.samp_freq = rate
    settings.frame_opts.dither = 0
    settings.frame_opts.snip_edges = False
    settings.mel_opts.num_bins = bins
    settings.mel_opts.high_freq = -400  # 400 Hz below half the rate

    def convert(wave: Array) -> tuple[Array, int]:
        banks = kaldi.OnlineFbank(settings)
        banks.accept_waveform(rate, wave.tolist())
        banks.input_finished()
        frames = [banks.get_frame(index) for index in range(banks.num_frames_ready)]
        return np.array(frames, np.float32).reshape(-1, bins), len(frames)

    return FrontEnd(f"{bins} Kaldi filter banks", convert, -2, _KALDI_SILENCE)
