"""Remembering the float model's outputs for each batch, so that it need not run again for them."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from qanalyze.execute.frame import Frame
from qanalyze.execute.layout import Layout

_MOST_BYTES, _MOST_BATCHES = 1 << 26, 128


class Remembered(NamedTuple):
    """The tensors that one batch gave, and their layouts."""

    values: Mapping[str, Any]
    layouts: Mapping[str, Layout]


class OutputMemo:
    """Caches a few tensors for as many batches as fit. A batch is known by a hash of its feed."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._batches: dict[bytes, Remembered] = {}
        self._data: object = None
        self._room = _MOST_BYTES

    def watch(self, names: Iterable[str], data: object) -> None:
        """Keep these tensors whenever a run computes them, until another `data` is in use."""
        if data is not self._data:
            self.names, self._batches, self._data, self._room = set(), {}, data, _MOST_BYTES
        self.names.update(names)

    def key(self, frame: Frame) -> bytes | None:
        """The key of a batch, or None if it is not to be cached.

        A step of a stream is not cached, as its feed may be too large to hash quickly.
        """
        if not self.names or frame.batch.step is not None:
            return None
        digest = hashlib.sha1(repr(frame.signature).encode())
        for value in frame.batch.feed.values():
            if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
                return None
            digest.update(np.ascontiguousarray(value).data)
        return digest.digest()

    def get(self, key: bytes | None, names: Collection[str]) -> Remembered | None:
        """The cached entry of a batch, if it has all the tensors in `names`."""
        found = None if key is None else self._batches.get(key)
        return found if found and all(name in found.values for name in names) else None

    def put(self, key: bytes | None, found: Remembered) -> None:
        """Keep a batch's values, if there is room."""
        sizes = [getattr(value, "nbytes", _MOST_BYTES) for value in found.values.values()]
        fits = sum(sizes) <= self._room and len(self._batches) < _MOST_BATCHES
        if key is not None and sizes and fits and self.get(key, found.values) is None:
            self._batches[key] = found
            self._room -= sum(sizes)
