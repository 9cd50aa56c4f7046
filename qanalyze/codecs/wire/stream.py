"""A codec over many steps, with the state that each tensor name needs."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from qanalyze.codecs.coded import saturate
from qanalyze.codecs.frame import Buffer, check_finite
from qanalyze.codecs.wire.options import CodecState
from qanalyze.codecs.wire.records import as_tensor, decode, encode_step
from qanalyze.codecs.wire.table import parse_spec
from qanalyze.errors import DataError, OptionError, UnknownNameError, suggest
from qanalyze.metrics.figures import Array


@dataclass
class _Entry:
    shape: tuple[int, ...]
    state: CodecState = field(default_factory=CodecState)
    residual: Array | None = None


class Stream:
    """Encodes the same named tensors step after step. Any `decode` reads what it writes.

    With `error_feedback`, what a step loses is added to the next, so that the decoded sum plus
    the residual equals the input sum. The stream also carries `sidco`'s stage count, `power`'s
    warm start and `randomk`'s draw.
    """

    def __init__(self, codec: str, *, error_feedback: bool = True) -> None:
        self._spec = parse_spec(codec)
        self._error_feedback = error_feedback
        self._entries: dict[str, _Entry] = {}

    def __repr__(self) -> str:
        return f"Stream({self._spec.text!r}, error_feedback={self._error_feedback})"

    def encode(self, name: str, array: ArrayLike) -> bytes:
        """Encode this step's value of `name`. A refused array leaves the state as it was."""
        if not isinstance(name, str):
            raise OptionError(
                f"a tensor's name is text, not a {type(name).__name__}. Call encode(name, array)."
            )
        tensor = as_tensor(array)
        entry = self._entries.get(name) or _Entry(tensor.shape)
        state = replace(entry.state)
        feeds_back = self._error_feedback and self._spec.codec.name != "none"
        if entry.residual is None and not feeds_back:
            data = encode_step(tensor, self._spec, state)
            entry.shape = tensor.shape
        else:
            _check_shape(name, tensor, entry)
            check_finite(tensor, "a stream that carries a residual")
            corrected = tensor.astype(np.float64)
            if entry.residual is not None:
                corrected += entry.residual
            data = encode_step(as_tensor(saturate(corrected, tensor.dtype)), self._spec, state)
            corrected -= decode(data)
            entry.residual = corrected if self._error_feedback else None
        entry.state = state
        self._entries[name] = entry
        return data

    def residual(self, name: str) -> Array:
        """A float64 copy of the error in `name` that is still to be sent."""
        entry = self._entry(name)
        return np.zeros(entry.shape) if entry.residual is None else entry.residual.copy()

    def hand_back(self, name: str, undelivered: ArrayLike | Buffer) -> None:
        """Add what was encoded but never arrived to the residual, so that it is sent later.

        Give the bytes of a lost message, or the decoded array with the delivered entries zeroed.
        """
        entry = self._entry(name)
        lost = as_tensor(decode(undelivered) if isinstance(undelivered, Buffer) else undelivered)
        _check_shape(name, lost, entry)
        check_finite(lost, "a residual")
        residual = self.residual(name)
        residual += lost
        entry.residual = residual

    def clear(self, name: str | None = None) -> None:
        """Forget the state of one tensor, or of all."""
        if name is None:
            self._entries.clear()
        else:
            self._entry(name)
            del self._entries[name]

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise UnknownNameError(
                f"this stream holds no tensor {name!r}. {suggest(str(name), self._entries)}"
            )
        return self._entries[name]


def _check_shape(name: str, tensor: Array, entry: _Entry) -> None:
    if tensor.shape != entry.shape:
        raise DataError(
            f"{name!r} has the shape {list(entry.shape)} in this stream, but this array has "
            f"{list(tensor.shape)}. Use another name, or call clear({name!r}) first."
        )
