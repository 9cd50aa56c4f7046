"""Fixed draws for random operators, in the sessions that measure a model.

Each random node becomes a look-up in a table of draws, by the position of the element. The table
is seeded by the name of the node's output. So the float and the quantized graph, and any part of
either, see the same numbers in every run and on every thread. A Loop's iteration number shifts the
position, as a loop that draws until it gets a certain value would otherwise never end.
"""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qanalyze.graph.dependence import is_random
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import all_nodes, inner_nodes, input_at, name_of, subgraphs
from qanalyze.graph.weights import constant

_TABLE_SIZE = 65521
"""A prime, so that the rows of a larger tensor do not repeat each other."""
_SHIFT_PER_ITERATION = 7919
_CAST_LIKE_OPSET = 15
_ADDED_SUFFIXES = re.compile(r"((_raw|_QuantizeLinear_Input|:local)(_\d+)?)+$")
"""What a quantizer, or the copy of a node that measures its local error, adds to a name."""


def with_fixed_draws(
    proto: onnx.ModelProto, source: ir.Graph, nodes: Sequence[ir.Node]
) -> onnx.ModelProto:
    """Replace the random nodes of `proto` by look-ups.

    `proto` holds these `nodes`, which are from `source` or from one of its subgraphs.
    """
    if not any(map(_draws, all_nodes(nodes))):
        return proto
    counters = map(name_of, _loop_counters(source, nodes[0]))
    model = ir.serde.deserialize_model(onnx.shape_inference.infer_shapes(proto))
    graph = model.graph
    model.opset_imports.setdefault("com.microsoft", 1)
    inputs = {value.name: value for value in graph.inputs}
    outer = [inputs.get(name) or ir.val(name, ir.DataType.INT64) for name in counters]
    graph.inputs.extend(value for value in outer if value.name not in inputs)
    for node in [node for node in all_nodes(graph) if _draws(node)]:
        writer = _Writer(node, [*outer, *_loop_counters(graph, node)], model.opset_imports[""])
        results = writer.results()[: len(node.outputs)]
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], writer.nodes, node.outputs, results
        )
    return ir.serde.serialize_model(model)


def _loop_counters(graph: ir.Graph, node: ir.Node) -> list[ir.Value]:
    """The iteration numbers of the Loops around a node, from the outermost."""
    loops = (loop for loop in all_nodes(graph) if is_op(loop, "Loop"))
    return [subgraphs(loop)[0].inputs[0] for loop in loops if node in inner_nodes(loop)]


def _draws(node: ir.Node) -> bool:
    """Whether a node draws random numbers. A Dropout that never trains does not, nor does a node
    whose output is empty.
    """
    if is_op(node, "Dropout"):
        training = input_at(node, 2)
        stored = False if training is None else constant(training)
        return stored is None or bool(stored)
    return is_random(node) and not subgraphs(node) and all(node.attributes.get_ints("shape", ()))


