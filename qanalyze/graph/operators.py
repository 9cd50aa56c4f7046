"""All that qanalyze knows about operators, as one table over a few behaviours."""

from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir


class Role(Enum):
    """What an operator does to its data."""

    CONVOLUTION = auto()
    PRODUCT = auto()
    """A matrix multiplication."""
    LOOKUP = auto()
    """Picks slices of its first input; an embedding when that is a constant table."""
    POOL = auto()
    RESHAPE = auto()
    """Keeps every element in its order."""
    MOVE = auto()
    """Moves, repeats or drops elements, and changes none."""
    JOIN = auto()
    ELEMENTWISE = auto()
    """Broadcasts its inputs against each other."""
    NORMALIZE = auto()
    """Keeps its input's shape, but an element depends on its neighbours."""
    REDUCE = auto()
    RECURRENT = auto()
    RANDOM = auto()
    QUANTIZED = auto()
    """Only a model that is already quantized has it."""
    OTHER = auto()


@dataclass(frozen=True)
class Operator:
    """One row of the table."""

    role: Role
    data: tuple[int, ...] | None = (0,)
    """The inputs that carry data rather than parameters. None stands for all."""
    bias: int | None = None
    keeps_scale: bool = False
    """Whether its outputs are some of its input values, and so can share their scale and zero
    point."""


def _rows(names: str, row: Operator) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), row)


OPERATORS: dict[str, Operator] = {
    **_rows("Conv ConvTranspose", Operator(Role.CONVOLUTION, (0, 1), bias=2)),
    "Gemm": Operator(Role.PRODUCT, (0, 1), bias=2),
    "MatMul": Operator(Role.PRODUCT, (0, 1)),
    "Gather": Operator(Role.LOOKUP, keeps_scale=True),
    **_rows("MaxPool GlobalMaxPool", Operator(Role.POOL, keeps_scale=True)),
    **_rows("AveragePool GlobalAveragePool LpPool GlobalLpPool", Operator(Role.POOL)),
    **_rows("Reshape Flatten Squeeze Unsqueeze Identity", Operator(Role.RESHAPE, keeps_scale=True)),
    **_rows(
        "Transpose Slice Split Expand Tile DepthToSpace SpaceToDepth",
        Operator(Role.MOVE, keeps_scale=True),
    ),
    **_rows("Pad Resize Upsample Trilu", Operator(Role.MOVE)),
    "Concat": Operator(Role.JOIN, None),
    **_rows(
        "Add Sub Mul Div Sum Mean Max Min Mod And Or Xor Equal Less Greater LessOrEqual "
        "GreaterOrEqual",
        Operator(Role.ELEMENTWISE, None),
    ),
    "Where": Operator(Role.ELEMENTWISE, (1, 2)),
    **_rows(
        "Abs Cast CastLike Ceil Celu Clip Cos Dropout Elu Erf Exp Floor Gelu HardSigmoid "
        "HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Not Pow PRelu Reciprocal Relu Round Selu "
        "Shrink Sigmoid Sign Sin Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu BiasGelu "
        "FastGelu QuickGelu",
        Operator(Role.ELEMENTWISE),
    ),
    **_rows(
        "BatchNormalization InstanceNormalization GroupNormalization LayerNormalization "
        "RMSNormalization LpNormalization MeanVarianceNormalization LRN Softmax LogSoftmax "
        "Hardmax CumSum SimplifiedLayerNormalization SkipLayerNormalization "
        "SkipSimplifiedLayerNormalization RotaryEmbedding",
        Operator(Role.NORMALIZE),
    ),
    **_rows(
        "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum "
        "ReduceLogSumExp ReduceSumSquare ArgMax ArgMin",
        Operator(Role.REDUCE),
    ),
    **_rows("LSTM GRU RNN", Operator(Role.RECURRENT, (0, 1, 2))),
    **_rows(
        "RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli Multinomial",
        Operator(Role.RANDOM, ()),
    ),
    **_rows(
        "QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul "
        "ConvInteger MatMulInteger QGemm QLinearAdd QLinearMul QAttention MatMulNBits "
        "MatMulBnb4 MatMulIntegerToFloat DynamicQuantizeMatMul DynamicQuantizeLSTM "
        "GatherBlockQuantized",
        Operator(Role.QUANTIZED),
    ),
}
_SCALING_NORMS = [f"{kind}Normalization" for kind in ("Layer", "Instance", "Group", "RMS", "Batch")]
_UNKNOWN = Operator(Role.OTHER, None)
_KNOWN_DOMAINS = ("", "ai.onnx", "com.microsoft")


def operator(node: ir.Node) -> Operator:
    """The table's row for a node. Operators of other domains are unknown, whatever their name."""
    return OPERATORS.get(node.op_type, _UNKNOWN) if node.domain in _KNOWN_DOMAINS else _UNKNOWN


def role(node: ir.Node) -> Role:
    """What a node does to its data."""
    return operator(node).role


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether `node` is one of these standard operators."""
    return node is not None and node.domain in ("", "ai.onnx") and node.op_type in op_types


def is_known(node: ir.Node | None, *op_types: str) -> bool:
    """Whether `node` is one of these operators, from ONNX or from onnxruntime's own domain."""
    return node is not None and node.domain in _KNOWN_DOMAINS and node.op_type in op_types


def multiplies(node: ir.Node) -> bool:
    """Whether a node is a Conv, ConvTranspose, Gemm or MatMul."""
    return role(node) in (Role.CONVOLUTION, Role.PRODUCT)


def rearranges(node: ir.Node) -> bool:
    """Whether a node only reshapes, moves, joins or picks the elements of its inputs."""
    return role(node) in (Role.RESHAPE, Role.MOVE, Role.JOIN, Role.LOOKUP)


def data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that carry data, with their positions."""
    wanted = operator(node).data
    return [
        (index, value)
        for index, value in enumerate(node.inputs)
        if value is not None and (wanted is None or index in wanted)
    ]


def quantized_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The inputs that a chip without floats reads as 8 or 16 bits: the data, and any factors."""
    scaled = is_op(node, "PRelu", "Pow", *_SCALING_NORMS) and len(node.inputs) > 1
    factor = node.inputs[1] if scaled else None
    return data_inputs(node) + ([] if factor is None else [(1, factor)])


def bias_index(node: ir.Node) -> int | None:
    """The position of the bias among the inputs of a Conv, a Gemm or a normalisation."""
    return 2 if is_op(node, *_SCALING_NORMS) else operator(node).bias
