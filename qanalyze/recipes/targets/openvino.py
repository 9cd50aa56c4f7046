"""Intel's OpenVINO on a CPU.

The operators and limits are those of OpenVINO 2026.5. They also rule out what it compiles but
computes wrongly. `tests/targets/test_sweeps.py` compares them with its compiler.
"""

from dataclasses import replace

from qanalyze.recipes.targets.record import Limit, Target, words

_STANDARD = words(
    """Abs Acos Acosh Add Affine AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention
    AveragePool BatchNormalization BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    BlackmanWindow Cast CastLike Ceil Celu CenterCropPad Clip Col2Im Compress Concat Constant
    ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh Crop CumSum DFT DeformConv DepthToSpace
    Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU
    Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish
    Hardmax If ImageScaler InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu
    Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul MatMulInteger Max MaxPool
    MaxRoiPool MaxUnpool Mean MeanVarianceNormalization Min Mish Mod Mul Multinomial Neg
    NegativeLogLikelihoodLoss NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QLinearConv
    QLinearMatMul RMSNormalization RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign
    RotaryEmbedding Round STFT Scan Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin
    Sinh Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub
    Sum Swish Tan Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze
    Upsample Where Xor"""
)
_OF_OTHER_DOMAINS = words(
    """BiasAdd BiasGelu BifurcationDetector DynamicQuantizeLSTM DynamicQuantizeMatMul
    EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul GatherBlockQuantized GroupNorm
    GroupQueryAttention MatMulIntegerToFloat MatMulNBits MultiHeadAttention Normalizer QLinearAdd
    QLinearAveragePool QLinearConcat QLinearLeakyRelu QLinearMul QLinearReduceMean QLinearSigmoid
    QLinearSoftmax QLinearWhere QuickGelu SimplifiedLayerNormalization SkipLayerNormalization
    SkipSimplifiedLayerNormalization"""
)
_ON_SEQUENCES = words(
    """ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SplitToSequence"""
)
"""It has no sequences at run time, but rewrites the usual patterns of these."""
_WAYS = words("half_pixel pytorch_half_pixel tf_half_pixel_for_nn asymmetric align_corners")

OPENVINO = Target(
    name="openvino",
    runtime="openvino",
    placement="fused",
    float_outputs=True,
    integer_deconvolution=True,
    storage="mixed",
    activations=words("uint8 int8 float"),
    weights=words("int8 uint8 float"),
    weights_only=words("int4 uint4"),
    channel_activations=True,
    block_sizes=[32, 16, 64, 128, 256],
    pairs="channels",
    operators=[*_STANDARD, *_OF_OTHER_DOMAINS, *_ON_SEQUENCES],
    limits=[
        Limit(["GridSample", "QLinearConv", "Unique"], {"domain": ["ai.onnx"]}),
        Limit(["Conv", "ConvTranspose"], {"rank": [3, 4, 5]}),
        Limit(["GridSample"], {"rank": [4]}),
        Limit(["Pad"], {"mode": ["constant", "reflect", "edge"]}),
        Limit(["Resize"], {"coordinate_transformation_mode": [*_WAYS]}),
        Limit(["GatherBlockQuantized"], {"unstored_inputs": [1]}),
        Limit(["LSTM", "GRU"], {"quantized_inputs": [0]}),
        Limit(None, {"last_block": ["whole"]}),
        Limit(["MaxPool", "Split", "TopK", "Unique"], {"activations": ["uint8", "int8", "float"]}),
        Limit(
            ["Conv"],
            {"weight_zero_points": ["other"]},
            where={"activations": ["uint8"], "weights": ["uint8"]},
        ),
        Limit(
            ["AveragePool"],
            {"count_include_pad": [0]},
            where={"activation_zero_points": ["other"], "padded": ["yes"]},
        ),
        Limit(["Pad"], {"pad_value": [0]}, where={"activations": ["uint8", "int8"]}),
    ],
    advisory=["type", "granularity"],
    fallback="float",
)
EARLIER_OPENVINO = replace(
    OPENVINO,
    float_outputs=False,
    integer_deconvolution=False,
    operators=None,
    limits=[],
)
