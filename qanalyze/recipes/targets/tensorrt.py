"""NVIDIA's TensorRT, with explicit quantization.

Nothing here was run. The types follow "Quantization Schemes" in TensorRT's manual, and the
operators and limits follow the list that its ONNX parser publishes for version 10.15.
"""

from dataclasses import replace

from qanalyze.recipes.targets.record import FP4, Limit, Target, words

_OPERATORS = words(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BlackmanWindow Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape
    Conv ConvTranspose Cos Cosh CumSum DeformConv DepthToSpace Div Dropout Einsum Elu Equal Erf Exp
    Expand EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GRU
    HammingWindow HannWindow Hardmax HardSigmoid HardSwish If ImageScaler InstanceNormalization
    IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization
    LpPool LRN LSTM MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg
    NonMaxSuppression NonZero Not OneHot Or Pad ParametricSoftplus Pow PRelu RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Resize ReverseSequence RMSNormalization RNN RoiAlign
    RotaryEmbedding Round ScaledTanh Scan Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign
    Sin Sinh Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze STFT Sub Sum Tan Tanh
    TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor"""
)
_ITS_OWN = words(
    """TRT_FP4DynamicQuantize TRT_MXFP8DynamicQuantize TRT_MXFP8QuantizeLinear
    TRT_MXFP8DequantizeLinear TRT_FP8QuantizeLinear TRT_FP8DequantizeLinear TRT_INT4QuantizeLinear
    TRT_INT4DequantizeLinear"""
)
_REDUCTIONS = [name for name in _OPERATORS if name.startswith("Reduce")]
_WAYS = words("half_pixel pytorch_half_pixel tf_half_pixel_for_nn asymmetric align_corners")

TENSORRT = Target(
    name="tensorrt",
    placement="inputs",
    activations=["int8", "fp8-e4m3", FP4, "float"],
    weights=["int8", "fp8-e4m3", FP4, "float"],
    weights_only=["int4"],
    symmetric_activations=True,
    symmetric_weights=True,
    block_sizes=[64, 128],
    blocks_by_type={"int4": [64, 128], FP4: [16], "fp8-e4m3": [0, 32]},
    bias="float",
    operators=[*_OPERATORS, *_ITS_OWN],
    limits=[
        # onnxruntime has other operators under the same names, such as its Attention.
        Limit(_OPERATORS, {"domain": ["ai.onnx"]}),
        Limit(["MaxPool", "AveragePool", "LpPool"], {"dilations": [1]}),
        Limit(["MaxPool", "LayerNormalization", "Attention"], {"outputs": [0]}),
        Limit(["Attention"], {"rank": [4], "input_count": [3, 4]}),
        Limit(["GridSample"], {"rank": [4]}),
        Limit(["LSTM"], {"input_forget": [0], "layout": [0]}),
        Limit(["Resize"], {"coordinate_transformation_mode": [*_WAYS], "antialias": [0]}),
        Limit(["Resize"], {"mode": ["nearest", "linear"], "keep_aspect_ratio_policy": ["stretch"]}),
        Limit(["ScatterND"], {"reduction": ["none"]}),
        Limit(["TopK"], {"sorted": [1]}),
        Limit(["CumSum", "Squeeze", "Unsqueeze", *_REDUCTIONS], {"computed_inputs": [0]}),
    ],
    only_qdq=True,
    fallback="float",
)
EARLIER_TENSORRT = replace(TENSORRT, blocks_by_type={}, operators=None, limits=[])
