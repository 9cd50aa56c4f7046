"""Finding, in a quantized graph of any form, the integers that a layer multiplies."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from qanalyze.evaluate.nodes.products import Product, Span
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.operators import OPERATORS, Role, is_known, is_op, role
from qanalyze.graph.traverse import input_at, values_by_name
from qanalyze.matching.candidate import Candidate, RowSpec
from qanalyze.matching.constants import Constants
from qanalyze.matching.conversions import Conversions
from qanalyze.matching.forms import Slot, form_of
from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import QDQ, Coding, only_moves

_PRODUCTS = [op for op, row in OPERATORS.items() if row.role in (Role.CONVOLUTION, Role.PRODUCT)]
_BYTE: Span = (0, 255)


class NoAccumulator(Exception):
    """The layer does not compute one sum of integers. The message says why."""


@dataclass(frozen=True)
class IntegerOperand:
    """One of the two inputs that a layer multiplies."""

    value: ir.Value
    scale: ir.Value | None
    zero_point: ir.Value | None
    limits: Span | None
    """The range of the stored integers. None means the whole range of `value`'s type."""
    constant: bool
    decoded: bool = False
    """Whether `value` is already dequantized."""
    axis: int | None = None
    """With `decoded`: the axis of the scales, if there are several."""
    dynamic: bool = False
    """Whether the scale and zero point follow the data. Without a `scale`, the node computes
    them."""
    problem: str | None = None


@dataclass(frozen=True)
class IntegerProduct:
    """What one accumulator adds up."""

    product: Product
    operands: tuple[IntegerOperand, IntegerOperand]
    bias: ir.Value | None = None
    bias_scale: ir.Value | None = None
    """Set when `bias` holds integers that a DequantizeLinear reads."""
    bias_gain: float = 1.0
    flat_bias: bool = True
    """Whether the bias is the node's own input, so that a Conv's has one value per channel."""
    rescales: list[ir.Value] = field(default_factory=list)
    """For a node that outputs raw integer sums: the factors applied to them before the bias."""


