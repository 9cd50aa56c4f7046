"""The operators that move, repeat or drop elements, and change none."""

import numpy as np

from qanalyze.tflite.arithmetic import aligned
from qanalyze.tflite.layers import as_image, from_image
from qanalyze.tflite.layout import TensorView
from qanalyze.tflite.source_node import Converter, SourceNode
from qanalyze.tflite.tensors import (
    LiteTensor,
    apply,
    cut,
    integers,
    pad,
    requantize,
    reshape,
    take,
    transpose,
)

_MOST_JOINED = 10
"""TFLite Micro's CONCATENATION takes no more inputs."""


def _reshape(source: SourceNode) -> TensorView:
    return source.x.reshaped(source.shape)


def _transpose(source: SourceNode) -> TensorView:
    return source.x.transposed(list(source.option("perm", reversed(range(source.x.rank)))))


def _concat(source: SourceNode) -> TensorView:
    views = aligned([view for view in source.inputs if 0 not in view.shape], len(source.shape))
    tensors = [requantize(view.tensor, source.like.quantization) for view in views]
    return views[0].holding(_joined(tensors, views[0].position(source.option("axis"))))


def _joined(tensors: list[LiteTensor], axis: int) -> LiteTensor:
    if len(tensors) == 1:
        return tensors[0]
    if len(tensors) > _MOST_JOINED:
        starts = range(0, len(tensors), _MOST_JOINED)
        return _joined([_joined(tensors[at : at + _MOST_JOINED], axis) for at in starts], axis)
    shape = list(tensors[0].shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return apply("CONCATENATION", tensors, shape, axis=axis)


def _slice(source: SourceNode) -> TensorView:
    x, starts = source.x, source.option("starts")
    axes, steps = (
        source.option("axes", range(len(starts))),
        source.option("steps", [1] * len(starts)),
    )
    kept = [range(size) for size in x.shape]
    for axis, start, end, step in zip(axes, starts, source.option("ends"), steps, strict=True):
        start = max(start, -x.shape[axis])
        kept[axis] = kept[axis][start:end:step]
    return x.holding(cut(x.tensor, x.in_order(kept)))


def _split(source: SourceNode) -> list[TensorView]:
    x, axis, start, parts = source.x, source.option("axis", 0), 0, []
    for output in source.node.outputs:
        size = source.known.shapes[output][axis]
        parts.append(x.holding(take(x.tensor, range(start, start + size), x.position(axis))))
        start += size
    return parts


def _gather(source: SourceNode) -> TensorView:
    x, indices = source.inputs
    axis = source.option("axis", 0) % x.rank
    if indices.tensor.data is not None:
        positions = indices.tensor.data.ravel() % x.shape[axis]
        return x.holding(take(x.tensor, positions, x.position(axis))).reshaped(source.shape)
    inputs = [x.arranged().tensor, indices.arranged().tensor]
    return TensorView.plain(apply("GATHER", inputs, source.shape, axis=axis))


def _gather_nd(source: SourceNode) -> TensorView:
    source.require(not source.option("batch_dims", 0), "GatherND with batch_dims")
    x, indices = (view.arranged().tensor for view in source.inputs)
    if indices.data is not None:
        indices = integers(indices.data % x.shape[: indices.shape[-1]])
    return TensorView.plain(apply("GATHER_ND", [x, indices], source.shape))


def _repeat(source: SourceNode) -> TensorView:
    x = source.x.with_rank(len(source.shape))
    if x.shape == source.shape:
        return x
    shape = x.in_order(source.shape)
    return x.holding(apply("TILE", [x.tensor, integers(np.divide(shape, x.tensor.shape))], shape))


def _pad(source: SourceNode) -> TensorView:
    x, mode = source.x, source.option("mode", "constant")
    given = np.zeros((x.rank, 2), int)
    given[list(source.option("axes", range(x.rank)))] = np.reshape(source.option("pads"), (2, -1)).T
    given = given[list(x.order)]
    widths, dropped = np.maximum(given, 0).tolist(), np.maximum(-given, 0).tolist()
    y = cut(x.tensor, [range(a, n - b) for (a, b), n in zip(dropped, x.tensor.shape, strict=True)])
    if mode == "constant":
        value = np.asarray(source.option("constant_value", source.option("value", 0))).item()
        y = requantize(y, source.like.quantization)
        code = value if y.quantization is None else y.quantization.encode(value).item()
        return x.holding(pad(y, widths, code))
    if mode == "reflect" and (np.max(widths, axis=1) < y.shape).all():
        return x.holding(apply("MIRROR_PAD", [y, integers(widths)], x.in_order(source.shape)))
    for axis, width in enumerate(widths):
        y = take(y, np.pad(np.arange(y.shape[axis]), width, mode), axis)
    return x.holding(y)


def _blocks(source: SourceNode) -> TensorView:
    (x, shape), size = as_image(source), source.option("blocksize")
    if source.option("mode") == "CRD":
        # LiteRT wants each block's position first, and then the channel.
        apart = reshape(x, (x.shape[0], x.shape[1] * x.shape[2], shape[3], size * size))
        x = reshape(transpose(apart, (0, 1, 3, 2)), x.shape)
    kernel = "DEPTH_TO_SPACE" if source.op == "DepthToSpace" else "SPACE_TO_DEPTH"
    return from_image(source, apply(kernel, [x], shape, blockSize=size))


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), _reshape),
    **dict.fromkeys(("Tile", "Expand"), _repeat),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Pad": _pad,
}
