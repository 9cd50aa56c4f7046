"""A codec over many steps, with the state that each tensor name needs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from qanalyze.codecs.frame import Buffer, check_finite, saturate
from qanalyze.codecs.wire.options import Memory
from qanalyze.codecs.wire.records import as_tensor, decode, encode_step
from qanalyze.codecs.wire.table import parse_spec
from qanalyze.errors import DataError, OptionError, UnknownNameError, suggest
from qanalyze.metrics.figures import Array


@dataclass
class _Channel:
    shape: tuple[int, ...]
    memory: Memory = field(default_factory=Memory)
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
        self._channels: dict[str, _Channel] = {}

    def __repr__(self) -> str:
        return f"Stream({self._spec.text!r}, error_feedback={self._error_feedback})"

    def encode(self, name: str, array: ArrayLike) -> bytes:
        """Encode this step's value of `name`. A refused array leaves the state as it was."""
        if not isinstance(name, str):
            raise OptionError(
                f"a tensor's name is text, not a {type(name).__name__}. Call encode(name, array)."
            )
        tensor = as_tensor(array)
        channel = self._channels.get(name) or _Channel(tensor.shape)
        memory = replace(channel.memory)
        feeds_back = self._error_feedback and self._spec.codec.name != "none"
        if channel.residual is None and not feeds_back:
            data = encode_step(tensor, self._spec, memory)
            channel.shape = tensor.shape
        else:
            _check_shape(name, tensor, channel)
            check_finite(tensor, "a stream that carries a residual")
            owed = tensor.astype(np.float64)
            if channel.residual is not None:
                owed += channel.residual
            data = encode_step(as_tensor(saturate(owed, tensor.dtype)), self._spec, memory)
            owed -= decode(data)
            channel.residual = owed if self._error_feedback else None
        channel.memory = memory
        self._channels[name] = channel
        return data

    def residual(self, name: str) -> Array:
        """A float64 copy of what the stream still owes the receiver of `name`."""
        channel = self._channel(name)
        return np.zeros(channel.shape) if channel.residual is None else channel.residual.copy()

    def hand_back(self, name: str, undelivered: ArrayLike | Buffer) -> None:
        """Add what was encoded but never arrived to the residual, so that it is sent later.

        Give the bytes of a lost message, or the decoded array with the delivered entries zeroed.
        """
        channel = self._channel(name)
        lost = as_tensor(decode(undelivered) if isinstance(undelivered, Buffer) else undelivered)
        _check_shape(name, lost, channel)
        check_finite(lost, "a residual")
        residual = self.residual(name)
        residual += lost
        channel.residual = residual

    def clear(self, name: str | None = None) -> None:
        """Forget the state of one tensor, or of all."""
        if name is None:
            self._channels.clear()
        else:
            self._channel(name)
            del self._channels[name]

    def _channel(self, name: str) -> _Channel:
        if name not in self._channels:
            raise UnknownNameError(
                f"this stream holds no tensor {name!r}. {suggest(str(name), self._channels)}"
            )
        return self._channels[name]


def _check_shape(name: str, tensor: Array, channel: _Channel) -> None:
    if tensor.shape != channel.shape:
        raise DataError(
            f"{name!r} has the shape {list(channel.shape)} in this stream, but this array has "
            f"{list(tensor.shape)}. Use another name, or call clear({name!r}) first."
        )