class ProductFinder:
    """Finds the integer operands of each layer in one quantized model."""

    def __init__(self, candidate: Candidate, runtime: Runtime) -> None:
        self._values = values_by_name(candidate.model.graph)
        self._row_ends = {self._values[spec.value] for spec in candidate.rows}
        self._constants = Constants(candidate.model, runtime)
        self._conversions = Conversions(self._constants, {})

    def constant(self, value: ir.Value) -> Array | None:
        """The array of a value that does not depend on the inputs, or else None."""
        return self._constants.find(value)

    def find(self, spec: RowSpec) -> IntegerProduct:
        """Find the layer that computes a row's value, looking no further back than other rows."""
        if spec.alone is not None:
            raise NoAccumulator("it is inside a subgraph")
        nodes = self._trace(self._values[spec.value])
        if not nodes:
            raise NoAccumulator("the quantized model computes it with another operator")
        node = nodes[0]
        form = form_of(node)
        if form.packed:
            raise NoAccumulator("only its weights are integers")
        x, w = (self._operand(node, slot) for slot in form.inputs[:2])
        if x is None or w is None:
            weighted = any(side is not None and side.constant for side in (x, w))
            raise NoAccumulator("only its weights are integers" if weighted else "it runs in float")
        if problem := x.problem or w.problem:
            raise NoAccumulator(problem)
        found = IntegerProduct(Product(form.op, list(node.attributes.values())), (x, w))
        alpha = node.attributes.get_float("alpha", 1.0) or 1.0
        bias = input_at(node, form.inputs[2][0]) if len(form.inputs) > 2 else None
        if bias is None:
            return self._with_added_bias(replace(found, bias_gain=1 / alpha), nodes)
        found = replace(found, bias=bias, bias_gain=node.attributes.get_float("beta", 1.0) / alpha)
        decoder = self._conversions.dequantizer(bias, lambda node: is_op(node, "Cast"))
        # Take an int32 bias before it is dequantized, as float32 cannot hold it exactly.
        if decoder and decoder.coding.dtype == ir.DataType.INT32:
            return replace(found, bias=decoder.node.inputs[0], bias_scale=decoder.node.inputs[1])
        return found

    def _trace(self, value: ir.Value) -> list[ir.Node]:
        """The layer that computes `value`, then the nodes that lead from it.

        Empty if there is none.
        """
        node = value.producer()
        if node is None or value in self._constants:
            return []
        if form_of(node).op in _PRODUCTS:
            return [node]
        passes = role(node) in (Role.ELEMENTWISE, Role.RESHAPE) or is_known(
            node, *QDQ, "BatchNormalization", "QLinearAdd", "QLinearMul"
        )
        if not passes:
            return []
        for source in node.inputs:
            if source and source not in self._row_ends and (nodes := self._trace(source)):
                return [*nodes, node]
        return []

    def _with_added_bias(self, found: IntegerProduct, nodes: list[ir.Node]) -> IntegerProduct:
        """Take the constant that is added to the sums, with at most their scale in between."""
        rescales: list[ir.Value] = []
        bare = any(operand.scale is None for operand in found.operands)
        for node in nodes[1:]:
            side = [v for v in node.inputs if v is not None and v.producer() not in nodes]
            fixed = [value for value in side if value in self._constants]
            if is_op(node, "Add") and fixed:
                return replace(found, bias=fixed[0], flat_bias=False, rescales=rescales)
            if is_op(node, "Mul") and bare and side:
                rescales.append(side[-1])
            elif not is_op(node, "Cast", "Identity"):
                break
        return found

    def _operand(self, node: ir.Node, slot: Slot) -> IntegerOperand | None:
        value, scale, zero_point = (input_at(node, index) for index in slot)
        assert value is not None
        constant = value in self._constants
        if slot[1:] != (None, None):
            dynamic = zero_point is not None and zero_point not in self._constants
            return IntegerOperand(value, scale, zero_point, None, constant, dynamic=dynamic)
        if is_known(node, "DynamicQuantizeMatMul"):
            return IntegerOperand(value, None, None, _BYTE, constant, decoded=True, dynamic=True)
        return self._decoded(_uncast(value))

    def _decoded(self, value: ir.Value) -> IntegerOperand | None:
        """Describe a float operand that a DequantizeLinear gives, at most reshaped or cast."""
        decoder = self._conversions.dequantizer(value, lambda n: only_moves(n) or is_op(n, "Cast"))
        if decoder is None or not decoder.coding.dtype.is_integer():
            return None
        coding, constant = decoder.coding, value in self._constants
        codes, scale, zero_point = (input_at(decoder.node, index) for index in range(3))
        limits = self._narrowed(codes, coding).ends
        found = IntegerOperand(
            value, scale, zero_point, limits, constant, True, dynamic=coding.scale is None
        )
        if coding.is_single:
            return found
        if coding.block:
            problem = "each block of its weights has a sum of its own"
        elif (axis := self._moved_axis(coding.axis, decoder.moves)) is None:
            problem = "its scales for each channel are reshaped on the way to it"
        else:
            return replace(found, axis=axis)
        return replace(found, problem=problem) if constant else None

    def _moved_axis(self, axis: int, moves: list[ir.Node]) -> int | None:
        for node in moves:
            if is_op(node, "Transpose"):
                order = list(node.attributes.get_ints("perm") or ())
                axis = order.index(axis % len(order)) if order else -1 - axis
            elif not is_op(node, "Cast", "Identity") and not self._keeps_shape(node):
                return None
        return axis

    def _keeps_shape(self, node: ir.Node) -> bool:
        before, after = (self._constants.find(v) for v in (node.inputs[0], node.outputs[0]))
        same = before is not None and after is not None and before.shape == after.shape
        return same and role(node) is Role.RESHAPE

    def _narrowed(self, codes: ir.Value | None, coding: Coding) -> Coding:
        """`coding`, or the one of fewer levels that a Clip before the quantizer gives."""
        encoder = None if codes is None else codes.producer()
        source = None if encoder is None else input_at(encoder, 0)
        clip = None if source is None else source.producer()
        narrowed = self._conversions.at(clip) if clip and is_op(clip, "Clip") else None
        return narrowed.coding if narrowed and narrowed.coding else coding


def _uncast(value: ir.Value) -> ir.Value:
    while is_op(node := value.producer(), "Cast") and node and node.inputs[0]:
        value = node.inputs[0]
    return value
