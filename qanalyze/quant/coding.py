"""Reading QuantizeLinear and DequantizeLinear nodes, whichever tool wrote them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import Role, is_known, operator, role
from qanalyze.graph.traverse import input_at, name_of
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array

QDQ = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True, eq=False)
class Coding:
    """How a file turns stored numbers into real ones: (stored − zero_point) × scale."""

    dtype: ir.DataType
    scale: Array | None
    """None if the model computes the scale at run time."""
    zero_point: Array | None = None
    axis: int = 1
    block: int = 0
    levels: tuple[int, int] | None = None
    """The lowest and highest integer in use, where a Clip narrows the type's range."""

    def decode(self, stored: Array) -> Array:
        """Dequantize stored values, with one scale or with one for each channel."""
        # Widen first: in int8, subtracting the zero point would wrap.
        real: Array = stored.astype(np.float64 if stored.itemsize > 2 else np.float32)
        if self.zero_point is not None:
            real -= self._spread(self.zero_point, real)
        if self.scale is not None:
            real *= self._spread(self.scale, real)
        return real.astype(np.float32, copy=False)

    @property
    def is_single(self) -> bool:
        """Whether it has one scale for the whole tensor."""
        return self.scale is None or self.scale.size == 1

    @property
    def is_half(self) -> bool:
        """Whether it is a 16-bit float type, which a whole model can compute in."""
        return self.dtype.is_floating_point() and self.dtype.bitwidth == 16

    @property
    def ends(self) -> tuple[int, int]:
        """The lowest and highest stored integer."""
        return self.levels or (int(self.dtype.min), int(self.dtype.max))

    def equals(self, other: Coding) -> bool:
        """Whether both have the same type, and the same scale and zero point or dynamic ones."""
        if (self.dtype, self.levels) != (other.dtype, other.levels):
            return False
        if self.scale is None or other.scale is None:
            return self.scale is other.scale
        zero, other_zero = (0 if c.zero_point is None else c.zero_point for c in (self, other))
        return self.scale.tobytes() == other.scale.tobytes() and bool(np.all(zero == other_zero))

    def span(self) -> tuple[float, float] | None:
        """The lowest and highest real value. None unless it is integers with a fixed scale."""
        if self.scale is None or not self.dtype.is_integer():
            return None
        zero = 0 if self.zero_point is None else self.zero_point.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            low, high = ((end - zero) * self.scale for end in self.ends)
        return float(np.min(low)), float(np.max(high))

    def transposed(self, order: Sequence[int] = (1, 0)) -> Coding:
        """The same coding for a tensor whose axes were put in this order."""
        scale, zero_point = (
            part.transpose(order) if part is not None and part.ndim == len(order) else part
            for part in (self.scale, self.zero_point)
        )
        axis = list(order).index(self.axis % len(order))
        return replace(self, scale=scale, zero_point=zero_point, axis=axis)

    def _spread(self, parameter: Array, real: Array) -> Array:
        values = parameter.astype(real.dtype)
        if values.size == 1:
            return values.reshape(())
        if values.ndim > 1:
            return values
        return values.reshape(-1, *[1] * (real.ndim - 1 - self.axis % real.ndim))


DYNAMIC = Coding(ir.DataType.UINT8, None)
"""What DynamicQuantizeLinear does."""


@dataclass(frozen=True)
class Dequantizer:
    """The DequantizeLinear that a value comes from."""

    node: ir.Node
    coding: Coding
    moves: list[ir.Node]
    """The nodes that lead from it to the value, in the order in which they run."""


def only_moves(node: ir.Node) -> bool:
    """Whether a node passes values on unchanged, as Reshape, Slice and MaxPool do."""
    return operator(node).keeps_scale


class QdqReader:
    """Reads the quantization parameters in one graph."""

    def __init__(
        self,
        find: Callable[[ir.Value | None], Array | None] = constant,
        dtypes: Mapping[str, ir.DataType] | None = None,
    ) -> None:
        """`find` gives the array of a constant. `dtypes` has the types that are known, by name."""
        self._find, self._dtypes = find, dtypes or {}

    def coding_of(self, node: ir.Node) -> Coding:
        """The coding that a QuantizeLinear writes, or that a DequantizeLinear reads."""
        stored = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
        axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
        return self.coding(stored, input_at(node, 1), input_at(node, 2), axis, block)

    def coding(
        self,
        stored: ir.Value | None,
        scale: ir.Value | None,
        zero_point: ir.Value | None,
        axis: int = 1,
        block: int = 0,
    ) -> Coding:
        """The coding that these parameters give to the numbers in `stored`."""
        dtype = self.dtype(zero_point) or self.dtype(stored) or ir.DataType.UINT8
        return Coding(dtype, self._find(scale), self._find(zero_point), axis, block)

    def dequantizer(
        self, value: ir.Value, through: Callable[[ir.Node], bool] = only_moves
    ) -> Dequantizer | None:
        """The DequantizeLinear upstream of `value`, if `through` accepts every node in between."""
        moves: list[ir.Node] = []
        node = value.producer()
        while node is not None and through(node) and (source := node.inputs[0]):
            moves.insert(0, node)
            node = source.producer()
        if node is None or not is_known(node, "DequantizeLinear"):
            return None
        return Dequantizer(node, self.coding_of(node), moves)

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        """A value's element type, also where a run cannot return it."""
        if value is None:
            return None
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            return tensor.dtype
        node = value.producer()
        if node and (to := node.attributes.get_int("to", node.attributes.get_int("output_dtype"))):
            return ir.DataType(to)
        known = self._dtypes.get(name_of(value))
        if known is None and node and role(node) in (Role.RESHAPE, Role.MOVE):
            return self.dtype(node.inputs[0])
        return known
