"""The nodes that decode a whole tensor. onnxruntime folds them when it loads the model."""

import math
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.coded import Coded
from qanalyze.codecs.trellis import SUBSETS
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.packed import lookups
from qanalyze.rewrite.packed.nodes import SPARSE_OPSET, NodeWriter
from qanalyze.rewrite.packed.planes import Joining, path_plane
from qanalyze.rewrite.packed.staging import behind_gate

DENSE_OPSET = 7
PART_ELEMENTS = 1 << 27
"""onnxruntime does not fold a tensor over 1 GiB, so larger ones are decoded in parts."""


def opset_needed(coded: Coded) -> int:
    """The oldest opset that can decode `coded`."""
    return SPARSE_OPSET if coded.sparse or coded.outliers or coded.trellis else DENSE_OPSET


class Decoder:
    """Writes what decodes one tensor."""

    def __init__(self, writer: NodeWriter, coded: Coded, gate: ir.Value | None = None) -> None:
        """`gate`, from `staging.py`, holds the decoding back until the tensor's stage."""
        self._writer, self._coded, self._gate = writer, coded, gate
        self._op, self._joining = writer.op, Joining.of(coded)

    def decode(self) -> ir.Value:
        """Add the nodes, in the order of `Coded.decode`, and return their result."""
        writer, coded = self._writer, self._coded
        table = lookups.levels(writer, coded)
        if coded.trellis:
            values = self._along_trellis(table, *coded.trellis)
        else:
            parts = list(self._parts(table))
            values = parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=0)
            values = writer.reshape(values, coded.shape)
        for scale in coded.scales:
            values = self._op("Mul", values, writer.floats(scale))
        if coded.outliers:
            values = self._with_outliers(values)
        return values if coded.dtype == np.float32 else writer.cast(values, coded.dtype)

    def _parts(self, table: ir.Value) -> Iterator[ir.Value]:
        """Yield the looked-up values in parts, which are flat unless there is only one."""
        writer, coded, joining = self._writer, self._coded, self._joining
        if joining.digits > 1:
            table = self._op("Gather", table, self._digits())
        used = 0
        for start in range(0, coded.size, PART_ELEMENTS):
            size = min(PART_ELEMENTS, coded.size - start)
            flags = None if coded.flags is None else coded.flags[start : start + size]
            count = size if flags is None else int(np.count_nonzero(flags))
            codes = self._codes(joining, coded.indices[used : used + count])
            used += count
            values, padded = self._op("Gather", table, codes), joining.padded(count)
            if flags is not None:
                values, padded = self._spread(values, flags), Joining(2).padded(size)
            elif padded != coded.size or size != coded.size:
                values = writer.reshape(values, [-1])
            yield values if padded == size else writer.first(values, size)

    def _along_trellis(self, table: ir.Value, before: int, length: int, after: int) -> ir.Value:
        """Decode a trellis: an index is four times a stored digit, plus the path bits' subset."""
        writer, coded, joining = self._writer, self._coded, self._joining
        parts = []
        if joining.radix > 1:
            codes = self._codes(joining, coded.indices // SUBSETS)
            upper = self._op("Gather", self._digits(SUBSETS), codes)
            if joining.padded(coded.size) != coded.size:
                upper = writer.first(writer.reshape(upper, [-1]), coded.size)
            parts.append(upper)
        path = self._plane(path_plane(coded))
        earlier = self._op("Pad", path, writer.sizes(0, 1, 0, 0, -1, 0))
        pairs = self._op("Add", self._op("Gather", lookups.states(writer), earlier), path)
        lower = self._op("Gather", lookups.subsets(writer), pairs)
        if after > 1:
            lower = self._op("Transpose", lower, perm=[0, 1, 3, 2])
        if length % 8:
            lower = writer.first(writer.reshape(lower, [before, -1, after]), length, 1)
        shaped = [writer.reshape(part, coded.shape) for part in (*parts, lower)]
        return self._op("Gather", table, reduce(partial(self._op, "Add"), shaped))

    def _digits(self, factor: int = 1) -> ir.Value:
        return lookups.digits(self._writer, self._joining.radix, self._joining.digits, factor)

    def _codes(self, joining: Joining, indices: Array) -> ir.Value:
        parts = []
        for width, shift, plane in joining.planes(indices):
            parts.append(self._plane(plane))
            if width < 8:
                fields = lookups.plane_fields(self._writer, width, shift)
                parts[-1] = self._op("Gather", fields, parts[-1])
        return reduce(partial(self._op, "Add"), parts)

    def _plane(self, plane: Array) -> ir.Value:
        stored = self._writer.store(plane)
        if self._gate is not None:
            stored = behind_gate(self._writer, stored, self._gate)
        return self._writer.cast(stored, np.int32)

    def _spread(self, values: ir.Value, flags: Array) -> ir.Value:
        """Expand a sparse tensor. A running count of `flags` indexes [special, *values]."""
        writer = self._writer
        bits = self._op("Gather", lookups.digits(writer, 2, 8), self._codes(Joining(2), flags))
        bits = writer.reshape(bits, [-1])
        places = self._op("Mul", self._op("CumSum", bits, writer.number(0)), bits)
        first = writer.store(np.array([self._coded.special], np.float32))
        source = self._op("Concat", first, writer.reshape(values, [-1]), axis=0)
        return self._op("GatherElements", source, places)

    def _with_outliers(self, values: ir.Value) -> ir.Value:
        writer, coded = self._writer, self._coded
        gaps = np.diff(np.asarray(coded.outlier_positions), prepend=0)[:, None]
        stored = writer.store(gaps.astype(np.min_scalar_type(gaps.max())))
        flat = self._op("CumSum", writer.cast(stored, np.int64), writer.number(0))
        strides = [math.prod(coded.shape[axis + 1 :]) for axis in range(len(coded.shape))]
        places = self._op("Div", flat, writer.sizes(*strides))
        places = self._op("Mod", places, writer.sizes(*coded.shape))
        return self._op(
            "ScatterND", values, places, writer.floats(np.asarray(coded.outlier_values))
        )
