"""Reading any tool's QDQ model: how each input and output of each operator is quantized."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qanalyze.graph.dependence import constant_nodes, sources_by_value
from qanalyze.graph.operators import bias_index, is_op, multiplies, quantized_inputs
from qanalyze.graph.shapes import infer_shapes
from qanalyze.graph.traverse import all_nodes, input_at, values_by_name, writes
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import QDQ, Coding, QdqReader
from qanalyze.recipes.formats import FLOAT_TYPES
from qanalyze.recipes.targets.record import FP4
from qanalyze.rewrite.lowering import drop_identities
from qanalyze.rewrite.prepare import inline_functions

CODERS = (*QDQ, "DynamicQuantizeLinear")
_FLOAT_NAMES = {kind.dtype: name for name, kind in FLOAT_TYPES.items()}
_FLOAT_NAMES[ir.DataType.FLOAT4E2M1] = FP4
_DYNAMIC_TYPES = {
    "DynamicQuantizeLinear": "dynamic",
    "TRT_FP4DynamicQuantize": FP4,
    "TRT_MXFP8DynamicQuantize": "fp8-e4m3",
}
"""The operators that find their scales at run time, and the type that each gives."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredParams(Coding):
    """The coding of one QuantizeLinear or DequantizeLinear, with the weight that it stores."""

    node: ir.Node
    type: str
    """The name that a target has for its type."""
    codes: Array | None
    """The integers of a weight that is stored as such."""
    shape: tuple[int, ...] | None
    """The shape of a weight. None for an activation."""

    @property
    def offset(self) -> Array:
        """The zero point as floats, and 0 where the node has none."""
        return np.zeros(1) if self.zero_point is None else self.zero_point.astype(np.float64)

    def is_close_to(self, other: "StoredParams") -> bool:
        """Whether both have one scale and one zero point, which agree but for float rounding."""
        if self.scale is None or other.scale is None or not (self.is_single and other.is_single):
            return False
        same_zero = self.offset.ravel()[0] == other.offset.ravel()[0]
        return bool(same_zero and np.allclose(self.scale, other.scale, rtol=1e-6, atol=0))


@dataclass(frozen=True, eq=False)
class QdqOperator:
    """A node that computes on the model's inputs, with its quantizers. None means float."""

    node: ir.Node
    inputs: dict[int, StoredParams | None]
    bias: dict[int, StoredParams | None]
    outputs: list[StoredParams | None]
    """The quantizers of its outputs, after any Relu or Clip that is fused into it."""

    @property
    def weights(self) -> dict[int, StoredParams]:
        """The quantized weights of a Conv, a MatMul or a normalisation, by input position."""
        weighted = multiplies(self.node) or bias_index(self.node) is not None
        return {i: g for i, g in self.inputs.items() if weighted and g and g.shape is not None}

    @property
    def activations(self) -> list[StoredParams]:
        """The quantizers of its other inputs, and of its outputs."""
        weights = self.weights
        inputs = (qparams for index, qparams in self.inputs.items() if index not in weights)
        return [qparams for qparams in (*inputs, *self.outputs) if qparams is not None]


class QdqGraph:
    """A model's nodes at any depth, except those that depend only on constants and shapes."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model = model.clone()
        inline_functions(model)
        drop_identities(model.graph)
        maps = [node for node in model.graph if node.op_type == "ZipMap"]
        infer_shapes(model)
        # Shape inference has made each ZipMap an Identity, which every target would accept.
        for node in maps:
            node.domain, node.op_type = "ai.onnx.ml", "ZipMap"
        dtypes = {name: v.dtype for name, v in values_by_name(model.graph).items() if v.dtype}
        self._reader = QdqReader(dtypes=dtypes)
        self._fixed = constant_nodes(all_nodes(model.graph))
        self._sources = sources = sources_by_value(model.graph)
        top = (node for node in model.graph if any(value in sources for value in node.outputs))
        self.nodes = [node for node in all_nodes(top) if node not in self._fixed]
        self.operators = list(self._operators())

    def varies(self, value: ir.Value) -> bool:
        """Whether a value depends on the numbers in an input, and not only on its shape."""
        return value in self._sources and not value.is_initializer()

    def _operators(self) -> Iterator[QdqOperator]:
        fused: set[ir.Node] = set()
        for node in self.nodes:
            if node in fused or node.op_type in CODERS or is_op(node, "Cast", "Shape", "Size"):
                continue
            last, users = node, node.outputs[0].consumers()
            clamped = len(users) == 1 and is_op(users[0], "Relu", "Clip")
            if clamped and (multiplies(node) or is_op(node, "Add")):
                fused.add(last := users[0])
            at = bias_index(node)
            bias = {} if at is None or (value := input_at(node, at)) is None else {at: value}
            yield QdqOperator(
                node,
                {i: self._read(v) for i, v in quantized_inputs(node) if self._is_float(v)},
                {i: self._read(value) for i, value in bias.items()},
                [
                    qparams
                    for value in filter(self._is_float, writes(last))
                    for qparams in self._written(value)
                ],
            )

    def _read(self, value: ir.Value) -> StoredParams | None:
        decoder = self._reader.dequantizer(
            value, lambda node: node in self._fixed and is_op(node, "Reshape", "Transpose")
        )
        return None if decoder is None else self._qparams(decoder.node)

    def _written(self, value: ir.Value) -> list[StoredParams | None]:
        users = [user for user in value.consumers() if not is_op(user, "Shape", "Size")]
        all_qparams = [self._qparams(n) if n.op_type == "QuantizeLinear" else None for n in users]
        if value.is_graph_output():
            all_qparams.append(None)  # the graph's output is one more reader, and takes floats
        return all_qparams

    def _qparams(self, node: ir.Node) -> StoredParams:
        coding = self._reader.coding_of(node)
        stored = node.inputs[0] if node.op_type == "DequantizeLinear" else node.outputs[0]
        maker, codes = None if stored is None else stored.producer(), constant(stored)
        unrounded = constant(maker.inputs[0]) if maker and maker.op_type in CODERS else None
        weight = unrounded if codes is None else codes
        name = _FLOAT_NAMES.get(coding.dtype, coding.dtype.name.lower())
        return StoredParams(
            **vars(coding),
            node=node,
            type=_DYNAMIC_TYPES.get(maker.op_type, name) if maker else name,
            codes=codes,
            shape=None if weight is None else weight.shape,
        )

    def _is_float(self, value: ir.Value) -> bool:
        """Whether a value is float.

        One of unknown type, as after a custom operator, counts as float.
        """
        dtype = self._reader.dtype(value)
        return dtype is None or dtype.is_floating_point()
