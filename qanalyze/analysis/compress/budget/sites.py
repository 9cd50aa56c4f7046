"""How each weight multiplies its inputs, and those inputs as the rows of a matrix."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from qanalyze.analysis.compress.weights import Use, Weight
from qanalyze.codecs.matrix import MatrixView
from qanalyze.graph.operators import Role, is_op, role, weight_axes
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class Site:
    """A weight's place in the model."""

    weight: Weight
    view: MatrixView
    uses: tuple[Use, ...] = ()
    """The products whose inputs can be observed. They all see the weight through `view`."""
    is_table: bool = False
    """Its rows are looked up. All are treated alike, as other data will look up other rows."""


def site_of(weight: Weight, observable: Collection[str]) -> Site:
    """Work out a weight's view. `observable` names the tensors that a walk can hand out."""
    shape = weight.array.shape
    for use in weight.uses:
        if role(use.node) is Role.LOOKUP and len(shape) == 2:
            rows_first = weight_axes(use.node, 0, 2)[0] == use.transposed
            return Site(weight, MatrixView(shape, rows_first), is_table=True)
    views = [_view(use, shape) for use in weight.uses]
    view = next(filter(None, views), None)
    if view is None:
        return Site(weight, MatrixView(shape, True, leading=max(len(shape) - 1, 1)))
    if any(other != view for other in views):
        return Site(weight, view)
    return Site(weight, view, tuple(use for use in weight.uses if input_name(use) in observable))


def input_name(use: Use) -> str:
    """The tensor that the weight is multiplied with."""
    return name_of(use.node.inputs[1 - use.position])


def _view(use: Use, shape: tuple[int, ...]) -> MatrixView | None:
    node, position = use.node, use.position
    groups = node.attributes.get_int("group", 1)
    if is_op(node, "Conv") and position == 1:
        return MatrixView(shape, True, groups=groups)
    if is_op(node, "ConvTranspose") and position == 1 and groups == 1:
        return MatrixView(shape, False)
    if role(node) is Role.PRODUCT and position < 2 and len(shape) == 2:
        return MatrixView(shape, weight_axes(node, position, 2)[0] == use.transposed)
    if role(node) is Role.RECURRENT and position == 1:
        return MatrixView(shape, True, leading=2)
    return None


def input_rows(
    use: Use, view: MatrixView, x: Array, keep: Array | None, most: int, rng: np.random.Generator
) -> Array:
    """float32 [groups, rows, inputs]: at most `most` of the vectors that the weight multiplies.

    `keep` is False at padding.
    """
    node = use.node
    if is_op(node, "Conv"):
        vectors, places, keep = _patches(node, view.shape[2:], x), x.ndim - 1, None
    else:
        if is_op(node, "ConvTranspose"):
            axis = 1
        elif role(node) is Role.PRODUCT:
            axis = weight_axes(node, 1 - use.position, x.ndim)[1] or 0
        else:
            axis = -1
        vectors, places = np.moveaxis(x, axis, -1)[None], x.ndim
        keep = None if keep is None else np.asarray(keep.any(axis=axis))
    lengths = vectors.shape[:places]
    chosen = np.arange(math.prod(lengths)) if keep is None else np.flatnonzero(keep)
    if chosen.size > most:
        chosen = np.sort(rng.choice(chosen, most, replace=False))
    groups, inputs, _ = view.sizes
    rows = vectors[np.unravel_index(chosen, lengths)].reshape(chosen.size, groups, inputs)
    return np.ascontiguousarray(rows.transpose(1, 0, 2), np.float32)


def _patches(node: ir.Node, kernel: tuple[int, ...], x: Array) -> Array:
    """A view of what a convolution sees, as [batch, *positions, channels, *kernel]."""
    rank = len(kernel)
    strides = node.attributes.get_ints("strides") or [1] * rank
    dilations = node.attributes.get_ints("dilations") or [1] * rank
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    pads = list(node.attributes.get_ints("pads") or [0] * 2 * rank)
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    for axis in range(rank) if mode.startswith("SAME") else ():
        length, stride = x.shape[2 + axis], strides[axis]
        total = max((-(-length // stride) - 1) * stride + spans[axis] - length, 0)
        pads[axis] = (total + (mode == "SAME_LOWER")) // 2
        pads[rank + axis] = total - pads[axis]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    steps = (slice(None, None, step) for step in (1, 1, *strides, *dilations))
    return np.moveaxis(windows[tuple(steps)], 1, 1 + rank)
