"""The real values of a step's constants, however the file stores them."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qanalyze.execute.resuming import compute
from qanalyze.graph.operators import Role, is_known, is_op, role
from qanalyze.graph.traverse import input_at, name_of
from qanalyze.graph.weight_layout import WeightLayout, weight_axes
from qanalyze.matching.forms import form_of
from qanalyze.matching.steps import Operand, Operation
from qanalyze.matching.view import View
from qanalyze.metrics.figures import Array
from qanalyze.quant.coding import Coding


def real_constant(view: View, operand: Operand | None) -> Array | None:
    """A constant operand, dequantized with the file's own scales."""
    array = None if operand is None else view.constants.find(operand.value)
    if operand is None or array is None or operand.coding is None or not operand.encoded:
        return array
    return operand.coding.decode(array)


def weight_indices(step: Operation) -> list[int]:
    """The inputs of a step that are weights."""
    if step.multiplies:
        places = [0, 1]
    elif step.role is Role.RECURRENT:
        places = [1, 2]
    else:
        is_table = step.role is Role.LOOKUP and step.outputs[0].is_real
        places = [0] if is_table else [1] if step.op == "Attention" else []
    return [at for at in places if (operand := step.input(at)) and operand.tensor is None]


def weight(view: View, step: Operation, index: int) -> Array | None:
    """A weight in the layout that the float operator `step.plain` wants."""
    if is_known(step.node, "MatMulNBits") and not step.attribute("weight_prepacked", 0):
        return _unpack_blocks(view, step)
    if form_of(step.node).packed:
        return _read_back(view, step)
    array = real_constant(view, step.inputs[index])
    if array is not None and is_known(step.node, "DynamicQuantizeLSTM"):
        return array.swapaxes(1, 2)
    return array


def weight_coding(view: View, step: Operation, index: int) -> Coding | None:
    """How a constant input is stored, with axes as in `weight`. None for float32 or float64."""
    operand = step.input(index)
    if operand is None or operand.tensor is not None:
        return None
    if form_of(step.node).packed and index in weight_indices(step):
        return _packed_coding(view, step)
    if operand.coding is not None:
        return operand.coding
    return _upstream_coding(view, operand.value)


def _upstream_coding(view: View, value: ir.Value | None) -> Coding | None:
    """How the numbers are stored from which a constant is computed."""
    if value is None:
        return None
    if (node := value.producer()) is None or (source := input_at(node, 0)) is None:
        dtype = view.conversions.dtype(value)
        narrow = dtype is not None and dtype.is_floating_point() and dtype.bitwidth < 32
        return Coding(dtype, np.ones((), np.float32)) if dtype and narrow else None
    cast = next((n for n in _last_nodes(node) if is_op(n, "Cast")), node)
    for start in (cast, node):
        conversion = view.conversions.at(start)
        if conversion and conversion.coding and conversion.nodes[-1] is node:
            # A cast to 16 bits counts only if nothing coarser lies upstream of it.
            upstream_coding = _upstream_coding(view, source) if conversion.coding.is_half else None
            return upstream_coding or conversion.coding
    scales = is_op(node, "Mul") and node.inputs[1] in view.constants
    if not (scales or role(node) is Role.RESHAPE or is_op(node, "Transpose", "Cast")):
        return None
    coding = _upstream_coding(view, source)
    if coding and scales and coding.dtype.is_floating_point():
        return replace(coding, scale=view.constants.find(node.inputs[1]))
    if coding and is_op(node, "Transpose"):
        return coding.transposed(node.attributes.get_ints("perm") or (1, 0))
    return coding


def _last_nodes(node: ir.Node | None, count: int = 3) -> list[ir.Node]:
    """A node and those upstream of it along their first inputs, `count` nodes at most."""
    if node is None or not count:
        return []
    source = input_at(node, 0)
    return [node, *_last_nodes(None if source is None else source.producer(), count - 1)]


