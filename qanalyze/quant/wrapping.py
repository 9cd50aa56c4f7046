"""The placement for chips without floats: a quantizer on every input and output of each node."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import is_op, multiplies, quantized_inputs
from qanalyze.graph.traverse import input_at, name_of
from qanalyze.graph.weights import float_constant
from qanalyze.quant.plan import ActivationQuantizer, NodeQuantConfig
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.schemes import Scheme
from qanalyze.recipes.targets import Target
from qanalyze.rewrite.fusion import Unit, clamp_limits


@dataclass(eq=False)
class _SharedParams:
    """A set of tensors that must share one scale. Merged sets have the same root (union-find)."""

    format: Format
    covers: list[str | float] = field(default_factory=list)
    fixed: tuple[float, int] | None = None
    clamp: tuple[float, float] = (-math.inf, math.inf)
    parent: "_SharedParams | None" = None

    @property
    def root(self) -> "_SharedParams":
        qparams = self
        while qparams.parent is not None:
            qparams = qparams.parent
        return qparams


def weight_format(node: ir.Node, index: int, format: Format, target: Target) -> Format:
    """Coarsen `format`'s scales to what the target supports for this weight."""
    array = np.asarray(float_constant(node.inputs[index]))
    is_matrix = is_op(node, "Gemm", "MatMul") and (index, array.ndim) == (1, 2)
    if format.block_size and target.block_sizes is not None:
        summed = array.shape[node.attributes.get_int("transB", 0)] if is_matrix else 1
        if not is_matrix or summed % format.block_size:
            format = replace(format, bits=8, per="channel", block_size=None)
    listed = target.per_channel is None or node.op_type in target.per_channel
    # The groups of a ConvTranspose would share each scale, which runtimes do not expect.
    listed &= not (is_op(node, "ConvTranspose") and node.attributes.get_int("group", 1) > 1)
    if format.per == "channel" and not (
        listed and (is_matrix or not is_op(node, "Gemm", "MatMul"))
    ):
        return replace(format, per="tensor")
    return format


class Wrapping:
    """Places quantizers on the units in graph order. Shared scales are known only at the end."""

    def __init__(
        self, target: Target, types: Mapping[str, str], varies: Callable[[ir.Value], bool]
    ) -> None:
        self._target, self._types, self._varies = target, types, varies
        self._all_qparams: dict[tuple[str, Format], _SharedParams] = {}

    def plan(
        self, units: Sequence[tuple[Unit, Scheme]], spared: Collection[str]
    ) -> list[NodeQuantConfig]:
        """Make the config of each unit. The tensors in `spared` get no quantizer."""
        placed = [(unit, scheme, *self._place(unit, scheme)) for unit, scheme in units]
        configs = []
        for unit, scheme, inputs, outputs in placed:
            head = unit.head
            read = {i: self._quantizer(name_of(head.inputs[i]), g) for i, g in inputs.items()}
            given = [self._quantizer(tensor, qparams) for tensor, qparams in outputs.items()]
            weights, operands = self._constants(head, scheme)
            config = NodeQuantConfig(
                unit.name,
                head.op_type,
                name_of(unit.outputs[0]),
                {index: q for index, q in read.items() if q.tensor not in spared},
                weights,
                [quantizer for quantizer in given if quantizer.tensor not in spared],
                operands=operands,
            )
            if config.quantizers or config.weights:
                configs.append(config)
        return configs

    def _place(
        self, unit: Unit, scheme: Scheme
    ) -> tuple[dict[int, _SharedParams], dict[str, _SharedParams]]:
        head, format, target = unit.head, scheme.activations, self._target
        if format == FLOAT or is_op(head, "Cast", "Shape", "Size"):
            return {}, {}
        inputs = {}
        for index, value in quantized_inputs(head):
            narrow = index == 1 and head.op_type in target.narrow_operands
            if self._varies(value):
                inputs[index] = self._qparams(
                    name_of(value), replace(format, bits=8) if narrow else format
                )
        used = (v for v in unit.outputs if self._varies(v) and (v.uses() or v.is_graph_output()))
        outputs = {name_of(value): self._qparams(name_of(value), format) for value in used}
        for qparams in outputs.values():
            qparams.clamp = clamp_limits(unit.nodes[-1])
        fixed = target.fixed_grids.get(head.op_type, {}).get(target.type_of(format, weight=False))
        if fixed is not None:
            shift = 0 if target.storage == "signed" else 2 ** (format.bits - 1)
            for qparams in outputs.values():
                qparams.fixed = fixed[0], fixed[1] - shift
        if outputs and head.op_type in target.shared_grid:
            self._share(head, inputs, outputs)
        return inputs, outputs

    def _share(
        self, node: ir.Node, inputs: dict[int, _SharedParams], outputs: dict[str, _SharedParams]
    ) -> None:
        """Give a node's inputs and outputs one scale and zero point.

        An input whose scale is fixed by the target is requantized first, unless it is the only one.
        """
        values = [value for _, value in quantized_inputs(node)]
        if is_op(node, "Pad") and (fill := input_at(node, 2)):
            values.append(fill)
        arrays = [a for a in map(float_constant, values) if a is not None and a.size]
        ends = [float(end) for array in arrays for end in (array.min(), array.max()) if end]
        if ends or len(inputs) > 1:
            for index, qparams in inputs.items():
                if qparams.root.fixed:
                    inputs[index] = _SharedParams(qparams.format, [name_of(node.inputs[index])])
        first, *others = dict.fromkeys(qparams.root for qparams in (inputs or outputs).values())
        first.covers += ends
        if ends or others:
            first.clamp = -math.inf, math.inf
        for other in others:
            first.covers += other.covers
            other.parent = first
        for qparams in outputs.values():
            qparams.parent = None if qparams is first else first

    def _constants(
        self, node: ir.Node, scheme: Scheme
    ) -> tuple[dict[int, Format], dict[int, Format]]:
        """The formats of a node's weights, and those of its other constant operands."""
        weights, operands, signed = {}, {}, self._target.storage == "signed"
        for index, value in quantized_inputs(node):
            if (array := float_constant(value)) is None or not array.size:
                continue
            if multiplies(node) or (index and node.op_type.endswith("Normalization")):
                format = weight_format(node, index, scheme.weights, self._target)
                factor = Format(symmetric=signed, pow2=self._target.pow2_scales)
                weights[index] = format if multiplies(node) else factor
            elif scheme.activations != FLOAT:
                narrow = index == 1 and node.op_type in self._target.narrow_operands
                operands[index] = (
                    replace(scheme.activations, bits=8) if narrow else scheme.activations
                )
        return {i: format for i, format in weights.items() if scheme.weights != FLOAT}, operands

    def _qparams(self, tensor: str, format: Format) -> _SharedParams:
        return self._all_qparams.setdefault((tensor, format), _SharedParams(format, [tensor]))

    def _quantizer(self, tensor: str, qparams: _SharedParams) -> ActivationQuantizer:
        root, dtype = qparams.root, self._types[tensor]
        source, *covers = root.covers
        return ActivationQuantizer(
            tensor, qparams.format, str(source), dtype, tuple(covers), root.fixed, root.clamp
        )