class _Writer:
    """Writes the nodes that replace one random node. They are valid in the model's own opset."""

    def __init__(self, node: ir.Node, counters: Sequence[ir.Value], opset: int) -> None:
        self._node, self._counters, self._opset = node, counters, opset
        self._name = name_of(node.outputs[0])
        original = _ADDED_SUFFIXES.sub("", self._name)
        self._generator = np.random.default_rng(zlib.crc32(original.encode()))
        self.nodes: list[ir.Node] = []

    def results(self) -> list[ir.Value]:
        """The values that replace the node's outputs."""
        node, generator, setting = self._node, self._generator, self._node.attributes.get_float
        if is_op(node, "Dropout"):
            return self._dropout()
        if is_op(node, "Multinomial"):
            return [self._multinomial()]
        like = input_at(node, 0)
        if is_op(node, "RandomNormal", "RandomNormalLike"):
            table = generator.normal(setting("mean", 0.0), setting("scale", 1.0), _TABLE_SIZE)
        else:
            table = generator.uniform(setting("low", 0.0), setting("high", 1.0), _TABLE_SIZE)
        if like is None:
            shape = self._integers(node.attributes["shape"].as_ints())
            drawn = self._look_up(table, shape, self._op("ReduceProd", shape, keepdims=0))
            return [self._cast(drawn, node.attributes.get_int("dtype", ir.DataType.FLOAT))]
        drawn = self._look_up_like(table, like)
        if is_op(node, "Bernoulli"):
            drawn = self._op("Less", drawn, self._cast(like))
        dtype = node.attributes.get_int("dtype")
        return [self._cast(drawn, dtype) if dtype else self._cast_like(drawn, like)]

    def _dropout(self) -> list[ir.Value]:
        data, given, training = self._node.inputs
        assert data is not None
        assert training is not None
        ratio = self._floats(0.5) if given is None else self._cast(given)
        ratio = self._op("Mul", ratio, self._cast(training))
        drawn = self._look_up_like(self._generator.random(_TABLE_SIZE), data)
        mask = self._op("GreaterOrEqual", drawn, ratio)
        kept = self._op("Sub", self._floats(1), ratio)
        gain = self._cast_like(self._op("Div", self._cast(mask), kept), data)
        return [self._op("Mul", data, gain), mask]

    def _multinomial(self) -> ir.Value:
        """The Gumbel-max trick: the largest noisy logit is a draw from their softmax."""
        (logits,), attributes = self._node.inputs, self._node.attributes
        assert logits is not None
        rows = self._op("Reshape", logits, self._integers([0, 1, -1]))
        repeats = self._integers([1, attributes.get_int("sample_size", 1), 1])
        rows = self._op("Tile", self._cast(rows), repeats)
        noise = self._look_up_like(self._generator.gumbel(size=_TABLE_SIZE), rows)
        chosen = self._op("ArgMax", self._op("Add", rows, noise), axis=2, keepdims=0)
        return self._cast(chosen, attributes.get_int("dtype", ir.DataType.INT32))

    def _look_up_like(self, table: Any, like: ir.Value) -> ir.Value:
        # Reshape reads a 0 as "keep this axis", so an empty axis is given as -1.
        shape = self._op("Shape", like)
        is_empty = self._op("Not", self._cast(shape, ir.DataType.BOOL))
        shape = self._op("Sub", shape, self._cast(is_empty, ir.DataType.INT64))
        return self._look_up(table, shape, self._op("Size", like))

    def _look_up(self, table: Any, shape: ir.Value, count: ir.Value) -> ir.Value:
        zero, shift, size = map(self._integers, (0, _SHIFT_PER_ITERATION, _TABLE_SIZE))
        start = zero
        for counter in self._counters:
            start = self._op("Mul", self._op("Add", start, counter), shift)
        # ONNX has Range and Mod only from opset 11, and onnxruntime has its own Range at any.
        places = self._op("Add", start, self._op("Range", zero, count, domain="com.microsoft"))
        places = self._op("Sub", places, self._op("Mul", self._op("Div", places, size), size))
        drawn = self._op("Gather", self._floats(table), places)
        return self._op("Reshape", drawn, shape)

    def _cast_like(self, value: ir.Value, like: ir.Value) -> ir.Value:
        if self._opset >= _CAST_LIKE_OPSET:
            return self._op("CastLike", value, like)
        return self._cast(value, like.dtype or ir.DataType.FLOAT)

    def _cast(self, value: ir.Value, dtype: int = ir.DataType.FLOAT) -> ir.Value:
        return self._op("Cast", value, to=int(dtype))

    def _integers(self, values: Any) -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.array(values, np.int64)))

    def _floats(self, values: Any) -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.array(values, np.float32)))

    def _op(self, op_type: str, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        result = ir.Value(name=f"{self._name}:draws:{len(self.nodes)}")
        self.nodes.append(
            ir.node(op_type, inputs, attributes, domain=domain, outputs=[result], name=result.name)
        )
        return result
