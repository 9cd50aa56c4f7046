"""Going through a QDQ model, and expressing each node in LiteRT's operators.

A QuantizeLinear and its DequantizeLinear take no operator: they give the scale and the zero point
of the int8 tensor between two nodes. A float model goes through in the same way, with a stand-in
for each scale, and so shows what would be refused before any time is spent on it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import Role, bias_index, is_op, role
from qanalyze.graph.traverse import input_at, name_of
from qanalyze.metrics.figures import Array
from qanalyze.tflite import arithmetic, layers, moves, resizing
from qanalyze.tflite.kernels import refusal
from qanalyze.tflite.layout import TensorView, channels_last
from qanalyze.tflite.shapes import FixedShapes
from qanalyze.tflite.source_node import SourceNode
from qanalyze.tflite.tensors import (
    INT8,
    INT32,
    LiteOperation,
    LiteTensor,
    Quantization,
    UnsupportedError,
    apply,
    requantize,
    stored,
)

CONVERTERS = layers.CONVERTERS | arithmetic.CONVERTERS | moves.CONVERTERS | resizing.CONVERTERS
_FLOAT = ir.DataType.FLOAT
OPEN_SHAPE = "LiteRT needs a fixed shape for every tensor"
_STAND_IN = Quantization((1 / 128,))
_ON_IMAGES = "Conv", "ConvTranspose", "MaxPool", "AveragePool", "DepthToSpace", "SpaceToDepth"


@dataclass(frozen=True)
class Network:
    """A model in LiteRT's operators. It can be written only if it has no faults and no floats."""

    inputs: dict[str, TensorView]
    outputs: dict[str, TensorView]
    operations: list[LiteOperation]
    tail: list[ir.Node]
    """The float nodes that make the model's outputs from these, such as a final Concat."""
    tail_constants: dict[str, Array]
    """What they read that is constant at these input shapes, but is not stored in the model."""
    faults: list[tuple[ir.Node, str]]
    """The nodes that LiteRT cannot compute, each with what it lacks."""
    floats: list[str]
    """The tensors that are not quantized to int8."""


