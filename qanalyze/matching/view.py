"""Reading a graph as steps and tensors, by its edges alone. Names play no part."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qanalyze.execute.runtime import Runtime
from qanalyze.graph.operators import Role, is_op, rearranges, role
from qanalyze.graph.traverse import input_at, name_of, reads, subgraphs, writes
from qanalyze.graph.weight_layout import weight_axes
from qanalyze.matching.constants import Constants
from qanalyze.matching.conversions import Conversions
from qanalyze.matching.forms import OperatorForm, Slot, form_of
from qanalyze.matching.steps import Operand, Operation, Tensor
from qanalyze.matching.trace import GraphTrace
from qanalyze.quant.coding import DYNAMIC, Coding

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_PASS_INTEGERS = ("Relu", "Clip", "Where", "Max", "Min", "GatherElements", "GatherND")


@dataclass(frozen=True, eq=False)
class View:
    """A model as float steps on tensors."""

    model: ir.Model
    inputs: list[Tensor]
    steps: list[Operation]
    """In an order that can run."""
    operands: dict[ir.Value, Operand]
    """The tensor that each value is a form of."""
    constants: Constants
    conversions: Conversions

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs, then each step's outputs."""
        return [*self.inputs, *(tensor for step in self.steps for tensor in step.outputs)]


