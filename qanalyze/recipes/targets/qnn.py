"""Qualcomm's HTP, through onnxruntime's QNN execution provider.

The operators and limits are what the compilers in onnxruntime-qnn 2.7 and 2.9 both take, for their
default chip. They also rule out what one of them compiles but computes wrongly.
`tests/targets/test_sweeps.py` compares them with the compiler that is installed.
"""

from dataclasses import replace

from qanalyze.recipes.targets.record import Limit, Target, Values, words

_MOVES = words("Reshape Transpose Gather Slice Split Pad Tile Expand MaxPool ReduceMax ReduceMin")
_PICKS = words("Gather GatherElements ScatterElements SpaceToDepth")
_LAYERS = words("Conv ConvTranspose Gemm MatMul")
_NORMS = [f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "RMS")]
_UP_TO_RANK_4 = words(
    """ArgMax ArgMin Asin Atan BatchNormalization Ceil Cos Elu Floor Gelu GlobalMaxPool HardSwish
    InstanceNormalization LayerNormalization Log LogSoftmax LpNormalization LRN MaxPool Neg
    ReduceL2 Round Sign Sin Softplus Sqrt Tan Tanh TopK"""
)
_OPERATORS = words(
    """Abs Add And Attention AveragePool Cast Clip Concat CumSum DepthToSpace Div Einsum Equal Exp
    Flatten GatherND GlobalAveragePool Greater GreaterOrEqual GridSample HardSigmoid IsNaN LeakyRelu
    Less LessOrEqual LpPool Max Mean Min Mul Not OneHot Or Pow PRelu Reciprocal ReduceMean
    ReduceSum Relu Resize ScatterND Sigmoid Softmax Squeeze Sub Sum Swish Unsqueeze Upsample
    Where Xor"""
)
_REDUCTIONS = words("ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum")
_WAY = "coordinate_transformation_mode"
_CENTRED: Values = ["half_pixel", "pytorch_half_pixel", "align_corners"]

_SHAPES_AND_ATTRIBUTES = [
    Limit(None, {"rank": [0, 1, 2, 3, 4, 5]}, where={"shuffle": ["no"]}),
    Limit(None, {"rank": [0, 1, 2, 3, 4, 5, 6]}, where={"shuffle": ["yes"]}),
    Limit(_UP_TO_RANK_4, {"rank": [0, 1, 2, 3, 4]}),
    Limit(["Attention"], {"domain": ["ai.onnx"]}),
    Limit(["MaxPool", "AveragePool", "ConvTranspose"], {"dilations": [1]}),
    Limit(["MaxPool"], {"outputs": [0]}),
    Limit(["AveragePool"], {"last_window": ["whole"]}),
    Limit(["Pad"], {"mode": ["constant", "reflect", "edge"], "input_count": [1, 2, 3]}),
    Limit(["Pad"], {"mode": ["constant"]}, where={"rank": [5]}),
    Limit(["Resize"], {"rank": [3, 4, 5], "changed_axes": [2, 3, 4], "antialias": [0]}),
    Limit(["Resize"], {"rank": [4]}, where={"mode": ["nearest"], _WAY: _CENTRED}),
    Limit(["Resize"], {_WAY: [*_CENTRED, "asymmetric"]}),
    Limit(
        ["Resize"], {"nearest_mode": ["floor"]}, where={"mode": ["nearest"], _WAY: ["asymmetric"]}
    ),
    Limit(
        ["Resize"],
        {"nearest_mode": ["round_prefer_floor", "round_prefer_ceil"]},
        where={"mode": ["nearest"], _WAY: _CENTRED},
    ),
    Limit(["GridSample"], {"mode": ["linear", "bilinear", "nearest"]}),
    Limit(["Gemm"], {"alpha": [1], "beta": [1]}),
    Limit(["LpNormalization"], {"p": [2]}),
    Limit(["LayerNormalization", "RMSNormalization"], {"axis": [-1]}),
    Limit(["ArgMax", "ArgMin"], {"select_last_index": [0]}),
    Limit(["ScatterElements"], {"reduction": ["none", "add", "mul", "max"]}),
    Limit(["ScatterND"], {"reduction": ["add", "mul"]}),
    Limit(["Einsum"], {"matrix_product": ["yes"]}),
    Limit(["CumSum"], {"axis": [-1], "exclusive": [0], "reverse": [0]}),
    Limit(_REDUCTIONS, {"noop_with_empty_axes": [0]}, where={"input_count": [1]}),
    Limit(
        [*words("Clip CumSum Expand Pad Reshape Resize Slice Tile TopK"), *_REDUCTIONS],
        {"computed_inputs": [0]},
    ),
]

