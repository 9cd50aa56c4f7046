"""A model seen as float operators on real-valued tensors, whatever form it stores them in."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from qanalyze.graph.operators import Role, is_op, role
from qanalyze.quant.coding import Coding

Shape = tuple[int, ...]


@dataclass(eq=False)
class Tensor:
    """One quantity, which may pass through several types and names on the way to its readers."""

    value: ir.Value
    """Where it first appears."""
    dtype: ir.DataType | None
    shape: Shape | None
    """On the traced batch. None for a sequence or an optional."""
    step: Operation | None = None
    coding: Coding | None = None
    """Set when `value` itself holds quantized integers."""
    readers: list[Operation] = field(default_factory=list)
    is_output: bool = False
    final: Operand = field(init=False)
    """The tensor after the quantizers that all its readers share."""

    def __post_init__(self) -> None:
        self.final = Operand(self.value, self)

    @property
    def name(self) -> str:
        """The name of `value`."""
        return self.value.name or ""

    @property
    def is_real(self) -> bool:
        """Whether it stands for real numbers, rather than indices, flags or text."""
        return self.coding is not None or bool(self.dtype and self.dtype.is_floating_point())

    @property
    def size(self) -> int:
        """Its element count on the traced batch."""
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def follower(self) -> Operation | None:
        """Its only reader, if nothing else needs it."""
        return self.readers[0] if len(self.readers) == 1 and not self.is_output else None


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor or a constant, as one node reads it."""

    value: ir.Value
    tensor: Tensor | None
    """None for a constant."""
    coding: Coding | None = None
    """The last quantizer that it went through."""
    encoded: bool = False
    """`value` still holds the stored numbers."""


@dataclass(eq=False)
class Operation:
    """One float operator, and the nodes that carry it out."""

    plain: ir.Node
    """The float operator with its attributes, in no graph."""
    node: ir.Node
    inputs: list[Operand | None]
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def op(self) -> str:
        """The float operator's type."""
        return self.plain.op_type

    @property
    def name(self) -> str:
        """The node's name."""
        return self.node.name or ""

    @property
    def role(self) -> Role:
        """What the operator does to its data."""
        return role(self.plain)

    @property
    def multiplies(self) -> bool:
        """Whether it is a convolution or a matrix multiplication."""
        return self.role in (Role.CONVOLUTION, Role.PRODUCT)

    @property
    def sources(self) -> list[Tensor]:
        """The inputs that are not constants."""
        return [operand.tensor for operand in self.inputs if operand and operand.tensor]

    @property
    def reshaped(self) -> Tensor | None:
        """The tensor whose elements it passes on in their order, if it does."""
        source = self.input(0)
        return source.tensor if source and self.role is Role.RESHAPE else None

    def input(self, index: int) -> Operand | None:
        """The input at `index`, if it has one."""
        return self.inputs[index] if index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        """The value of an attribute."""
        found = self.plain.attributes.get(name)
        return default if found is None else found.value

    def constant_term(self, *ops: str) -> Operand | None:
        """The constant of `x + c`, `x * c` or `x / c`, if this is one of `ops` in that form."""
        if not is_op(self.plain, *ops) or len(self.inputs) != 2 or len(self.sources) != 1:
            return None
        first, second = self.inputs
        if second is not None and second.tensor is None:
            return second
        return None if self.op == "Div" else first
