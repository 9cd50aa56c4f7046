"""Decoding a sound file into one channel at the model's sample rate."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qanalyze.data.folders import reading
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array

_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff")


def is_sound(path: Path) -> bool:
    """Whether a file is named as sound, in a format that is read."""
    return path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class Sound:
    """The start of a file, as a waveform."""

    wave: Array
    """float32 [time], with full scale at 1."""
    is_cut: bool
    """Whether the file goes on after it."""


def read_sound(path: Path, rate: int, length: int) -> Sound:
    """A file with its channels averaged, resampled to `rate`, and cut to `length` values."""
    import soundfile

    with reading(path), open(path, "rb") as file:
        try:
            with soundfile.SoundFile(file) as sound:
                own_rate, most = sound.samplerate, math.ceil(length * sound.samplerate / rate)
                channels = sound.read(most + 1, "float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise DataError(
                f"{path} cannot be read as sound ({error.error_string.rstrip('.')}). Convert it "
                "to WAV or FLAC, or remove it."
            ) from error
    if not len(channels):
        raise DataError(f"{path} holds no sound. Replace or remove it.")
    wave = channels[:most].mean(axis=1)
    if own_rate != rate:
        from scipy.signal import resample_poly

        wave = resample_poly(wave, rate, own_rate)
    return Sound(wave[:length].astype(np.float32, copy=False), len(channels) > most)
