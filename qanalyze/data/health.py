"""Noticing data that runs, but is probably not what the user meant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qanalyze.data.fit import is_float
from qanalyze.data.slots import Slot, channel_axis
from qanalyze.graph.inputs import Feed

_HUGE = 1e4
_TINY = 1e-6


@dataclass
class _Seen:
    low: float = math.inf
    high: float = -math.inf
    nan: int = 0
    infinite: int = 0
    first_bad: str = ""
    image: bool = False


class Health:
    """The range of each float input, and its NaN and infinities, over the feeds read so far."""

    def __init__(self, slots: Sequence[Slot], batches: int) -> None:
        self._inputs = {s.name: _Seen() for s in slots if is_float(s.dtype) and not s.sequence}
        self._only_floats = len(self._inputs) == len(slots)
        self._counted = bytearray(batches)

    def observe(self, index: int, feed: Feed, origin: str) -> None:
        """Take in one batch, unless an earlier pass did."""
        if self._counted[index]:
            return
        self._counted[index] = True
        for name, seen in self._inputs.items():
            if (values := feed[name]) is None:
                continue
            seen.image = values.ndim == 4 and channel_axis(values.shape) is not None
            finite = np.isfinite(values)
            if not finite.all():
                nan = int(np.isnan(values).sum())
                seen.nan += nan
                if not _is_mask(name):  # an additive mask is made of −inf
                    seen.infinite += values.size - int(finite.sum()) - nan
                seen.first_bad = seen.first_bad or origin
                values = values[finite]
            if values.size:
                seen.low = min(seen.low, float(values.min()))
                seen.high = max(seen.high, float(values.max()))

    def notes(self) -> list[str]:
        """What looks wrong."""
        notes = []
        for name, seen in self._inputs.items():
            counts = [(seen.nan, "NaN"), (seen.infinite, "infinite")]
            if bad := " and ".join(f"{count:,} {kind}" for count, kind in counts if count):
                values = "value" if seen.nan + seen.infinite == 1 else "values"
                notes.append(f"Input {name!r} holds {bad} {values}, first in {seen.first_bad}.")
            if not _is_mask(name) and (doubt := _scale_doubt(seen)):
                notes.append(
                    f"Input {name!r} may be wrongly scaled: it runs from {seen.low:.4g} to "
                    f"{seen.high:.4g}, {doubt}. Check that the model was trained on that scale."
                )
        ranges = {(seen.low, seen.high) for seen in self._inputs.values()}
        if self._only_floats and ranges == {(0.0, 0.0)}:
            notes.append("The data is all zeros, so its ranges say nothing about real inputs.")
        return notes


def _is_mask(name: str) -> bool:
    return "mask" in name.lower() or "bias" in name.lower()


def _scale_doubt(seen: _Seen) -> str | None:
    if seen.low >= seen.high:
        return None
    peak = max(-seen.low, seen.high)
    if seen.low >= 0 and (seen.high == 255 or (seen.image and 64 < seen.high <= 255)):
        return "like pixels that were not divided by 255"
    if seen.image and seen.low >= 0 and peak <= 1.001 / 255:
        return "like pixels that were divided by 255 twice"
    if peak > _HUGE or (seen.image and peak > 256):
        return "which is unusually large"
    return "which is unusually small" if peak < _TINY else None
