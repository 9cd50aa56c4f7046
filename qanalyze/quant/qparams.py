"""A format with its scales: the values that a tensor can take, and ONNX's rounding to them."""

import hashlib
import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.recipes.formats import Format

_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True, eq=False)
class QuantParams:
    """`scale` and `zero_point` are shaped as DequantizeLinear takes them."""

    format: Format
    scale: Array
    """float32."""
    zero_point: Array
    """int32, for signed storage."""
    axis: int | None = None
    """The axis of the channels, or that the blocks run along."""

    @classmethod
    def fit(
        cls, format: Format, low: Array | float, high: Array | float, axis: int | None = None
    ) -> Self:
        """The parameters that cover each range from `low` to `high`, and zero."""
        low = np.clip(np.asarray(low, np.float64), _FLOAT32.min, 0)
        high = np.clip(np.asarray(high, np.float64), 0, _FLOAT32.max)
        least, most = format.limits
        centred = format.symmetric or format.type != "int"
        if not format.needs_range and not format.dynamic:
            exact = np.ones_like(low)
        elif centred:
            exact = np.maximum(-low, high) / (
                format.float_type.largest if format.float_type else most
            )
        else:
            exact = (high - low) / (most - least)
        scale = stored_scale(format, np.where(exact < _FLOAT32.tiny, 1, exact))
        zero = np.zeros_like(low) if centred else np.clip(least - np.rint(low / scale), least, most)
        return cls(format, scale, np.asarray(zero, np.int32), axis)

    @classmethod
    def of_weight(cls, format: Format, weight: Array, axis: int | None) -> Self:
        """The min-max parameters of a weight. Without an axis there is one scale."""
        if axis is None or format.per == "tensor":
            return cls.fit(format, weight.min(), weight.max())
        if format.block_size is None:
            others = tuple(other for other in range(weight.ndim) if other != axis)
            return cls.fit(format, weight.min(others), weight.max(others), axis)
        if weight.shape[axis] % format.block_size:
            starts = np.arange(0, weight.shape[axis], format.block_size)
            low, high = (f.reduceat(weight, starts, axis) for f in (np.minimum, np.maximum))
        else:
            blocks = weight.reshape(
                *weight.shape[:axis], -1, format.block_size, *weight.shape[axis + 1 :]
            )
            low, high = blocks.min(axis + 1), blocks.max(axis + 1)
        return cls.fit(format, low, high, axis)

    @cached_property
    def key(self) -> Hashable:
        """Equal for parameters that round alike."""
        parameters = self.scale.tobytes() + self.zero_point.tobytes()
        return self.format, self.axis, hashlib.sha1(parameters).digest()

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value that it can hold."""
        if self.format.float_type is not None:
            largest = self.format.float_type.largest * float(self.scale.max())
            return -largest, largest
        scale = self.scale.astype(np.float64)
        with np.errstate(invalid="ignore"):  # another tool's scale may be infinite
            ends = [(end - self.zero_point) * scale for end in self.format.limits]
        return float(np.min(ends)), float(np.max(ends))

    @property
    def q_format(self) -> str | None:
        """Qm.n for one power-of-two scale: n fraction bits, and m others with the sign."""
        if not self.format.pow2 or self.scale.size != 1:
            return None
        fraction = -round(math.log2(self.scale.item()))
        return f"Q{self.format.bits - fraction}.{fraction}"

    def encode(self, values: Array) -> Array:
        """The signed integers, or narrow floats, that stand for `values`."""
        kind = self.format.float_type
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = np.array(values, np.float32, order="C")
            self._apply(np.divide, scaled, self.scale)
            if kind is not None:
                if kind.scaled:
                    np.clip(scaled, -kind.largest, kind.largest, out=scaled)
                return scaled.astype(kind.dtype.numpy())
            np.rint(scaled, out=scaled)
            if self.zero_point.any():
                self._apply(np.add, scaled, self.zero_point)
            np.clip(scaled, *self.format.limits, out=scaled)
            return scaled.astype(np.int8 if self.format.bits <= 8 else np.int16)

    def decode(self, codes: Array) -> Array:
        """The float32 values of `codes`."""
        values = np.array(codes, np.float32, order="C")
        if self.zero_point.any():
            self._apply(np.subtract, values, self.zero_point)
        with np.errstate(over="ignore"):
            self._apply(np.multiply, values, self.scale)
        return values

    def round_trip(self, values: Array) -> Array:
        """`values` quantized and dequantized, in their own type."""
        with np.errstate(over="ignore"):
            return self.decode(self.encode(values)).astype(values.dtype, copy=False)

    def _apply(self, operation: np.ufunc, values: Array, parameter: Array) -> None:
        """In place. Whole blocks need no copy of their parameter for each value."""
        axis, size = self.axis, self.format.block_size
        if axis is None or size is None or values.shape[axis] % size or not values.size:
            operation(values, self.spread(parameter, values), out=values)
        else:
            blocks = values.reshape(*values.shape[:axis], -1, size, *values.shape[axis + 1 :])
            operation(blocks, np.expand_dims(parameter.astype(np.float32), axis + 1), out=blocks)

    def spread(self, parameter: Array, like: Array) -> Array:
        """A scale or zero point as float32, ready to broadcast against `like`."""
        parameter = parameter.astype(np.float32, copy=False)
        if self.axis is None:
            return parameter.reshape(())
        if self.format.block_size is None:
            return parameter.reshape([-1 if a == self.axis else 1 for a in range(like.ndim)])
        blocks = np.arange(like.shape[self.axis]) // self.format.block_size
        return parameter.take(blocks, self.axis)


def stored_scale(format: Format, exact: Array) -> Array:
    """The float32 scale for an exact one: rounded up to a power of two if the format asks."""
    return np.asarray(np.exp2(np.ceil(np.log2(exact))) if format.pow2 else exact, np.float32)