def _packed_coding(view: View, step: Operation) -> Coding:
    bits, block = step.attribute("bits", 4), step.attribute("block_size", 128)
    dtype = ir.DataType.UINT8 if bits > 4 else ir.DataType.UINT4
    axis = step.attribute("quantize_axis", 1) if step.op == "Gather" else 0
    qparams = _block_qparams(view, step) if is_known(step.node, "MatMulNBits") else None
    groups = view.constants.find(input_at(step.node, 4)) if qparams else None
    if groups is not None and (groups != np.arange(groups.size) // block).any():
        qparams = None  # these scales are for scattered inputs, not for blocks
    scale, zero_point = (part.T for part in qparams) if qparams else (None, None)
    return Coding(dtype, scale, zero_point, axis, block, (0, 2**bits - 1))


def channels_first(step: Operation, index: int, array: Array) -> Array:
    """A weight with its output channels along axis 0, so that Gemm's and MatMul's agree."""
    axis, _ = weight_axes(step.plain, index, array.ndim)
    alpha = step.attribute("alpha", 1.0) if step.op == "Gemm" else 1.0
    array = array if alpha == 1 else array * alpha
    return np.moveaxis(array, axis or 0, 0) if array.ndim else array


def gain(view: View, step: Operation) -> Array | None:
    """What a BatchNormalization, or a Mul or Div by a constant, multiplies each channel by."""
    if step.op == "BatchNormalization":
        gamma, variance = (real_constant(view, step.input(at)) for at in (1, 4))
        if gamma is None or variance is None:
            return None
        return np.asarray(gamma / np.sqrt(variance + np.float64(step.attribute("epsilon", 1e-5))))
    factor = real_constant(view, step.constant_term("Mul", "Div"))
    if factor is None or factor.size != max(factor.shape, default=1) or not factor.all():
        return None
    factor = factor.astype(np.float64).ravel()
    return factor if step.op == "Mul" else 1 / factor


def scaled(step: Operation, array: Array, factor: Array, *, inputs: bool = False) -> Array | None:
    """The weight (input 1) times `factor` on its output or input channels, if it fits them."""
    if factor.size == 1:
        return np.asarray(array * factor.item(), np.float32)
    layout = WeightLayout.of(step.plain, array.shape)
    if layout is None or factor.size != (layout.inputs if inputs else layout.outputs):
        return None
    scale = layout.scale_inputs if inputs else layout.scale_outputs
    return scale(array, factor).astype(np.float32)


def _unpack_blocks(view: View, step: Operation) -> Array | None:
    """Dequantize a MatMulNBits weight, whose output channels are blocks of packed integers."""
    packed, groups = (view.constants.find(input_at(step.node, at)) for at in (1, 4))
    qparams = _block_qparams(view, step)
    if packed is None or qparams is None:
        return None
    columns, block = step.attribute("K"), step.attribute("block_size")
    owner = np.arange(columns) // block if groups is None else groups[:columns]
    real = _unpack(step, packed, columns)
    real -= qparams[1][:, owner]
    real *= qparams[0][:, owner]
    return real.T


def _block_qparams(view: View, step: Operation) -> tuple[Array, Array] | None:
    """The scales and zero points of a MatMulNBits, as [output channel, block]."""
    scales, zeros = (view.constants.find(input_at(step.node, at)) for at in (2, 3))
    bits = step.attribute("bits", 4)
    if scales is None or 8 % bits:
        return None
    scales = scales.reshape(step.attribute("N"), -1).astype(np.float32)
    if zeros is None:
        zeros = np.full(scales.shape, 2 ** (bits - 1), np.float32)
    elif zeros.dtype == np.uint8:
        zeros = _unpack(step, zeros, scales.shape[1])
    return scales, zeros.reshape(scales.shape)


def _unpack(step: Operation, raw: Array, count: int) -> Array:
    """The first `count` integers of each output channel. The low bits of a byte come first."""
    rows, bits = step.attribute("N"), step.attribute("bits", 4)
    parts = (raw.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(parts.reshape(rows, -1)[:, :count], np.float32)


def _read_back(view: View, step: Operation) -> Array | None:
    """Have the operator unpack its weight: multiply by the identity, or look up every row."""
    (source, *_), stored = step.sources, view.constants.find(step.node.inputs[0])
    data = step.node.inputs[0 if stored is None else 1]
    dtype = source.dtype if stored is not None else step.outputs[0].dtype
    if dtype is None or source.shape is None or len(step.sources) > 1:
        return None
    if stored is None:
        asked: Array = np.eye(source.shape[-1], dtype=dtype.numpy())
    else:
        asked = np.arange(stored.shape[step.attribute("gather_axis", 0)], dtype=dtype.numpy())
    given = {name_of(data): asked}
    return np.asarray(compute(view.model, step.node.outputs[0], view.constants.runtime, given))