_KINDS = ("uint8", "int8", "uint16", "int16", "float")
_LACKING = {
    "int8": """BatchNormalization CumSum GatherElements GridSample HardSigmoid InstanceNormalization
        LayerNormalization LeakyRelu LogSoftmax LRN Neg RMSNormalization ScatterElements Softmax""",
    "uint16": "Einsum LRN",
    "int16": """Abs ArgMax ArgMin Asin Atan AveragePool BatchNormalization Ceil Clip Cos CumSum
        DepthToSpace Einsum Exp Expand Floor GatherElements GlobalAveragePool GridSample HardSigmoid
        HardSwish InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax LRN Min Neg Pow
        PRelu ReduceMin Resize Round ScatterElements Sign Sin SpaceToDepth Tile""",
    "float": """Asin Atan CumSum Elu Gather GatherElements Gelu GridSample HardSigmoid
        InstanceNormalization LpNormalization RMSNormalization Round ScatterElements Where""",
}
"""For a type of activations, the operators that have no kernel for it."""
_NARROW_WEIGHTS: Values = ["int8", "uint8", "int4", "uint4"]
_PER_CHANNEL: dict[str, Values] = {"weight_scales": ["channel"]}

_TYPES = [
    Limit(None, {"activations": [*_KINDS], "weights": [*_NARROW_WEIGHTS, "int16", "uint16"]}),
    *(
        Limit(words(names), {"activations": []}, where={"activations": [kind]})
        for kind, names in _LACKING.items()
    ),
    Limit(None, {"bias": ["float"], "weight_scales": ["tensor"]}, where={"activations": ["float"]}),
    Limit(_LAYERS, {"weights": _NARROW_WEIGHTS}, where={"activations": ["uint8", "uint16"]}),
    Limit(_LAYERS, {"weights": ["int8", "int4"]}, where={"activations": ["int16"]}),
    Limit(_LAYERS, {"weights": ["int8", "int4"], "weight_zero_points": ["zero"]}, _PER_CHANNEL),
    Limit(_LAYERS, {"weights": ["int8"]}, where={"activations": ["int8"], **_PER_CHANNEL}),
    Limit(["ConvTranspose"], {"weights": ["int8"]}, where={"activations": ["int8"]}),
    Limit(["MatMul"], {"rank": [1, 2, 3, 4]}, where={"weights": _NARROW_WEIGHTS}),
    Limit(["MatMul"], {"computed_inputs": [0]}, where={"activations": ["int16"]}),
    Limit(["MatMul"], {"second_input": _NARROW_WEIGHTS}, where={"activations": ["uint16"]}),
    Limit(
        words("Add Sub Mul Div"),
        {"second_input": ["uint8", "uint16"]},
        where={"activations": ["uint8"]},
    ),
    Limit(["PRelu"], {"second_input": ["uint8", "int8"]}),
    Limit(["LayerNormalization"], {"weights": ["uint8"]}, {"activations": ["uint8", "uint16"]}),
    Limit(["ConvTranspose", "LayerNormalization", "Gather"], {"activation_types": ["same"]}),
    Limit(_PICKS, {"activation_scales": ["same"]}),
]

QNN = Target(
    name="qnn",
    runtime="qnn",
    storage="mixed",
    activations=words("uint8 uint16"),
    weights=words("int8 uint8 int4"),
    symmetric_weights=True,
    per_channel=_LAYERS,
    block_sizes=[],
    bias="int32",
    least_range=1e-4,
    shared_grid=sorted({*_MOVES, *_PICKS}),
    fixed_grids={"Sigmoid": {"uint16": (2**-16, 0)}, "Tanh": {"uint16": (2**-15, 32768)}},
    narrow_operands=["MatMul", "PRelu"],
    operators=sorted({*_MOVES, *_PICKS, *_LAYERS, *_NORMS, *_UP_TO_RANK_4, *_OPERATORS}),
    limits=[*_SHAPES_AND_ATTRIBUTES, *_TYPES],
    advisory=words("negative-index float type mixed-types zero-point bias shared-grid fixed-grid"),
    only_qdq=True,
    static_shapes=True,
    fallback="int16",
)
EARLIER_QNN = replace(
    QNN,
    per_channel=words("Conv ConvTranspose Gemm"),
    shared_grid=_MOVES,
    narrow_operands=["MatMul"],
    operators=None,
    limits=[],
)
