"""The nodes that decode a coded tensor. onnxruntime folds them when it loads the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.coded import Codebook, Coded
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.packed.planes import Joining

PREFIX = "qz:"
"""Starts the name of every value that only decoding uses."""
DENSE_OPSET = 7
SPARSE_OPSET = 11
"""For CumSum, GatherElements and ScatterND. It also has Range and Mod."""
PART_ELEMENTS = 1 << 27
"""onnxruntime does not fold a tensor over 1 GiB, so larger ones are decoded in parts."""

_SLICE_INPUTS_OPSET = 10
_FIELD_BYTES = 2  # protobuf's tag and the first byte of a length


def opset_needed(coded: Coded) -> int:
    """The oldest opset that can decode `coded`."""
    return SPARSE_OPSET if coded.sparse or coded.outliers else DENSE_OPSET


class Decoder:
    """Collects the nodes and initializers for any number of tensors, sharing what it can."""

    def __init__(self, opset: int, fresh: Callable[[str], str] = str) -> None:
        self._opset, self._fresh = opset, fresh
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self.unshared_bytes = 0
        """Bytes in the file so far, without the look-up tables that tensors share."""
        self._shared: dict[tuple[Any, ...], ir.Value] = {}

    def decode(self, coded: Coded) -> ir.Value:
        """Add what decodes `coded`, in the order of `Coded.decode`, and return the result."""
        table = self._table(coded.table, Joining.of(coded).radix)
        if coded.groups is None:
            parts = list(self._parts(coded, table))
            values = parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=0)
        else:
            values = self._grouped(coded, table, coded.groups)
        values = self._reshape(values, coded.shape)
        for scale in coded.scales:
            values = self._op("Mul", values, self._floats(scale))
        if coded.outliers:
            values = self._with_outliers(values, coded)
        return values if coded.dtype == np.float32 else self._cast(values, coded.dtype)

    def _table(self, table: Codebook, radix: int) -> ir.Value:
        stored = np.pad(table.stored, [(0, 0), (0, radix - table.stored.shape[1])])
        levels = self._floats(stored[0] if len(stored) == 1 else stored)
        if stored.dtype == np.uint8:
            levels = self._op("Add", levels, self._store(np.float32(table.offset)))
            levels = self._op("Mul", levels, self._store(np.float32(table.scale)))
        return levels

    def _parts(self, coded: Coded, table: ir.Value) -> Iterator[ir.Value]:
        """Runs of the looked-up values: flat, unless one run is the whole tensor."""
        joining = Joining.of(coded)
        if joining.digits > 1:
            table = self._op("Gather", table, self._digits(joining.radix, joining.digits))
        used = 0
        for start in range(0, coded.size, PART_ELEMENTS):
            size = min(PART_ELEMENTS, coded.size - start)
            flags = None if coded.flags is None else coded.flags[start : start + size]
            count = size if flags is None else int(np.count_nonzero(flags))
            codes = self._codes(joining, coded.indices[used : used + count])
            used += count
            values, padded = self._op("Gather", table, codes), joining.padded(count)
            if flags is not None:
                values, padded = self._spread(values, flags, coded.special), Joining(2).padded(size)
            elif padded != coded.size or size != coded.size:
                values = self._reshape(values, [-1])
            yield values if padded == size else self._first(values, size)

    def _grouped(self, coded: Coded, tables: ir.Value, groups: Array) -> ir.Value:
        """Each group's codes are moved up to its own part of one long table."""
        joining = Joining.of(coded)
        digits = self._digits(joining.radix, joining.digits)
        table = self._reshape(self._op("Gather", tables, digits, axis=-1), [-1, joining.digits])
        rows = self._small(np.int32(_square_side(joining.radix**joining.digits) ** 2))
        offsets = self._op("Mul", self._cast(self._store(groups[:, None]), np.int32), rows)
        codes = self._reshape(self._codes(joining, coded.indices), [groups.size, -1])
        return self._op("Gather", table, self._op("Add", codes, offsets))

    def _codes(self, joining: Joining, indices: Array) -> ir.Value:
        codes = None
        for width, shift, plane in joining.planes(indices):
            part = self._cast(self._store(plane), np.int32)
            if width < 8:
                part = self._op("Gather", self._plane_table(width, shift), part)
            codes = part if codes is None else self._op("Add", codes, part)
        assert codes is not None
        return codes

    def _spread(self, values: ir.Value, flags: Array, special: float) -> ir.Value:
        """Counting the set flags gives each element its place in [special, *values]."""
        bits = self._op("Gather", self._digits(2, 8), self._codes(Joining(2), flags))
        bits = self._reshape(bits, [-1])
        places = self._op("Mul", self._op("CumSum", bits, self._small(np.int32(0))), bits)
        first = self._store(np.array([special], np.float32))
        source = self._op("Concat", first, self._reshape(values, [-1]), axis=0)
        return self._op("GatherElements", source, places)

    def _with_outliers(self, values: ir.Value, coded: Coded) -> ir.Value:
        gaps = np.diff(np.asarray(coded.outlier_positions), prepend=0)[:, None]
        stored = self._store(gaps.astype(np.min_scalar_type(gaps.max())))
        flat = self._op("CumSum", self._cast(stored, np.int64), self._small(np.int32(0)))
        strides = [math.prod(coded.shape[axis + 1 :]) for axis in range(len(coded.shape))]
        places = self._op("Div", flat, self._small(np.array(strides, np.int64)))
        places = self._op("Mod", places, self._small(np.array(coded.shape, np.int64)))
        return self._op("ScatterND", values, places, self._floats(np.asarray(coded.outlier_values)))

    def _digits(self, radix: int, count: int) -> ir.Value:
        """int32 [radix**count or a few more, count]: the digits of every code."""

        def make() -> ir.Value:
            codes = self._reshape(self._count(_square_side(radix**count)), [-1, 1])
            powers = self._small((radix ** np.arange(count)).astype(np.int32))
            upper, base = self._op("Div", codes, powers), self._small(np.int32(radix))
            if self._opset >= SPARSE_OPSET:
                return self._op("Mod", upper, base)
            return self._op("Sub", upper, self._op("Mul", self._op("Div", upper, base), base))

        return self._shared_table(("digits", radix, count), make)

    def _count(self, side: int) -> ir.Value:
        """The int32 numbers below side². Old opsets have no Range, and add rows to columns."""
        if self._opset >= SPARSE_OPSET:
            return self._op("Range", *(self._small(np.int32(n)) for n in (0, side**2, 1)))
        low = self._cast(self._store(np.arange(side, dtype=np.uint8)), np.int32)
        high = self._op("Mul", self._reshape(low, [-1, 1]), self._small(np.int32(side)))
        return self._op("Add", high, low)

    def _plane_table(self, width: int, shift: int) -> ir.Value:
        """For each byte of a plane, what it adds to each of its codes."""

        def make() -> ir.Value:
            digits = self._digits(2**width, 8 // width)
            moved = self._op("Mul", digits, self._small(np.int32(1 << shift)))
            return self._reshape(moved, [256] + [2] * (4 - width.bit_length()))

        return self._shared_table(("plane", width, shift), make)

    def _shared_table(self, key: tuple[Any, ...], make: Callable[[], ir.Value]) -> ir.Value:
        """A look-up table that is made once, and counts towards no tensor's bytes."""
        if key not in self._shared:
            before = self.unshared_bytes
            self._shared[key] = make()
            self.unshared_bytes = before
        return self._shared[key]

    def _first(self, flat: ir.Value, count: int) -> ir.Value:
        if self._opset < _SLICE_INPUTS_OPSET:
            return self._op("Slice", flat, starts=[0], ends=[count])
        start, end = (self._small(np.array([at], np.int64)) for at in (0, count))
        return self._op("Slice", flat, start, end)

    def _reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self._op("Reshape", value, self._small(np.array(shape, np.int64)))

    def _floats(self, array: Array) -> ir.Value:
        stored = self._store(array)
        return stored if array.dtype == np.float32 else self._cast(stored, np.float32)

    def _cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        return self._op("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def _small(self, array: Any) -> ir.Value:
        """A constant that is stored once, however many nodes read it."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = self._store(array)
        return self._shared[key]

    def _store(self, array: Any) -> ir.Value:
        name = self._name()
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        self.initializers.append(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        self.unshared_bytes += stored_bytes(name, tensor.shape.numpy(), tensor.nbytes)
        return self.initializers[-1]

    def _op(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=self._name())], name="")
        self.nodes.append(node)
        self.unshared_bytes += ir.serde.serialize_node(node).ByteSize() + _FIELD_BYTES
        return node.outputs[0]

    def _name(self) -> str:
        return self._fresh(f"{PREFIX}{len(self.nodes) + len(self.initializers):x}")


def stored_bytes(name: str, shape: Sequence[int], nbytes: int) -> int:
    """The bytes that an initializer takes in a model file."""
    dims = sum(1 + _varint_bytes(size) for size in shape)
    inner = dims + _FIELD_BYTES + _framed(len(name.encode())) + _framed(nbytes)
    return _framed(inner)


def _framed(length: int) -> int:
    return 1 + _varint_bytes(length) + length


def _varint_bytes(number: int) -> int:
    return max(-(-number.bit_length() // 7), 1)


def _square_side(count: int) -> int:
    return math.isqrt(count - 1) + 1
