"""One ONNX node as the functions that convert it see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from qanalyze.graph.traverse import input_at
from qanalyze.tflite.layout import TensorView
from qanalyze.tflite.shapes import FixedShapes
from qanalyze.tflite.tensors import LiteTensor, Shape, UnsupportedError


@dataclass(frozen=True)
class SourceNode:
    """A node, with its inputs in LiteRT's form."""

    node: ir.Node
    known: FixedShapes
    view_of: Callable[[ir.Value], TensorView]
    like: LiteTensor
    """Has the type and the quantization that the first output must get."""

    @property
    def op(self) -> str:
        return self.node.op_type

    @property
    def x(self) -> TensorView:
        """The first input."""
        return self.view_of(self._values[0])

    @property
    def inputs(self) -> list[TensorView]:
        """All those that are given."""
        return list(map(self.view_of, self._values))

    @property
    def shape(self) -> Shape:
        """That of the first output."""
        return self.known.shapes[self.node.outputs[0]]

    def option(self, name: str, default: Any = None) -> Any:
        """An attribute, or the constant input that has taken its place in this opset."""
        if name in self.node.attributes:
            return self.node.attributes[name].value
        formal = [item.name for item in onnx.defs.get_schema(self.op, self.known.opset).inputs]
        value = input_at(self.node, formal.index(name)) if name in formal else None
        if value is None:
            return default
        if value not in self.known.constants:
            raise UnsupportedError(f"LiteRT needs a constant for the input {name!r} of a {self.op}")
        array = self.known.constants[value]
        return array.tolist() if array.size else default

    def require(self, condition: object, lacked: str) -> None:
        """Refuse the node unless the condition holds. `lacked` follows "LiteRT has no"."""
        if not condition:
            raise UnsupportedError(f"LiteRT has no {lacked}")

    @property
    def _values(self) -> list[ir.Value]:
        return [value for value in self.node.inputs if value is not None]


Converter = Callable[[SourceNode], TensorView | Sequence[TensorView]]
"""Gives a node's outputs. Those in another quantization than the model's are requantized after."""
