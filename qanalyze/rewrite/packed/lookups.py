"""The look-up tables of decoders. The graph builds them, so the file does not hold them."""

import math

import numpy as np
import onnx_ir as ir

from qanalyze.codecs.coded import Coded
from qanalyze.codecs.trellis import STATES, SUBSET_OF, SUBSETS
from qanalyze.rewrite.packed.nodes import SPARSE_OPSET, NodeWriter
from qanalyze.rewrite.packed.planes import Joining

_PATH_PAIRS = STATES * 256
"""The number of combinations of a byte of path bits and the state before it."""


def levels(writer: NodeWriter, coded: Coded) -> ir.Value:
    """The float32 table, with as many levels as the indices can name."""
    table, count = coded.table, Joining.of(coded).radix * (SUBSETS if coded.trellis else 1)
    (stored,) = table.stored
    values = writer.floats(np.pad(stored, (0, count - stored.size)))
    if stored.dtype == np.uint8:
        values = writer.op("Add", values, writer.store(np.float32(table.offset)))
        values = writer.op("Mul", values, writer.store(np.float32(table.scale)))
    return values


def digits(writer: NodeWriter, radix: int, count: int, factor: int = 1) -> ir.Value:
    """int32 [codes, count]: the digits of every code, times `factor`."""

    def make() -> ir.Value:
        if factor > 1:
            return writer.op("Mul", digits(writer, radix, count), writer.number(factor))
        side = math.isqrt(radix**count - 1) + 1  # the codes are padded to the next square
        codes = writer.reshape(_numbers(writer, side), [-1, 1])
        powers = writer.small((radix ** np.arange(count)).astype(np.int32))
        upper, base = writer.op("Div", codes, powers), writer.number(radix)
        if writer.opset >= SPARSE_OPSET:
            return writer.op("Mod", upper, base)
        return writer.op("Sub", upper, writer.op("Mul", writer.op("Div", upper, base), base))

    return writer.shared(("digits", radix, count, factor), make)


def plane_fields(writer: NodeWriter, width: int, shift: int) -> ir.Value:
    """For each byte of a plane, what it adds to each of its codes."""

    def make() -> ir.Value:
        moved = digits(writer, 2**width, 8 // width, 1 << shift)
        return writer.reshape(moved, [256] + [2] * (4 - width.bit_length()))

    return writer.shared(("plane", width, shift), make)


def states(writer: NodeWriter) -> ir.Value:
    """For each byte of path bits, 256 times the state that it leaves."""

    def make() -> ir.Value:
        state = writer.op("Mod", _numbers(writer, 16), writer.number(STATES))
        return writer.op("Mul", state, writer.number(256))

    return writer.shared(("states",), make)


def subsets(writer: NodeWriter) -> ir.Value:
    """int32 [256 × state + byte of path bits, 8]: the subsets of the byte's elements."""

    def make() -> ir.Value:
        pairs = writer.reshape(_numbers(writer, math.isqrt(_PATH_PAIRS)), [-1, 1])
        shifted = writer.op("Div", pairs, writer.small(np.int32(128) >> np.arange(8, dtype="i4")))
        windows = writer.op("Mod", shifted, writer.number(SUBSET_OF.size))
        return writer.op("Gather", writer.cast(writer.store(SUBSET_OF), np.int32), windows)

    return writer.shared(("subsets",), make)


def _numbers(writer: NodeWriter, side: int) -> ir.Value:
    """The int32 numbers below side².

    Old opsets have no Range, so there a row is added to a column.
    """
    if writer.opset >= SPARSE_OPSET:
        return writer.op("Range", *map(writer.number, (0, side**2, 1)))
    low = writer.cast(writer.store(np.arange(side, dtype=np.uint8)), np.int32)
    high = writer.op("Mul", writer.reshape(low, [-1, 1]), writer.number(side))
    return writer.op("Add", high, low)
