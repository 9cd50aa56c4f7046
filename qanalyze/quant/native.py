"""Weights for onnxruntime's own operators, MatMulNBits and GatherBlockQuantized.

They read the integers as they are stored, so the model stays small in memory, and a single token
takes less time than in float. Both have a matrix as [output channel, block, packed integers].
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import input_at
from qanalyze.graph.weight_layout import weight_axes
from qanalyze.graph.weights import float_constant, is_embedding
from qanalyze.metrics.figures import Array
from qanalyze.quant.compact import LEAST_HALF_SCALES
from qanalyze.quant.emit import NodeBuilder
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.formats import Format

DOMAIN = "com.microsoft"
NATIVE_OPSET = 11  # the standard opset that a model with these operators needs
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_FOR_CHANNELS = 64
"""The block size for a per-channel format. The kernel also rounds each block of its input to 8
bits, so a block should not be long."""
_MOST_PADDING = 1 / 3
_PROBED = 1024  # about this many values are sampled for a weight's mean magnitude
# If that mean lies between these two, the weight's scales fit well within float16.
_LEAST_USUAL = 1e-3
_MOST_USUAL = 10.0
_INT8_INPUTS = 4
"""The accuracy_level for 8-bit inputs. At any other, 8-bit weights are unpacked on every run."""


def has_native_form(format: Format) -> bool:
    """Whether MatMulNBits and GatherBlockQuantized support this format."""
    return format.type == "int" and format.bits <= 8 and format.block_size in _BLOCK_SIZES


def native_format(node: ir.Node, index: int, format: Format) -> Format | None:
    """The format in which a native operator would have this weight. None if none can."""
    weight = float_constant(node.inputs[index])
    if weight is None or weight.ndim != 2 or weight.dtype == np.float64 or not _fits(node, index):
        return None
    if format.type != "int" or format.per == "tensor" or format.pow2:
        return None
    length = weight.shape[weight_axes(node, index, 2)[1] or 0]
    dividing = (size for size in _BLOCK_SIZES[::-1] if size <= _FOR_CHANNELS and not length % size)
    size = format.block_size or next(dividing, _FOR_CHANNELS if length > _FOR_CHANNELS * 3 else 16)
    size = min([size, *(whole for whole in _BLOCK_SIZES if whole >= length)])
    # At 8 bits a zero point gains less than its bytes would elsewhere.
    symmetric = format.bits > 4
    # onnxruntime 1.24 misreads a table's zero points if a row has an odd number of them.
    symmetric |= is_op(node, "Gather") and -(-length // size) % 2 == 1
    found = replace(format, per="block", block_size=size, symmetric=symmetric)
    return found if has_native_form(found) and -length % size <= _MOST_PADDING * length else None


def suits_half_scales(node: ir.Node, index: int, format: Format) -> bool:
    """Whether to store a weight's scales in float16: it is float16, or has many that fit well."""
    weight = np.asarray(float_constant(node.inputs[index]))
    if weight.dtype == np.float16 or weight.size < LEAST_HALF_SCALES * (format.block_size or 1):
        return bool(weight.dtype == np.float16)
    usual = np.abs(weight.flat[:: weight.size // _PROBED | 1]).mean()
    return bool(_LEAST_USUAL < usual < _MOST_USUAL)


def _fits(node: ir.Node, index: int) -> bool:
    if is_op(node, "Gemm") and index == 1:
        plain = all(node.attributes.get_float(key, 1.0) == 1 for key in ("alpha", "beta"))
        bias, weight = input_at(node, 2), np.asarray(float_constant(node.inputs[1]))
        outputs = weight.shape[weight_axes(node, 1, 2)[0] or 0]
        by_output = bias is None or np.shape(float_constant(bias)) == (outputs,)  # type: ignore[arg-type]
        return plain and by_output and not node.attributes.get_int("transA", 0)
    by_row = is_embedding(node) and not node.attributes.get_int("axis", 0)
    return by_row or (is_op(node, "MatMul") and index == 1)


@dataclass(frozen=True)
class NativeWeight:
    """A stored matrix: its integers, scales and any zero points."""

    parts: list[ir.Value]
    format: Format
    outputs: int
    length: int
    """The length of the axis that is summed over."""


def packed_codes(codes: Array, qparams: QuantParams) -> Array:
    """Pack a matrix's signed integers as uint8 [outputs, blocks, bytes]."""
    rows, size = np.moveaxis(codes, qparams.axis or 0, -1), qparams.format.block_size or 1
    return _packed(rows, qparams.format, size).reshape(len(rows), -(-rows.shape[1] // size), -1)


def packed_parameters(qparams: QuantParams, dtype: np.dtype[np.generic]) -> dict[str, Array]:
    """The scales and any zero points, by output channel.

    The scales must be stored in the input's type. If they come from a Cast, MatMulNBits gives wrong
    values unless the optimiser has folded that Cast.
    """
    scale, zero_point = (
        np.moveaxis(x, qparams.axis or 0, -1) for x in (qparams.scale, qparams.zero_point)
    )
    found = {"scale": np.ascontiguousarray(scale, dtype)}
    if not qparams.format.symmetric:
        found["zero_point"] = _packed(zero_point, qparams.format, 8 // _width(qparams.format))
    return found


def _width(format: Format) -> int:
    return format.container_bits(weight=True)


def _packed(rows: Array, format: Format, multiple: int) -> Array:
    """Pack rows as unsigned, padded to a `multiple`. Of two 4-bit integers, the first is low."""
    width = _width(format)
    values = np.zeros((len(rows), rows.shape[1] + -rows.shape[1] % multiple), np.uint8)
    values[:, : rows.shape[1]] = rows.astype(np.int8, copy=False).view(np.uint8)
    values += np.uint8(1 << width - 1)
    return values if width == 8 else np.asarray(values[:, ::2] | values[:, 1::2] << 4)


def middle_zero_points(qparams: QuantParams, builder: NodeBuilder) -> ir.Value:
    """Make a symmetric table's zero points with a ConstantOfShape, so that they take no room.

    They cannot be left out: onnxruntime's CPU kernel then assumes the middle value, but its CUDA
    kernel has assumed 0.
    """
    by_row = np.moveaxis(qparams.zero_point, qparams.axis or 0, -1)
    packed = _packed(by_row, qparams.format, 8 // _width(qparams.format))
    shape = builder.constant("zero_point_shape", np.array(packed.shape, np.int64))
    return builder.node("ConstantOfShape", [shape], value=ir.tensor(packed[0, :1].copy()))


def read_natively(node: ir.Node, weight: NativeWeight, builder: NodeBuilder) -> None:
    """Turn a MatMul, Gemm or Gather into the operator that reads `weight`."""
    (codes, *parameters), size = weight.parts, weight.format.block_size or 1
    attributes = {"bits": _width(weight.format), "block_size": size}
    inputs: list[ir.Value | None]
    if is_lookup := is_op(node, "Gather"):
        rows = builder.constant("shape", np.array([weight.outputs, -1], np.int64))
        inputs = [builder.node("Reshape", [codes, rows]), node.inputs[1], *parameters]
        attributes |= {"gather_axis": 0, "quantize_axis": 1}
    else:
        inputs = [node.inputs[0], codes, *parameters]
        if (bias := input_at(node, 2)) is not None:
            inputs += [*[None] * (5 - len(inputs)), bias]
        attributes |= {"K": weight.length, "N": weight.outputs, "accuracy_level": _INT8_INPUTS}
    node.domain, node.op_type = DOMAIN, "GatherBlockQuantized" if is_lookup else "MatMulNBits"
    node.attributes.clear()
    node.attributes.update({key: ir.AttrInt64(key, x) for key, x in attributes.items()})
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    builder.feed(0, node.inputs[0] or codes)
    if is_lookup and weight.length % size:
        builder.nodes.clear()
        ends = {"start": 0, "end": weight.length, "axis": -1}
        limits = [builder.constant(part, np.array([at], np.int64)) for part, at in ends.items()]
        builder.take_over(node.outputs[0], builder.node("Slice", [node.outputs[0], *limits]))
        node.outputs[0].shape = None
