"""What is known of each value once the inputs' shapes are fixed, as they are in a .tflite file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qanalyze.graph.defaults import default_of
from qanalyze.graph.dependence import is_random
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.tflite.tensors import Shape

_POOLS_AS_RUN = 22
"""From this opset on, inference drops a last window that lies in the padding, as runtimes do."""
_MOST_PARAMETERS = 64
"""A larger constant is a weight, whose values decide no shape."""


class FixedShapes:
    """Goes through the nodes once, and computes whatever depends only on shapes and constants."""

    def __init__(self, model: ir.Model, inputs: Mapping[str, Sequence[int]]) -> None:
        self.opset = model.opset_imports.get("", 1)
        self.shapes: dict[ir.Value, Shape] = {}
        """A value is missing if its shape depends on the data, or its node is unknown."""
        self.dtypes: dict[ir.Value, np.dtype[Any]] = {}
        self.constants: dict[ir.Value, Array] = {}
        for value in model.graph.inputs:
            if value.name in inputs and value.dtype is not None:
                self.shapes[value] = tuple(inputs[name_of(value)])
                self.dtypes[value] = value.dtype.numpy()
            elif (default := default_of(value)) is not None:
                self._keep(value, default.numpy())
        for value in model.graph.initializers.values():
            if value not in self.shapes:
                self._keep(value, constant(value))
        for node in model.graph:
            if is_op(node, node.op_type) and all(v in self.shapes for v in node.inputs if v):
                # ONNX raises many kinds of error. The node is then named as one without a shape.
                with suppress(Exception):
                    self._visit(node)

    def is_float(self, value: ir.Value) -> bool:
        return value in self.dtypes and self.dtypes[value].kind == "f"

    def _visit(self, node: ir.Node) -> None:
        inputs, result = [value for value in node.inputs if value], node.outputs[0]
        if is_op(node, "Constant"):
            self._keep(result, constant(result))
        elif is_op(node, "DequantizeLinear"):
            self.shapes[result] = self.shapes[inputs[0]]
            self.dtypes[result] = self.dtypes[inputs[1]]
        elif is_op(node, "Shape", "Size"):
            self._compute(node, {inputs[0]: np.broadcast_to(0, self.shapes[inputs[0]])})
        elif all(value in self.constants for value in inputs) and not is_random(node):
            self._compute(node, {value: self.constants[value] for value in inputs})
        else:
            self._infer(node, inputs)

    def _keep(self, value: ir.Value, array: Array | None) -> None:
        if array is not None:
            self.constants[value] = array
            self.shapes[value], self.dtypes[value] = array.shape, array.dtype

    def _compute(self, node: ir.Node, inputs: Mapping[ir.Value, Array]) -> None:
        from onnx.reference import ReferenceEvaluator

        feed = {name_of(value): array for value, array in inputs.items()}
        # The evaluator would run a lone node in the newest opset, whatever `opsets` says.
        graph = onnx.GraphProto(node=[ir.serde.serialize_node(node)])
        evaluator = ReferenceEvaluator(graph, opsets={"": self.opset})
        arrays = evaluator.run(list(map(name_of, node.outputs)), feed)
        for value, array in zip(node.outputs, arrays, strict=True):
            self._keep(value, np.asarray(array))

    def _infer(self, node: ir.Node, inputs: Sequence[ir.Value]) -> None:
        is_pool = is_op(node, "MaxPool", "AveragePool")
        schema = onnx.defs.get_schema(node.op_type, _POOLS_AS_RUN if is_pool else self.opset)
        types = {
            name_of(value): onnx.helper.make_tensor_type_proto(
                ir.DataType.from_numpy(self.dtypes[value]), self.shapes[value]
            )
            for value in inputs
        }
        parameters = {
            name_of(value): onnx.numpy_helper.from_array(self.constants[value])
            for value in inputs
            if value in self.constants and self.constants[value].size <= _MOST_PARAMETERS
        }
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, parameters
        )
        for value in (value for value in node.outputs if value.name in found):
            tensor = found[name_of(value)].tensor_type
            self.dtypes[value] = ir.DataType(tensor.elem_type).numpy()
            if tensor.HasField("shape") and all(d.HasField("dim_value") for d in tensor.shape.dim):
                self.shapes[value] = tuple(dim.dim_value for dim in tensor.shape.dim)
