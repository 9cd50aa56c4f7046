"""Convolutions, matrix products and pooling. A 1-D signal is treated as an image of one row."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qanalyze.tflite.layout import TensorView, channels_last
from qanalyze.tflite.source_node import Converter, SourceNode
from qanalyze.tflite.tensors import (
    INT32,
    LOWEST,
    LiteTensor,
    Quantization,
    apply,
    cut,
    integers,
    pad,
    reshape,
    stored,
    transpose,
)

_SAME, _VALID = 0, 1


def as_image(source: SourceNode) -> tuple[LiteTensor, list[int]]:
    """The first input as [batch, height, width, channels], and the output's shape in that form."""
    rank = source.x.rank
    source.require(rank in (3, 4), f"int8 {source.op} over {rank - 2} dimensions")
    x = source.x.arranged(channels_last(rank)).tensor
    batch, channels, *sizes = source.shape
    shape = [batch, *_in_2d(sizes), channels]
    return reshape(x, [x.shape[0], *_in_2d(x.shape[1:-1]), x.shape[-1]]), shape


def from_image(source: SourceNode, y: LiteTensor) -> TensorView:
    """The reverse of `as_image`, for the output."""
    order = channels_last(len(source.shape))
    return TensorView(reshape(y, [source.shape[axis] for axis in order]), order)


def _in_2d(values: Any, first: int = 1) -> list[int]:
    return [first, *values][-2:]


@dataclass(frozen=True)
class _Window:
    """How a kernel slides along one axis."""

    size: int
    count: int
    """The number of its positions."""
    span: int
    stride: int
    before: int
    """The padding in front."""

    @property
    def after(self) -> int:
        """The padding that its last position reaches into."""
        return max((self.count - 1) * self.stride + self.span - self.size - self.before, 0)

    @property
    def is_same(self) -> bool:
        """Whether LiteRT's SAME padding gives it, which puts an odd element at the end."""
        total = replace(self, before=0).after
        return self.count == math.ceil(self.size / self.stride) and self.before == total // 2


