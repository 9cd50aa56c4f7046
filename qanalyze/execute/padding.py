"""Cutting trailing padding off a batch, and telling whether a model allows that.

Comparing one batch with and without its padding finds most models that read it. The rules here
cover the operators for which one batch proves nothing, such as a maximum over all positions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.data import Batch
from qanalyze.execute.frame import Frame
from qanalyze.execute.layout import Mark
from qanalyze.execute.observer import REFERENCE, Key
from qanalyze.graph.dependence import is_random
from qanalyze.graph.operators import Role, is_op, role
from qanalyze.graph.traverse import all_nodes, input_at, name_of, reads, subgraphs
from qanalyze.graph.weights import constant

_LENGTH_STEP = 8
"""Lengths stay multiples of this, so that vector kernels add in the same order."""
_SUMS_OR_MEASURES = ("Shape", "Size", "MatMul", "Gemm", "Einsum", "ReduceSum", "ReduceMean")
_READS_NEIGHBOURS = (Role.CONVOLUTION, Role.POOL, Role.RECURRENT)


def trimmed_length(frame: Frame) -> int | None:
    """The length to which a batch can be cut, or None if it cannot be shortened.

    One padded token is kept, because calibration looks for the large negative value that a mask
    puts at padded positions. A sample with no real token attends to all its padding, so its batch
    keeps the full length.
    """
    if frame.real is None or not frame.real.size or not frame.real.any(axis=1).all():
        return None
    tokens = int(np.flatnonzero(frame.real.any(axis=0))[-1]) + 1
    length = (tokens // _LENGTH_STEP + 1) * _LENGTH_STEP
    return length if length < frame.real.shape[1] else None


def trimmed(frame: Frame, length: int | None) -> Batch:
    """The frame's batch, with each input that is shaped like the mask cut to `length` tokens."""
    if length is None or frame.real is None:
        return frame.batch
    feed = {
        name: np.ascontiguousarray(array[:, :length])
        if getattr(array, "shape", ())[:2] == frame.real.shape
        else array
        for name, array in frame.batch.feed.items()
    }
    return replace(frame.batch, feed=feed)


def padded(array: Any, like: Any, length: int | None) -> Any:
    """An output of a trimmed batch, filled up with zeros to the shape of `like` if that fits."""
    if length is None or not all(isinstance(side, np.ndarray) for side in (array, like)):
        return array
    sizes = list(zip(array.shape, like.shape, strict=False))
    fits = all(short == whole or short == length < whole for short, whole in sizes)
    if array.shape == like.shape or array.ndim != like.ndim or not fits:
        return array
    return np.pad(array, [(0, whole - short) for short, whole in sizes])


def can_ignore_padding(model: ir.Model) -> bool:
    """False if a graph draws random numbers, or takes a range or a maximum at run time."""
    return not any(
        "DynamicQuantize" in node.op_type
        or is_op(node, "ReduceMax", "ReduceMin")
        or is_random(node)
        for node in all_nodes(model.graph)
    )


def treats_tokens_alike(nodes: Iterable[ir.Node], frame: Frame) -> bool:
    """Whether tokens are combined only by sums, such as those of a MatMul.

    If padding affects a sum, it does so in every batch, so checking one batch is enough.
    """
    length = 0 if frame.real is None else frame.real.shape[1]

    def token_marks(values: Iterable[ir.Value | None]) -> list[Mark]:
        layouts = (frame.layouts.get(name_of(value)) for value in values)
        return [mark for layout in layouts if layout for mark in layout.marks if mark.token]

    for layout in frame.layouts.values():
        for mark in (mark for mark in layout.marks if mark.token):
            mixed_channels = mark.axis == layout.channel and layout.shape[mark.axis] != length
            if (mark.start, mark.size) != (0, length) or mixed_channels:
                return False
    for node in nodes:
        if name_of(node.outputs[0]) not in frame.layouts or not token_marks(reads(node)):
            continue
        if role(node) in _READS_NEIGHBOURS or subgraphs(node):
            return False
        if not (token_marks(node.outputs) or is_op(node, *_SUMS_OR_MEASURES) or _takes_first(node)):
            return False
    return True


def real_checksums(keys: Sequence[Key], values: Sequence[Any], frame: Frame) -> list[Any] | None:
    """For each value, the count and the summed bits of its elements that are not padding."""
    found, tensor = [], ""
    for (graph, name), value in zip(keys, values, strict=True):
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            return None
        tensor = name if graph == REFERENCE else tensor
        real = frame.region(tensor, value.shape).select(value)
        bits = real.view(f"u{real.itemsize}")
        found.append((real.size, bits.sum(dtype=np.promote_types(bits.dtype, np.uint32))))
    return found


def _takes_first(node: ir.Node) -> bool:
    """Whether it picks token 0, as a classifier's head does."""
    index = constant(input_at(node, 1)) if is_op(node, "Gather") else None
    return index is not None and not index.any()