def convert(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> Network:
    """Express `model` in LiteRT's operators, for inputs of these shapes."""
    return _Conversion(model, shapes).run()


class _Conversion:
    def __init__(self, model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
        self.graph, self.known = model.graph, FixedShapes(model, shapes)
        self.views: dict[ir.Value, TensorView] = {}
        self.operations: list[LiteOperation] = []
        self.faults: list[tuple[ir.Node, str]] = []
        self.floats: list[str] = []

    def run(self) -> Network:
        ends, tail = self.split_off_tail()
        needed = self.needed_by(ends)
        fed = [v for v in self.graph.inputs if v in needed and v in self.known.shapes]
        fed = [value for value in fed if value not in self.known.constants]
        inputs = {name_of(value): self.start(value) for value in fed}
        for node in (node for node in self.graph if not needed.isdisjoint(node.outputs)):
            self.visit(node, [value for value in node.outputs if value in needed])
        outputs: dict[str, TensorView] = {}
        for value in (value for value in ends if value in self.known.shapes):
            outputs[name_of(value)] = self.finish(value, [*inputs.values(), *outputs.values()])
        operations = self.live([view.tensor for view in outputs.values()])
        faults = [(op.node, why) for op in operations if op.node and (why := refusal(op))]
        read = (v for node in tail for v in node.inputs if v and not v.is_initializer())
        constants = {name_of(v): self.known.constants[v] for v in read if v in self.known.constants}
        faults = [*self.faults, *faults]
        return Network(inputs, outputs, operations, tail, constants, faults, self.floats)

    def split_off_tail(self) -> tuple[list[ir.Value], list[ir.Node]]:
        """The last quantized values, and the nodes after them. A float model has no such tail."""
        if not any(is_op(node, "QuantizeLinear") for node in self.graph):
            return list(self.graph.outputs), []
        ends: dict[ir.Value, None] = {}
        tail: set[ir.Node] = set()
        waiting = list(reversed(self.graph.outputs))
        while waiting:
            value = waiting.pop()
            if (node := value.producer()) is None or node in tail:
                continue
            is_decoded = is_op(node, "DequantizeLinear")
            is_weight = (node.inputs[0] if is_decoded else value) in self.known.constants
            if is_weight and not is_decoded and not value.is_graph_output():
                continue  # such as the shape that a final Reshape computes from a batch size
            if not is_weight and (is_decoded or not self.known.is_float(value)):
                ends[value] = None
            else:
                tail.add(node)
                waiting += filter(None, reversed(node.inputs))
        return list(ends), [node for node in self.graph if node in tail]

    def needed_by(self, ends: Sequence[ir.Value]) -> set[ir.Value]:
        needed = set(ends)
        for node in reversed(self.graph):
            if any(v in needed and v not in self.known.constants for v in node.outputs):
                needed.update(filter(None, node.inputs))
        return needed

    def start(self, value: ir.Value) -> TensorView:
        """Make an input's tensor. It has its channels last if it goes into a convolution."""
        shape = self.known.shapes[value]
        order = channels_last(len(shape)) if self.is_image(value) else tuple(range(len(shape)))
        tensor = self.like(value)
        tensor.shape, tensor.name = tuple(shape[axis] for axis in order), name_of(value)
        self.views[value] = TensorView(tensor, order)
        return self.views[value]

    def is_image(self, value: ir.Value) -> bool:
        reached, rank = {value}, len(self.known.shapes[value])
        for node in (node for node in self.graph if not reached.isdisjoint(node.inputs)):
            if is_op(node, *_ON_IMAGES):
                return True
            if role(node) not in (Role.RESHAPE, Role.PRODUCT) and not is_op(node, "Transpose"):
                reached.update(v for v in node.outputs if len(self.known.shapes.get(v, ())) == rank)
        return False

    def finish(self, value: ir.Value, others: Sequence[TensorView]) -> TensorView:
        """Give an output a tensor of its own, with its channels last or else in ONNX's order."""
        view = self.view_of(value)
        view = view if view.order == channels_last(view.rank) else view.arranged()
        tensor = view.tensor
        if tensor.source is None or any(tensor is other.tensor for other in others):
            shape = stored(np.array(tensor.shape, INT32))
            tensor = apply("RESHAPE", [tensor, shape], tensor.shape)
        tensor.name = name_of(value)
        self.record(tensor, value.producer())
        return view.holding(tensor)

    def visit(self, node: ir.Node, wanted: Sequence[ir.Value]) -> None:
        shapes = self.known.shapes
        if wanted[0] in self.known.constants:
            return
        if not all(value in shapes for value in node.inputs if value):
            if not self.faults:  # otherwise an earlier node is the cause
                self.faults.append((node, OPEN_SHAPE))
            return
        try:
            if not is_op(node, *CONVERTERS, "QuantizeLinear", "DequantizeLinear"):
                raise UnsupportedError(f"LiteRT has no {node.op_type}")
            if not all(value in shapes for value in wanted):
                raise UnsupportedError(OPEN_SHAPE)
            if any(0 in shapes[value] for value in wanted):
                raise UnsupportedError("LiteRT has no empty tensors")
            results = dict(zip(node.outputs, self.results(node), strict=False))
            if not results.keys() >= set(wanted):
                raise UnsupportedError(f"LiteRT's {node.op_type} has only one output")
            for value in wanted:
                self.keep(value, results[value], node)
        except UnsupportedError as error:
            self.faults.append((node, str(error)))
            for value in (value for value in wanted if value in shapes):
                self.views[value] = TensorView.plain(self.like(value))

    def results(self, node: ir.Node) -> Sequence[TensorView]:
        x = node.inputs[0]
        assert x is not None
        if is_op(node, "QuantizeLinear", "DequantizeLinear"):
            view, wanted = self.view_of(x), self.quantization(node)
            if is_op(node, "DequantizeLinear") and view.tensor.data is not None:
                name = name_of(node.outputs[0])
                return [TensorView.plain(stored(view.tensor.data, wanted, name))]
            if view.tensor.quantization is None:  # an input that is given in integers
                view.tensor.quantization = wanted
            return [view.holding(requantize(view.tensor, wanted))]
        source = SourceNode(node, self.known, self.view_of, self.like(node.outputs[0]))
        found = CONVERTERS[node.op_type](source)
        return [found] if isinstance(found, TensorView) else found

    def keep(self, value: ir.Value, view: TensorView, node: ir.Node) -> None:
        """Store a node's result, under the name that it has in the float model."""
        quantizer = self.quantizer_of(value) if view.tensor.quantization else None
        if quantizer is not None and not is_op(node, "DequantizeLinear"):
            view = view.holding(requantize(view.tensor, self.quantization(quantizer)))
        takes_any_type = all(is_op(reader, "Gather", "Cast") for reader in value.consumers())
        if self.known.dtypes[value] == np.int64 != view.tensor.dtype and not takes_any_type:
            view = view.holding(apply("CAST", [view.tensor], view.tensor.shape, self.like(value)))
        decoded = quantizer.outputs[0].consumers() if quantizer else ()
        tensor = view.tensor
        if tensor.source is not None and tensor.source.node in (None, node):
            tensor.name = name_of(decoded[0].outputs[0] if decoded else value)
        self.record(tensor, node)
        self.views[value] = view

    def record(self, tensor: LiteTensor, node: ir.Node | None) -> None:
        """Append the operations that are new, each after those that it reads."""
        if (operation := tensor.source) is not None and operation.node is None:
            operation.node = node
            for source in operation.inputs:
                self.record(source, node)
            self.operations.append(operation)

    def live(self, outputs: Sequence[LiteTensor]) -> list[LiteOperation]:
        """The operations that the outputs need. A dropped Reshape gives its name to its input."""
        needed, kept = set(outputs), []
        for operation in reversed(self.operations):
            if not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
            elif operation.kernel == "RESHAPE" and not operation.inputs[0].name:
                operation.inputs[0].name = operation.outputs[0].name
        return kept[::-1]

    def view_of(self, value: ir.Value) -> TensorView:
        if value in self.views:
            return self.views[value]
        array = self.known.constants[value]
        if not self.known.is_float(value):
            return TensorView.plain(stored(array, name=name_of(value)))
        self.floats.append(name_of(value))
        is_bias = any(index == bias_index(node) for node, index in value.uses())
        return TensorView.plain(stored(np.ones(array.shape, INT32 if is_bias else INT8), _STAND_IN))

    def like(self, value: ir.Value) -> LiteTensor:
        """A tensor with the shape, the type and the quantization that a value must have."""
        shape = self.known.shapes[value]
        if not self.known.is_float(value):
            return LiteTensor(shape, self.known.dtypes[value])
        if (quantizer := self.quantizer_of(value)) is not None:
            return LiteTensor(shape, INT8, self.quantization(quantizer))
        self.floats.append(name_of(value))
        return LiteTensor(shape, INT8, _STAND_IN)

    def quantizer_of(self, value: ir.Value) -> ir.Node | None:
        """The first QuantizeLinear that reads a value, directly or through a Relu or a Clip."""
        return next((n for n in _readers(value) if is_op(n, "QuantizeLinear")), None)

    def quantization(self, node: ir.Node) -> Quantization:
        """The scale and zero point of a QuantizeLinear or a DequantizeLinear."""
        scale, zero_point = (
            self.known.constants.get(value) if (value := input_at(node, index)) else np.zeros(1)
            for index in (1, 2)
        )
        codes = node.outputs[0] if is_op(node, "QuantizeLinear") else node.inputs[0]
        allowed = (INT8, INT32) if codes in self.known.constants else (INT8,)
        dtype = self.known.dtypes.get(codes) if codes else None
        if (
            scale is None
            or zero_point is None
            or dtype is None
            or dtype not in allowed
            or scale.ndim > 1
            or np.ptp(zero_point)
            or (scale.size > 1 and codes not in self.known.constants)
        ):
            self.floats.append(name_of(node.outputs[0]))
            return _STAND_IN
        rank = len(self.known.shapes[node.outputs[0]])
        axis = node.attributes.get_int("axis", 1) % rank if scale.size > 1 else 0
        return Quantization(tuple(scale.ravel().tolist()), int(zero_point.flat[0]), axis)


def _readers(value: ir.Value) -> Iterator[ir.Node]:
    readers = [node for node in value.consumers() if not is_op(node, "Shape", "Size")]
    yield from readers
    if len(readers) != 1:
        return
    stays_float = is_op(readers[0], "Cast") and readers[0].attributes.get_int("to") == _FLOAT
    if stays_float or is_op(readers[0], "Relu", "Clip", "Identity"):
        yield from _readers(readers[0].outputs[0])
