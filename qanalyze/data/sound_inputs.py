"""The inputs of a model that takes sound: the signal, and its mask, length and sample rate."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from qanalyze.data.fit import is_float
from qanalyze.data.inputs import Input, required
from qanalyze.errors import DataError, listing
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

_RATE = re.compile(r"sr|fs|rate|.*sampl(e|ing)_?rate", re.IGNORECASE)
_LENGTH = re.compile(r"(.*_)?(lens?|lengths?)|(n|num)_(samples|frames)", re.IGNORECASE)


@dataclass(frozen=True)
class SoundInputs:
    """The inputs that a sound file fills."""

    signal: Input
    """The input that takes the waveform, or its features."""
    masks: tuple[Input, ...]
    lengths: tuple[Input, ...]
    rates: tuple[Input, ...]

    def feed(self, signal: Array, lengths: Sequence[int], padded: int, rate: int) -> Feed:
        """The feed for a batch whose samples have these `lengths`, all padded to `padded`."""
        real = np.arange(padded) < np.array(lengths)[:, None]
        feed: Feed = {self.signal.name: signal}
        for spec in self.masks:
            feed[spec.name] = (real[0] if len(spec.shape or ()) == 1 else real).astype(spec.dtype)
        for spec in self.lengths:
            feed[spec.name] = np.array(lengths, spec.dtype)
        for spec in self.rates:
            feed[spec.name] = np.array(rate, spec.dtype)
        return feed


def sound_inputs(specs: Sequence[Input], states: Collection[str], origin: str) -> SoundInputs:
    """Tell the inputs apart by their names. The `states` are filled by the stream."""
    masks, lengths, rates, others = (list[Input]() for _ in range(4))
    for spec in specs:
        rank = len(spec.shape or ())
        if spec.name in states:
            continue
        if _RATE.fullmatch(spec.name) and rank <= 1:
            rates.append(spec)
        elif spec.default is not None:
            continue
        elif "mask" in spec.name.lower() and rank <= 2:
            masks.append(spec)
        elif _LENGTH.fullmatch(spec.name) and rank <= 1 and spec.dtype.kind in "iu":
            lengths.append(spec)
        else:
            others.append(spec)
    if len(others) > 1:
        raise DataError(
            f"{origin} is sound, which can fill only one of the inputs "
            f"{listing(spec.name for spec in others)}. Name those that carry a state with --state "
            "IN=OUT, or give a .npz file with every input."
        )
    if not others or others[0].sequence or not _holds_sound(others[0].dtype):
        wanted = ", ".join(f"{spec.name!r} ({spec})" for spec in others or required(specs)[:3])
        raise DataError(
            f"{origin} is sound, but no input can take it: the model wants {wanted}. Check that "
            "the data is meant for this model, or give a .npz file."
        )
    return SoundInputs(others[0], tuple(masks), tuple(lengths), tuple(rates))


def _holds_sound(dtype: np.dtype[np.generic]) -> bool:
    return is_float(dtype) or dtype == np.int16
