"""Lets qanalyze judge many subsets of the same samples without running each model every time.

Within `remembered_runs`, a session is opened once for each graph, weights and settings, and run
once for each feed. A repeated run returns a copy of what onnxruntime returned the first time, so
qanalyze's own code sees the same outputs as without this module. The float model's inner tensors
would fill the memory, so the sessions that give those do run every time.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from unittest import mock
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime as ort

from qanalyze.execute.runtime import Runtime

_MOST_OUTPUTS = 6
_WEIGHT_DIGESTS: WeakKeyDictionary[ort.OrtValue, bytes] = WeakKeyDictionary()
"""A large model gets its weights as inputs of every run, and they are hashed only once."""


class _RememberingSession:
    def __init__(self, session, weights: Mapping[str, object]) -> None:
        self._session, self._results = session, {}
        self._weights = weights  # the session reads them in place

    def __getattr__(self, name: str):
        return getattr(self._session, name)

    def run(self, names: list[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        if len(names) > _MOST_OUTPUTS:
            return self._session.run(names, feed)
        key = tuple(names), _digest(feed)
        if key not in self._results:
            self._results[key] = [array.copy() for array in self._session.run(names, feed)]
        return [array.copy() for array in self._results[key]]


@contextmanager
def remembered_runs() -> Iterator[None]:
    """For models without random nodes. Every output is held in memory until the block ends."""
    sessions, opened = {}, Runtime.session

    def session(runtime: Runtime, model: bytes, weights: Mapping, **settings: bool):
        key = runtime, hashlib.sha256(model).digest(), _digest(weights), tuple(settings.items())
        if key not in sessions:
            real = opened(runtime, model, weights, **settings)
            sessions[key] = _RememberingSession(real, weights)
        return sessions[key]

    with mock.patch.object(Runtime, "session", session):
        yield


def remembered_boxes(decode: Callable) -> Callable:
    """A function for `--decode` that works out the boxes of the same outputs only once."""
    known = {}

    def boxes(outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        if (key := _digest(outputs)) not in known:
            known[key] = decode(outputs)
        return known[key]

    return boxes


def _digest(values: Mapping[str, np.ndarray | ort.OrtValue]) -> tuple[tuple[str, bytes], ...]:
    return tuple((name, _value_digest(value)) for name, value in sorted(values.items()))


def _value_digest(value: np.ndarray | ort.OrtValue) -> bytes:
    if isinstance(value, np.ndarray):
        digest = hashlib.sha1(f"{value.dtype} {value.shape}".encode())
        digest.update(np.ascontiguousarray(value))
        return digest.digest()
    if value not in _WEIGHT_DIGESTS:
        _WEIGHT_DIGESTS[value] = _value_digest(value.numpy())
    return _WEIGHT_DIGESTS[value]