class ViewBuilder:
    """Reads a model, given the types and shapes that its tensors had in one run."""

    def __init__(self, model: ir.Model, trace: GraphTrace, runtime: Runtime) -> None:
        self._model, self._dtypes = model, trace.dtypes
        self._shapes = {name: sketch.shape for name, sketch in trace.sketches.items()}
        self._constants = Constants(model, runtime)
        self._conversions = Conversions(self._constants, trace.dtypes)
        self._operands: dict[ir.Value, Operand] = {}
        self._steps: list[Operation] = []
        self._done: set[ir.Node] = set()
        self._parameters: set[ir.Value] = set()
        """Scales and zero points that DynamicQuantizeLinear works out."""

    def read(self) -> View:
        graph = self._model.graph
        inputs = [
            self._new_tensor(value, None) for value in graph.inputs if not value.is_initializer()
        ]
        for node in graph:
            varying = [value for value in reads(node) if value not in self._constants]
            if node in self._done or node.outputs[0] in self._constants:
                continue
            if varying and self._parameters.issuperset(varying):
                self._parameters.update(node.outputs)
            elif not self._convert(node):
                self._add_step(node)
        for value in graph.outputs:
            if tensor := self._operand(value).tensor:
                tensor.is_output = True
        view = View(
            self._model, inputs, self._steps, self._operands, self._constants, self._conversions
        )
        self._trace_codings()
        for tensor in view.tensors:
            tensor.final = self._final(tensor)
        return view

    def _new_tensor(
        self, value: ir.Value, step: Operation | None, coding: Coding | None = None
    ) -> Tensor:
        name = name_of(value)
        tensor = Tensor(value, self._dtypes.get(name), self._shapes.get(name), step, coding)
        self._operands[value] = Operand(value, tensor, coding, coding is not None)
        return tensor

    def _operand(self, value: ir.Value) -> Operand:
        return self._operands.get(value) or Operand(value, None)

    def _convert(self, node: ir.Node) -> bool:
        """Record a change of type or scale that starts at `node`, and say whether there is one."""
        conversion = self._conversions.at(node)
        if conversion is None or node.inputs[0] not in self._operands:
            return False
        source = self._operands[node.inputs[0]]
        coding = conversion.coding or source.coding
        if source.coding and is_op(node, "Cast", "CastLike") and coding and coding.is_half:
            coding = source.coding  # a float16 model casts back to its own type after a quantizer
        if conversion.encodes is False and source.tensor and coding:
            self._adopt_coding(source, coding)
            coding = source.coding if source.encoded and source.coding else coding
            # this scale is the weight's, and rounds no activation
            if _holds_stored_rows(source.tensor):
                coding = None
        self._done.update(conversion.nodes)
        result, *parameters = conversion.nodes[-1].outputs
        self._parameters.update(parameters)
        encoded = source.encoded if conversion.encodes is None else conversion.encodes
        self._operands[result] = Operand(result, source.tensor, coding, encoded)
        return True

    def _adopt_coding(self, operand: Operand, coding: Coding) -> None:
        """Give a tensor that was computed as bare integers the coding that a reader applies."""
        tensor = operand.tensor
        if tensor is not None and not tensor.is_real and coding.scale is not None:
            tensor.coding = coding
            self._operands[tensor.value] = Operand(tensor.value, tensor, coding, True)

    def _add_step(self, node: ir.Node) -> None:
        form = form_of(node)
        domain = node.domain if form.op == node.op_type else ""
        attributes = [] if subgraphs(node) else list(node.attributes.values())
        step = Operation(ir.Node(domain, form.op, [], attributes), node, [])
        step.inputs = [self._read(step, slot) for slot in form.inputs]
        step.inputs += [self._operand(value) for value in reads(node) if value not in node.inputs]
        results = self._rescaled(step) if form.accumulates else writes(node)
        if form.dynamic and (data := step.input(0)):
            step.inputs[0] = replace(data, coding=DYNAMIC)
        self._scale_bias(step)
        step.outputs = [
            self._new_tensor(v, step, self._output_coding(step, form, v)) for v in results
        ]
        if not is_op(node, "Shape", "Size"):  # these do not look at the numbers
            for tensor in dict.fromkeys(step.sources):
                tensor.readers.append(step)
        self._steps.append(step)

    def _read(self, step: Operation, slot: Slot) -> Operand | None:
        value, scale, zero_point = (input_at(step.node, index) for index in slot)
        if value is None:
            return None
        operand = self._operand(value)
        if slot[1:] == (None, None) or (operand.encoded and slot[1] is None):
            return operand
        axis = 0 if weight_axes(step.plain, 1, 2)[0] == 0 else -1  # of the weight's scales
        coding = self._conversions.coding(value, scale, zero_point, axis)
        if step.role is Role.RECURRENT and coding.scale is not None:
            # The weight is [direction, input, output], with scales for each direction.
            scales, zeros = (
                None if part is None else part.reshape(len(part), 1, -1)
                for part in (coding.scale, coding.zero_point)
            )
            coding = replace(coding, scale=scales, zero_point=zeros)
        self._adopt_coding(operand, coding)
        return replace(operand, coding=coding, encoded=True)

    def _scale_bias(self, step: Operation) -> None:
        """Give an integer operator's bias its implied scale: the input's times the weight's."""
        bias = step.input(2) if step.multiplies else None
        if bias is None or self._conversions.dtype(bias.value) != ir.DataType.INT32:
            return
        first, second = (o.coding.scale if o and o.coding else None for o in step.inputs[:2])
        if first is not None and second is not None and first.size == 1:
            # QGemm adds the bias to the integer sum, and multiplies both by alpha.
            scale = first.item() * second.ravel() * step.attribute("alpha", 1.0)
            coding = Coding(ir.DataType.INT32, scale, axis=-1)
            step.inputs[2] = replace(bias, coding=coding, encoded=True)

    def _output_coding(self, step: Operation, form: OperatorForm, value: ir.Value) -> Coding | None:
        if form.output is not None:
            scale, zero_point = (input_at(step.node, index) for index in form.output)
            return None if scale is None else self._conversions.coding(value, scale, zero_point)
        if not _passes_integers(step):
            return None
        dtype = self._dtypes.get(name_of(value))
        codings = (operand.coding for operand in step.inputs if operand and operand.encoded)
        return next((coding for coding in codings if coding and coding.dtype == dtype), None)

    def _rescaled(self, step: Operation) -> list[ir.Value]:
        """Take the Cast and Mul nodes after a MatMulInteger or a ConvInteger into its step."""
        value, factors, data = step.node.outputs[0], [], step.inputs[0]
        wanted = 2  # scales still to find: the activation's and the weight's
        while wanted > 0 and len(uses := value.consumers()) == 1 and not value.is_graph_output():
            node, is_sum = uses[0], self._dtypes.get(name_of(value)) == ir.DataType.INT32
            others = [other for other in node.inputs if other is not None and other is not value]
            if is_op(node, "Add") and is_sum and len(step.inputs) == 2 and others:
                step.inputs.append(Operand(others[0], None))
            elif is_op(node, "Mul") and not is_sum and len(others) == 1:
                parts = self._factors(others[0])
                factors += [part for part in parts if part in self._constants]
                is_fixed = data and data.coding and data.coding.scale is not None
                is_bare = data and data.tensor and not data.tensor.is_real
                wanted -= (
                    2 if is_fixed or (is_bare and others[0] in self._constants) else len(parts)
                )
            elif not (is_op(node, "Cast") and is_sum):
                break
            self._done.add(node)
            value = node.outputs[0]
        self._scale_bare_integers(step, factors)
        self._share_scale(step, factors)
        return [value]

    def _scale_bare_integers(self, step: Operation, factors: list[ir.Value]) -> None:
        """Find the scale of an input that was integers all along, as a table's rows are.

        The factor after the layer is then a constant. The input's scale is that of a
        DequantizeLinear of the same integers. Without one, it is the first scalar of the two that
        the factor is made of, as onnxruntime writes them.
        """
        data = step.inputs[0]
        if not (data and data.tensor and data.coding) or data.tensor.is_real or not factors:
            return
        decoders = [n for n in data.value.consumers() if is_op(n, "DequantizeLinear")]
        maker = factors[0].producer()
        parts = maker.inputs if maker is not None and is_op(maker, "Mul") else ()
        for factor in (*(node.inputs[1] for node in decoders), *parts):
            if (scale := self._constants.find(factor)) is not None and scale.size == 1:
                coding = replace(data.coding, scale=scale)
                self._adopt_coding(data, coding)
                step.inputs[0] = replace(data, coding=coding)
                return

    def _factors(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or value in self._constants or not is_op(node, "Mul"):
            return [value]
        return [part for part in node.inputs if part is not None]

    def _share_scale(self, step: Operation, factors: list[ir.Value]) -> None:
        """Give an integer layer's weight the constant part of the scale that follows the layer."""
        parts = [part.ravel() for part in map(self._constants.find, factors) if part is not None]
        if not parts:
            return
        scale = np.prod(np.broadcast_arrays(*parts), axis=0)
        for operand in step.inputs[:2]:
            if operand and operand.tensor and operand.coding and operand.coding.scale is not None:
                scale = scale / operand.coding.scale.ravel()
        for index, operand in enumerate(step.inputs[:2]):
            if operand and operand.tensor is None and operand.coding:
                step.inputs[index] = replace(operand, coding=replace(operand.coding, scale=scale))

    def _trace_codings(self) -> None:
        """Carry scales backwards through steps that only move integers, as to a Gather's table."""
        for step in reversed(self._steps):
            coding = step.outputs[0].coding if step.outputs else None
            source = step.input(0)
            if coding and source and not source.encoded and _passes_integers(step):
                if source.tensor is None:
                    rank = len(step.outputs[0].shape or ())
                    axis = coding.axis % max(rank, 1)
                    is_before_lookup = (
                        step.role is Role.LOOKUP and axis < step.attribute("axis", 0) % 2
                    )
                    coding = replace(coding, axis=axis if is_before_lookup else axis - rank)
                    step.inputs[0] = replace(source, coding=coding, encoded=True)
                elif source.tensor.dtype in _BYTES:
                    self._adopt_coding(source, coding)

    def _final(self, tensor: Tensor) -> Operand:
        final = operand = self._operands[tensor.value]
        while not operand.value.is_graph_output():
            users = [node for node in operand.value.consumers() if not is_op(node, "Shape", "Size")]
            after = self._conversions.shared(users)
            if after is None or after not in self._operands:
                break
            operand = self._operands[after]
            if not operand.encoded or (operand.coding and operand.coding.scale is not None):
                final = operand
        return final


def _passes_integers(step: Operation) -> bool:
    moves = rearranges(step.node) or role(step.node) is Role.POOL
    return moves or is_op(step.node, *_PASS_INTEGERS)


def _holds_stored_rows(tensor: Tensor) -> bool:
    """Whether it is integers that were looked up in a constant table."""
    step = tensor.step
    table = step.input(0) if step and step.role is Role.LOOKUP else None
    return table is not None and table.tensor is None and tensor.coding is not None
