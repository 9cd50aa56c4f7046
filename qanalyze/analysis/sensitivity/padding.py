"""Cutting trailing padding off a batch. Whoever does so checks that the figures stay the same."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from qanalyze.execute.frame import Frame
from qanalyze.metrics.figures import Array

_STEP = 16
"""Lengths stay multiples of this, so that vector kernels add in the same order."""


def needed_tokens(frame: Frame) -> int | None:
    """A shorter length that still holds every real token, if there is one."""
    if frame.real is None or not frame.real.any():
        return None
    last = int(np.flatnonzero(frame.real.any(axis=0))[-1])
    length = (last // _STEP + 1) * _STEP
    return length if length < frame.real.shape[1] else None


def shortened(frame: Frame, length: int | None) -> Mapping[str, Any]:
    """The batch's feed, with each input that is shaped like the mask cut to `length` tokens."""
    if length is None or frame.real is None:
        return frame.batch.feed
    return {
        name: np.ascontiguousarray(array[:, :length])
        if getattr(array, "shape", ())[:2] == frame.real.shape
        else array
        for name, array in frame.batch.feed.items()
    }


def lengthened(array: Array, shape: tuple[int, ...], length: int | None) -> Array:
    """An output of a shortened feed, filled up with zeros to `shape` if that fits."""
    pairs = list(zip(array.shape, shape, strict=False))
    if array.shape == shape or array.ndim != len(shape):
        return array
    if not all(own == whole or (own == length and own < whole) for own, whole in pairs):
        return array
    return np.pad(array, [(0, whole - own) for own, whole in pairs])
