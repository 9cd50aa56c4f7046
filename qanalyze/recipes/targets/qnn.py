"""Qualcomm's HTP, through onnxruntime's QNN execution provider."""

from qanalyze.recipes.targets.record import Target, words

_MOVES = "Reshape Transpose Gather Slice Split Pad Tile Expand MaxPool"
_COMMON_OPERATORS = f"""{_MOVES} Abs Add And ArgMax ArgMin AveragePool Cast Clip Concat Conv
ConvTranspose DepthToSpace Div Elu Equal Exp Flatten GatherND Gelu Gemm GlobalAveragePool
GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log LogSoftmax
LpNormalization MatMul Max Min Mul Not Or PRelu ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
Relu Resize Sigmoid Softmax SpaceToDepth Sqrt Squeeze Sub Tanh TopK Unsqueeze Where"""

QNN = Target(
    name="qnn",
    runtime="qnn",
    storage="mixed",
    activations=words("uint8 uint16"),
    weights=words("int8 uint8 int4"),
    symmetric_weights=True,
    per_channel=words("Conv ConvTranspose Gemm"),
    block_sizes=[],
    bias="int32",
    least_range=1e-4,
    shared_grid=words(f"{_MOVES} ReduceMax ReduceMin"),
    fixed_grids={"Sigmoid": {"uint16": (2**-16, 0)}, "Tanh": {"uint16": (2**-15, 32768)}},
    narrow_operands=["MatMul"],
    operators=words(
        f"""{_COMMON_OPERATORS} Asin Atan BatchNormalization Ceil Cos CumSum Floor
        GatherElements GridSample GroupNormalization InstanceNormalization LayerNormalization
        LRN Mean Neg Pow Reciprocal ReduceL2 RMSNormalization Round ScatterElements ScatterND
        Sign Sin Softplus Sum Upsample Xor"""
    ),
    only_qdq=True,
    static_shapes=True,
    fallback="int16",
)
