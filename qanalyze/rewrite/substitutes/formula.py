"""A short way to write a formula as ONNX nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.rewrite.replacement import Replacement

Operand = ir.Value | Array | float | list[int] | None
_SUM_READS_AXES, _REDUCTIONS_READ_AXES = 13, 18
"""The opsets from which the axes are an input, and no longer an attribute."""


class Formula(Replacement):
    """`formula("Add", x, 1.0)` appends that node, and gives its output."""

    def __init__(
        self,
        model: ir.Model,
        old: ir.Node,
        names: Names,
        inferred: Callable[[], Mapping[str, ir.Value]],
    ) -> None:
        """`inferred` gives the model's values with the types and shapes that ONNX infers."""
        super().__init__(model, old, names)
        self._inferred = inferred

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """A number becomes a constant of the old node's type, and a list one of int64."""
        return self.node(op, list(map(self._value, inputs)), attributes, part=op)

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, list):
            return self.constant("constant", np.array(operand, np.int64))
        if isinstance(operand, np.ndarray):
            return self.constant("constant", operand)
        dtype = self._inferred()[name_of(self._old.inputs[0])].dtype or ir.DataType.FLOAT
        return self.constant("constant", np.array(operand, dtype.numpy()))

    def shape(self, value: ir.Value | None) -> ir.Shape | None:
        """That of one of the old node's inputs, if ONNX can infer its rank."""
        return self._inferred()[name_of(value)].shape

    def reduce(
        self, op: str, x: ir.Value | None, axes: Sequence[int] | None, keepdims: int = 1
    ) -> ir.Value:
        """A reduction in the model's opset. Without `axes`, it is over all of them."""
        if axes is None:
            return self(op, x, keepdims=keepdims)
        if self.opset < (_SUM_READS_AXES if op == "ReduceSum" else _REDUCTIONS_READ_AXES):
            return self(op, x, axes=list(axes), keepdims=keepdims)
        return self(op, x, list(axes), keepdims=keepdims)

    def install(self, results: Sequence[ir.Value | None]) -> None:
        """The node that gives the first result also takes the old node's name."""
        if results[0] is not None and (last := results[0].producer()) is not None:
            last.name = self._old.name
        super().install(results)
