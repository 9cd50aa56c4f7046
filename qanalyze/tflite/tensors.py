"""LiteRT's tensors and operations. Each tensor knows what computes it, so they form a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.metrics.figures import Array

Shape = tuple[int, ...]
INT8, INT32, BOOL = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.bool_)
LOWEST, HIGHEST = -128, 127


class UnsupportedError(Exception):
    """LiteRT cannot compute a node in integers. The message says what it lacks."""


@dataclass(frozen=True)
class Quantization:
    """A real value is (integer − zero point) × scale. Several scales run along `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0

    @property
    def scale(self) -> float:
        """The one scale of an activation."""
        if len(self.scales) > 1:
            raise UnsupportedError("LiteRT allows a scale for each channel only in a weight")
        return self.scales[0]

    def encode(self, values: Any) -> Array:
        """Real values as int8, rounded as QuantizeLinear does."""
        with np.errstate(over="ignore"):
            steps = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        return np.asarray(np.clip(steps + self.zero_point, LOWEST, HIGHEST), INT8)


@dataclass(eq=False)
class LiteTensor:
    """An input, a constant with its `data`, or the result of its `source`."""

    shape: Shape
    dtype: np.dtype[Any]
    quantization: Quantization | None = None
    data: Array | None = None
    source: "LiteOperation | None" = None
    name: str = ""
    copies: dict[Any, "LiteTensor"] = field(default_factory=dict)
    """Its reshaped, transposed and requantized forms, so that each is computed only once."""


@dataclass(eq=False)
class LiteOperation:
    """One of LiteRT's builtin operators, with the fields of its options."""

    kernel: str
    inputs: Sequence[LiteTensor]
    options: dict[str, Any]
    outputs: list[LiteTensor] = field(default_factory=list)
    node: ir.Node | None = None
    """The ONNX node that it was made for."""

    def output(self, shape: Sequence[int], like: LiteTensor) -> LiteTensor:
        """Add a result, of the type and the quantization of `like`."""
        self.outputs.append(LiteTensor(tuple(shape), like.dtype, like.quantization, source=self))
        return self.outputs[-1]


def apply(
    kernel: str,
    inputs: Sequence[LiteTensor],
    shape: Sequence[int],
    like: LiteTensor | None = None,
    **options: Any,
) -> LiteTensor:
    """The result of an operator. It is stored as `like` is, or else as the first input."""
    return LiteOperation(kernel, inputs, options).output(shape, like or inputs[0])


def stored(data: Array, quantization: Quantization | None = None, name: str = "") -> LiteTensor:
    """A constant."""
    return LiteTensor(data.shape, data.dtype, quantization, data, name=name)


def integers(values: Any) -> LiteTensor:
    """A constant that holds an operator's axes, sizes or indices."""
    return stored(np.asarray(values, INT32))


def scalar(value: float) -> LiteTensor:
    """A constant that int8 holds exactly."""
    code = np.array([np.sign(value) * HIGHEST], INT8)
    return stored(code, Quantization((abs(value) / HIGHEST or 1.0,)))


def reshape(x: LiteTensor, shape: Sequence[int]) -> LiteTensor:
    """The same elements in another shape. Reshapes in a row become one."""
    shape = tuple(shape)
    if x.shape != shape and x.source is not None and x.source.kernel == "RESHAPE":
        x = x.source.inputs[0]
    if x.shape == shape:
        return x
    if x.data is not None:
        if x.quantization is not None and len(x.quantization.scales) > 1:
            raise UnsupportedError("LiteRT cannot reshape a weight with a scale for each channel")
        return stored(x.data.reshape(shape), x.quantization, x.name)
    return x.copies.setdefault(("shape", shape), apply("RESHAPE", [x, integers(shape)], shape))


def transpose(x: LiteTensor, axes: Sequence[int]) -> LiteTensor:
    """Like numpy's. Moving only axes of length 1 is a reshape, and a constant is folded."""
    if list(axes) == sorted(axes):
        return x
    if x.data is not None:
        moved = x.quantization and replace(x.quantization, axis=axes.index(x.quantization.axis))
        return stored(x.data.transpose(axes), moved, x.name)
    shape, long = [x.shape[axis] for axis in axes], [axis for axis in axes if x.shape[axis] != 1]
    if long == sorted(long):
        return reshape(x, shape)
    if len(axes) > 4 and len(long) < len(axes):  # small devices have at most four or five axes
        squeezed = reshape(x, [size for size in x.shape if size != 1])
        return reshape(transpose(squeezed, [sorted(long).index(axis) for axis in long]), shape)
    return x.copies.setdefault(("axes", *axes), apply("TRANSPOSE", [x, integers(axes)], shape))


def requantize(x: LiteTensor, wanted: Quantization | None) -> LiteTensor:
    """The same real values with another scale and zero point."""
    if wanted is None or x.quantization is None or (x.quantization, x.dtype) == (wanted, INT8):
        return x
    if x.data is not None:
        values = (x.data.astype(np.float32) - x.quantization.zero_point) * x.quantization.scale
        return stored(wanted.encode(values), wanted, x.name)
    return x.copies.setdefault(
        wanted, apply("QUANTIZE", [x], x.shape, LiteTensor((), INT8, wanted))
    )


def cut(x: LiteTensor, ranges: Sequence[range]) -> LiteTensor:
    """The elements at these positions of each axis."""
    shape = tuple(map(len, ranges))
    if all(list(kept) == list(range(size)) for kept, size in zip(ranges, x.shape, strict=True)):
        return x
    if len(shape) > 4 and 1 in x.shape:
        long = [axis for axis, size in enumerate(x.shape) if size != 1]
        squeezed = reshape(x, [x.shape[axis] for axis in long])
        return reshape(cut(squeezed, [ranges[axis] for axis in long]), shape)
    # A backward range that includes the first element has no end that an index could name.
    open_ends = sum((kept.stop < 0) << axis for axis, kept in enumerate(ranges))
    limits = zip(*((kept.start, kept.stop, kept.step) for kept in ranges), strict=True)
    return apply("STRIDED_SLICE", [x, *map(integers, limits)], shape, endMask=open_ends)


def pad(x: LiteTensor, widths: Sequence[Sequence[int]], code: int | None = None) -> LiteTensor:
    """Pad each axis before and after, with an integer or else with a real zero."""
    if not np.any(widths):
        return x
    shape = [size + sum(width) for size, width in zip(x.shape, widths, strict=True)]
    if code is None or code == (x.quantization.zero_point if x.quantization else 0):
        return apply("PAD", [x, integers(widths)], shape)
    filler = stored(np.array([code], x.dtype), x.quantization)
    return apply("PADV2", [x, integers(widths), filler], shape)


def take(x: LiteTensor, indices: Sequence[int] | Array, axis: int) -> LiteTensor:
    """The elements at these positions of one axis."""
    first, step = int(indices[0]), int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if step > 0 and list(indices) == list(even := range(first, int(indices[-1]) + 1, step)):
        return cut(x, [even if at == axis else range(size) for at, size in enumerate(x.shape)])
    shape = [len(indices) if at == axis else size for at, size in enumerate(x.shape)]
    return apply("GATHER", [x, integers(indices)], shape, axis=axis)
