"""Keeping signed 8-bit weights from saturating onnxruntime's kernels on x86 without VNNI.

Those kernels add two neighbouring products of a uint8 activation and an int8 weight in 16 bits.
255 × 128 still fits, so no input saturates them if each pair of weights sums to at most 128. The
neighbours are those along the summed axis, which for a convolution runs over height, width and
then channel.
"""

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import is_op
from qanalyze.metrics.figures import Array

PAIR_LIMIT = 128


def is_depthwise(convolution: ir.Node, shape: tuple[int, ...]) -> bool:
    """Whether a Conv has one input and one output per group. That kernel cannot saturate."""
    return shape[1] == 1 and shape[0] == convolution.attributes.get_int("group", 1) > 1


def kernel_order(node: ir.Node, channel: int, rank: int) -> tuple[int, ...]:
    """A weight's axes: that of its output channels, and then the others in the order of summing."""
    if is_op(node, "Conv"):
        return 0, *range(2, rank), 1
    return channel, *(axis for axis in range(rank) if axis != channel)


def pair_peaks(ordered: Array) -> Array:
    """For each output channel, the largest magnitude of a pair's sum."""
    first, second = _pairs(ordered.reshape(len(ordered), -1))
    return np.asarray(np.abs(first + second).max(axis=1, initial=0))


def bound_pairs(ordered: Array) -> None:
    """Bring each pair of integers within the limit, in place. The two share the correction."""
    rows = ordered.reshape(len(ordered), -1).astype(np.int16)
    first, second = _pairs(rows)
    sums = first + second
    if (excess := sums - np.clip(sums, -PAIR_LIMIT, PAIR_LIMIT)).any():
        first -= excess // 2
        second -= excess - excess // 2
        ordered[...] = rows.reshape(ordered.shape)


def partners(node: ir.Node, shape: tuple[int, ...], inputs: int) -> Array:
    """For each of the summed `inputs`, in the weight's own order: the other of its pair, or −1."""
    places = np.arange(inputs)
    if is_op(node, "Conv"):
        places = np.moveaxis(places.reshape(shape[1:]), 0, -1).reshape(-1)
    found = np.full(inputs, -1)
    first, second = _pairs(places[None])
    found[first], found[second] = second, first
    return found


def _pairs(rows: Array) -> tuple[Array, Array]:
    even = rows.shape[1] // 2 * 2
    return rows[:, 0:even:2], rows[:, 1:even:2]