def _windows(source: SourceNode, sizes: Any, counts: Any, kernel: Any) -> list[_Window]:
    """The kernel's windows along the height and the width."""
    strides, dilations = (_in_2d(source.option(key, [1, 1])) for key in ("strides", "dilations"))
    pads, auto = source.option("pads", [0] * 4), source.option("auto_pad", "NOTSET")
    befores, windows = _in_2d(pads[: len(pads) // 2], 0), []
    for axis in (0, 1):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        window = _Window(sizes[axis], counts[axis], span, strides[axis], befores[axis])
        if auto.startswith("SAME") or source.option("output_shape"):
            total = replace(window, before=0).after
            if source.op == "ConvTranspose":
                extra = _in_2d(source.option("output_padding", [0, 0]), 0)[axis]
                total = max((window.count - 1) * window.stride + span + extra - window.size, 0)
            window = replace(window, before=(total + (auto != "SAME_UPPER")) // 2)
        windows.append(window)
    return windows


def _padded(
    x: LiteTensor, windows: list[_Window], code: int | None = None
) -> tuple[LiteTensor, int]:
    """The input and the kind of padding that give these windows."""
    widths = [(window.before, window.after) for window in windows]
    if np.any(widths) and all(window.is_same for window in windows):
        return x, _SAME
    return pad(x, [(0, 0), *widths, (0, 0)], code), _VALID


def _strides(windows: list[_Window]) -> dict[str, Any]:
    return {"strideH": windows[0].stride, "strideW": windows[1].stride}


def _kernel(source: SourceNode) -> LiteTensor:
    """A convolution's weight, with two spatial axes."""
    weight = source.inputs[1].arranged().tensor
    source.require(weight.data is not None, f"int8 {source.op} whose weight is computed")
    shape = (*weight.shape[:2], *_in_2d(weight.shape[2:]))
    return stored(np.reshape(np.asarray(weight.data), shape), weight.quantization, weight.name)


def _bias(source: SourceNode, x: LiteTensor, weight: LiteTensor, channels: int) -> LiteTensor:
    """The node's bias, or zeros if it has none."""
    assert x.quantization is not None
    assert weight.quantization is not None
    scales = np.float32(x.quantization.scale) * np.array(weight.quantization.scales, np.float32)
    quantization = Quantization(tuple(scales.tolist()))
    if len(source.inputs) < 3:
        return stored(np.zeros(channels, INT32), quantization)
    bias = source.inputs[2].tensor
    source.require(bias.data is not None, f"int8 {source.op} whose bias is computed")
    source.require(math.prod(bias.shape[:-1]) == 1, f"{source.op} with a bias for each row")
    codes = np.broadcast_to(np.asarray(bias.data, INT32).ravel(), channels)
    return stored(codes, quantization, bias.name)


def _conv(source: SourceNode) -> TensorView:
    (x, shape), weight = as_image(source), _kernel(source)
    windows = _windows(source, x.shape[1:3], shape[1:3], weight.shape[2:])
    bias, (x, padding) = _bias(source, x, weight, shape[3]), _padded(x, windows)
    height, width = _in_2d(source.option("dilations", [1, 1]))
    options = _strides(windows) | {"dilationHFactor": height, "dilationWFactor": width}
    kernel, axes = "CONV_2D", (0, 2, 3, 1)
    if source.option("group", 1) == x.shape[3] > 1:
        kernel, axes = "DEPTHWISE_CONV_2D", (1, 2, 3, 0)
        options["depthMultiplier"] = shape[3] // x.shape[3]
    inputs = [x, transpose(weight, axes), bias]
    return from_image(source, apply(kernel, inputs, shape, source.like, padding=padding, **options))


def _conv_transpose(source: SourceNode) -> TensorView:
    """LiteRT's kernel has neither groups nor dilation, so zeros in the weight stand for those."""
    (x, shape), weight = as_image(source), _kernel(source)
    windows = _windows(source, shape[1:3], x.shape[1:3], weight.shape[2:])
    groups, (down, across) = source.option("group", 1), _in_2d(source.option("dilations", [1, 1]))
    dense = np.zeros((x.shape[3], shape[3], windows[0].span, windows[1].span), weight.dtype)
    rows, columns = x.shape[3] // groups, shape[3] // groups
    for group, part in enumerate(np.split(np.asarray(weight.data), groups)):
        block = dense[group * rows :, group * columns :]
        block[:rows, :columns, ::down, ::across] = part
    quantization = weight.quantization
    if quantization is not None and len(quantization.scales) > 1:
        quantization = replace(quantization, scales=quantization.scales * groups)
    weight = transpose(stored(dense, quantization, weight.name), (1, 2, 3, 0))
    kept, padding = [range(size) for size in shape], _SAME
    if not all(w.is_same and w.size == w.count * w.stride for w in windows):
        # The whole result is computed, and then ONNX's padding is cut off.
        padding = _VALID
        for axis, window in enumerate(windows, start=1):
            kept[axis] = range(window.before, window.before + window.size)
            shape[axis] = window.before + window.size + window.after
    inputs = [integers(shape), weight, x, _bias(source, x, weight, shape[3])]
    y = apply("TRANSPOSE_CONV", inputs, shape, source.like, padding=padding, **_strides(windows))
    return from_image(source, cut(y, kept))


def _pool(source: SourceNode) -> TensorView:
    source.require(set(source.option("dilations", [1])) == {1}, f"dilated {source.op}")
    (x, shape), kernel = as_image(source), _in_2d(source.option("kernel_shape"))
    windows = _windows(source, x.shape[1:3], shape[1:3], kernel)
    size: dict[str, Any] = {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    if source.op == "MaxPool":
        x, padding = _padded(x, windows, LOWEST)
        y = apply("MAX_POOL_2D", [x], shape, padding=padding, **size, **_strides(windows))
        return from_image(source, y)
    if source.option("count_include_pad", 0):
        # LiteRT never counts its own padding, so the zeros are put in first.
        afters = [window.after for window in windows]
        if not source.option("auto_pad", "").startswith("SAME"):
            pads = source.option("pads", [0] * 4)
            afters = list(map(min, afters, _in_2d(pads[len(pads) // 2 :], 0)))
        x = pad(x, [(0, 0), *zip((w.before for w in windows), afters, strict=True), (0, 0)])
        windows = [replace(w, size=n, before=0) for w, n in zip(windows, x.shape[1:3], strict=True)]
    padded, padding = _padded(x, windows)
    if padded is x:
        y = apply("AVERAGE_POOL_2D", [x], shape, padding=padding, **size, **_strides(windows))
        return from_image(source, y)
    # A window is put at every element, and those that ONNX has are picked from the result.
    kept = [range(length) for length in shape]
    for axis, window in enumerate(windows, start=1):
        first = (window.span - 1) // 2 - window.before
        last = first + (window.count - 1) * window.stride
        source.require(first >= 0 and last < window.size, "AveragePool with so much padding")
        kept[axis] = range(first, last + 1, window.stride)
    y = apply("AVERAGE_POOL_2D", [x], x.shape, padding=_SAME, strideH=1, strideW=1, **size)
    return from_image(source, cut(y, kept))


def _matmul(source: SourceNode) -> TensorView:
    a, b = source.inputs[:2]
    scaled = source.option("alpha", 1) != 1 or (source.option("beta", 1) != 1 and source.inputs[2:])
    source.require(not scaled, "Gemm with alpha or beta")
    source.require(source.like.quantization, f"{source.op} of plain integers")
    a = a.transposed((1, 0)) if source.option("transA", 0) else a
    b = b.transposed((1, 0)) if source.option("transB", 0) else b
    b = b.reshaped((*b.shape, 1)) if b.rank == 1 else b
    is_symmetric = b.tensor.quantization is not None and not b.tensor.quantization.zero_point
    if b.tensor.data is not None and b.rank == 2 and is_symmetric:
        return _fully_connected(source, a.with_last(-1), b.arranged((1, 0)).tensor)
    source.require(len(source.inputs) == 2, "Gemm with a bias and a computed weight")
    rank = max(a.rank, b.rank)
    x, y = (view.with_rank(rank).arranged().tensor for view in (a, b))
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    return TensorView.plain(
        reshape(apply("BATCH_MATMUL", [x, y], shape, source.like), source.shape)
    )


def _fully_connected(source: SourceNode, a: TensorView, weight: LiteTensor) -> TensorView:
    columns, depth = weight.shape
    x, weight = _without_transpose(reshape(a.tensor, (math.prod(a.shape[:-1]), depth)), weight)
    inputs = [x, weight, _bias(source, x, weight, columns)]
    y = apply("FULLY_CONNECTED", inputs, (x.shape[0], columns), source.like)
    return a.holding(reshape(y, (*a.tensor.shape[:-1], columns))).reshaped(source.shape)


def _without_transpose(x: LiteTensor, weight: LiteTensor) -> tuple[LiteTensor, LiteTensor]:
    """Where an image was transposed only to be flattened, reorder the weight's columns instead."""
    moved = x.source.inputs[0].source if x.source and x.source.kernel == "RESHAPE" else None
    if moved is None or moved.kernel != "TRANSPOSE":
        return x, weight
    image, axes = moved.inputs[0], np.asarray(moved.inputs[1].data)
    places = np.arange(math.prod(image.shape)).reshape(image.shape).transpose(axes).reshape(x.shape)
    if not np.array_equal(places, places[0] + x.shape[1] * np.arange(len(places))[:, None]):
        return x, weight
    reordered = np.asarray(weight.data)[:, np.argsort(places[0])]
    return reshape(image, x.shape), stored(reordered, weight.quantization, weight.name)


CONVERTERS: dict[str, Converter] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Gemm": _matmul,
    "MatMul": _matmul,
}
