"""Runtimes that compute only in int8: LiteRT (TFLite), TFLite Micro and CMSIS-NN."""

from qanalyze.recipes.targets.record import Target, words

_MOVES = "Reshape Transpose Gather Slice Split Pad Tile Expand MaxPool"
_OPERATORS = f"""{_MOVES} Abs Add And ArgMax ArgMin AveragePool Cast Clip Concat Conv ConvTranspose
DepthToSpace Div Elu Equal Exp Flatten GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater
GreaterOrEqual HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization
MatMul Max Min Mul Not Or PRelu ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Resize
Sigmoid Softmax SpaceToDepth Sqrt Squeeze Sub Tanh TopK Unsqueeze Where"""
_UNIT, _SIGNED_UNIT = (1 / 256, -128), (1 / 128, 0)

FULL_INT8 = Target(
    name="full-int8",
    runtime="litert",
    activations=["int8"],
    weights=["int8"],
    symmetric_weights=True,
    narrow_weights=True,
    per_channel=words("Conv ConvTranspose Gemm MatMul"),
    block_sizes=[],
    bias="int32",
    shared_grid=words(
        f"""{_MOVES} AveragePool Concat DepthToSpace Flatten GlobalAveragePool GlobalMaxPool
        Max Min ReduceMax ReduceMin Resize SpaceToDepth Squeeze Unsqueeze"""
    ),
    fixed_grids={
        "Sigmoid": {"int8": _UNIT},
        "Softmax": {"int8": _UNIT},
        "Tanh": {"int8": _SIGNED_UNIT},
        "LpNormalization": {"int8": _SIGNED_UNIT},
        "LogSoftmax": {"int8": (1 / 16, 127)},
    },
    operators=words(_OPERATORS),
    only_qdq=True,
)
