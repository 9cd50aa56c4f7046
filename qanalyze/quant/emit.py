"""Quantizers as standard ONNX nodes, in the forms that survive onnxruntime's optimiser."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import add_constant
from qanalyze.metrics.figures import Array
from qanalyze.quant.qparams import QuantParams

_FLOAT = ir.DataType.FLOAT


def to_storage(codes: Array, qparams: QuantParams, storage: str, *, weight: bool) -> Array:
    """Convert signed integers or zero points to the ONNX type that stores them."""
    if qparams.format.type != "int":
        return codes
    bits = qparams.format.container_bits(weight=weight)
    signed = storage == "signed" or (weight and storage == "mixed")
    dtype = ir.DataType[f"{'' if signed else 'U'}INT{bits}"].numpy()
    if signed:
        return codes.astype(dtype)
    wide = np.dtype(f"u{max(bits // 8, 1)}")
    with np.errstate(over="ignore"):  # the sum wraps round to the shifted value
        return np.asarray(codes.astype(wide) + wide.type(1 << bits - 1)).astype(dtype, copy=False)


class NodeBuilder:
    """New nodes for the graph that holds `near`, named after `stem`.

    They enter the graph with `feed` or `take_over`.
    """

    def __init__(
        self,
        near: ir.Node,
        names: Names,
        stem: str,
        storage: str = "unsigned",
        *,
        qdq: bool = False,
    ) -> None:
        """With `qdq`, float8 is written as Q and DQ too."""
        assert near.graph is not None
        self.nodes: list[ir.Node] = []
        self._near, self.graph, self._qdq = near, near.graph, qdq
        self._names, self._stem, self._storage = names, stem, storage

    def constant(self, part: str, array: Array) -> ir.Value:
        """Add an initializer to this graph.

        The optimiser fails on one that lies in an outer graph.
        """
        return add_constant(self.graph, self._names.fresh(f"{self._stem}_{part}"), array)

    def node(
        self, op: str, inputs: list[ir.Value], outputs: int = 1, **attributes: Any
    ) -> ir.Value:
        """Append a node, and return its first output."""
        name = self._names.fresh(f"{self._stem}_{op}")
        values = [ir.Value(name=self._names.fresh(f"{name}_output")) for _ in range(outputs)]
        given = {key: value for key, value in attributes.items() if value is not None}
        self.nodes.append(ir.node(op, inputs, given, outputs=values, name=name))
        return values[0]

    def cast(self, value: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        """`value` in another type."""
        return value if source == target else self.node("Cast", [value], to=int(target))

    def round(self, value: ir.Value, dtype: ir.DataType, qparams: QuantParams) -> ir.Value:
        """Quantize and dequantize an activation of type `dtype`."""
        format, kind = qparams.format, qparams.format.float_type
        if kind is not None and not kind.scaled:
            return self.cast(self.cast(value, dtype, kind.dtype), kind.dtype, dtype)
        value = self.cast(value, dtype, _FLOAT)
        if format.dynamic:
            self.node("DynamicQuantizeLinear", [value], outputs=3)
            value = self.node("DequantizeLinear", list(self.nodes[-1].outputs))
        elif kind is not None and not self._qdq:
            # If float8 were written as Q and DQ, the optimiser would drop a Relu before it.
            scale = self.constant("scale", qparams.scale)
            narrow = self.cast(self.node("Div", [value, scale]), _FLOAT, kind.dtype)
            value = self.node("Mul", [self.cast(narrow, kind.dtype, _FLOAT), scale])
        else:
            if kind is None and format.bits != format.container_bits(weight=False):
                low, high = np.array(qparams.bounds, np.float32)
                limits = [self.constant("low", low), self.constant("high", high)]
                value = self.node("Clip", [value, *limits])
            parameters = self.parameters(qparams, weight=False)
            codes = self.node("QuantizeLinear", [value, *parameters])
            value = self.node("DequantizeLinear", [codes, *parameters])
        return self.cast(value, _FLOAT, dtype)

    def parameters(self, qparams: QuantParams, *, weight: bool) -> list[ir.Value]:
        """Add the scale and the zero point as initializers."""
        zero_point = to_storage(qparams.zero_point, qparams, self._storage, weight=weight)
        if (kind := qparams.format.float_type) is not None:
            zero_point = zero_point.astype(kind.dtype.numpy())
        return [self.constant("scale", qparams.scale), self.constant("zero_point", zero_point)]

    def decode(
        self, codes: ir.Value, rank: int, dtype: ir.DataType, qparams: QuantParams
    ) -> ir.Value:
        """Dequantize a stored weight to the type `dtype`."""
        kind = qparams.format.float_type
        if kind is None or (kind.scaled and self._qdq):
            inputs = [codes, *self.parameters(qparams, weight=True)]
            value = self.node(
                "DequantizeLinear", inputs, axis=qparams.axis, block_size=qparams.format.block_size
            )
        elif kind.scaled:
            shape = [-1 if axis == qparams.axis else 1 for axis in range(rank)]
            scale = self.constant("scale", qparams.scale.reshape(shape))
            value = self.node("Mul", [self.cast(codes, kind.dtype, _FLOAT), scale])
        else:
            return self.node("Cast", [codes], to=int(dtype))
        return self.cast(value, _FLOAT, dtype)

    def decode_at_load(
        self,
        codes: ir.Value,
        shape: tuple[int, ...],
        dtype: ir.DataType,
        qparams: QuantParams,
        keep: Callable[[str, Array], ir.Value],
    ) -> ir.Value:
        """Dequantize a weight of signed integers, in nodes that onnxruntime folds at load.

        A DequantizeLinear would run every time, which makes the model slower than it was in float.
        `keep` stores the scales and zero points of a blocked weight.
        """

        def spread(part: str, array: Array) -> ir.Value:
            if qparams.axis is None or qparams.format.block_size is None:
                return self.constant(part, qparams.spread(array, np.empty((0,) * len(shape))))
            blocks = np.arange(shape[qparams.axis], dtype=np.int32) // qparams.format.block_size
            inputs = [keep(part, array.astype(np.float32)), self.constant("block", blocks)]
            return self.node("Gather", inputs, axis=qparams.axis)

        value = self.node("Cast", [codes], to=int(_FLOAT))
        if qparams.zero_point.any():
            value = self.node("Sub", [value, spread("zero_point", qparams.zero_point)])
        return self.cast(self.node("Mul", [value, spread("scale", qparams.scale)]), _FLOAT, dtype)

    def feed(self, index: int, value: ir.Value) -> None:
        """Insert the nodes before `near`, and make `value` its input `index`."""
        self.graph.insert_before(self._near, self.nodes)
        self._near.replace_input_with(index, value)

    def add_to_output(self, part: str, array: Array) -> ir.Value:
        """Add a constant to the output of `near`, and return the sum that has taken its place."""
        output = self._near.outputs[0]
        total = self.node("Add", [output, self.constant(part, array)])
        self.take_over(output, total)
        return total

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Insert the nodes after `old`'s producer, and give `new` its name and its other users."""
        producer = old.producer()
        assert producer is not None
        assert producer.graph is not None
        producer.graph.insert_after(producer, self.nodes)
        for user, index in list(old.uses()):
            if user not in self.nodes:
                user.replace_input_with(index, new)
        new.type, new.shape = old.type, old.shape
        outputs = producer.graph.outputs
        for index in [index for index, value in enumerate(outputs) if value is old]:
            outputs[index] = new
        new.name, old.name = name_of(old), self._names.fresh(f"{old.name}_raw")
