"""Graphs of one operator between quantizers, over operators, attributes, ranks and types."""

from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import onnx

from qanalyze.recipes.targets.record import words
from tests import kit
from tests.kit import node, normal

IMAGE, ROWS, LINE, VOLUME = (1, 4, 6, 6), (1, 6, 32), (1, 4, 6), (1, 4, 4, 4, 4)
TYPES = {name: np.dtype(name) for name in ("uint8", "int8", "uint16", "int16", "int32")}
TYPES |= {"int4": np.dtype(ml_dtypes.int4), "uint4": np.dtype(ml_dtypes.uint4)}
TYPES |= {"fp8": np.dtype(ml_dtypes.float8_e5m2)}


@dataclass(frozen=True)
class Stored:
    """A constant behind a DequantizeLinear. With an `axis`, it has a scale for each slice."""

    shape: tuple
    type: str = "int8"
    axis: int | None = None
    block: int = 0
    zero: int = 0
    scale: float = 0.002


@dataclass(frozen=True)
class Fed:
    """An input of the graph that has no quantizer."""

    array: np.ndarray


@dataclass(frozen=True)
class Case:
    """An input is the shape of an activation, a `Stored`, a `Fed`, a constant, or None."""

    op: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    type: str | None = "uint8"
    """That of the activations, which range from -4 to 4. With None, they are float."""
    output_type: str | None = None
    output_scale: float = 1.0
    """As a multiple of the inputs' scale."""
    outputs: int = 1
    opset: int = 21
    then: tuple = ()
    """Further cases, each of which has the result so far ahead of its own inputs."""

    def __str__(self):
        shown = ", ".join(_brief(given) for given in self.inputs)
        types = f"{self.type} to {self.output_type or self.type} × {self.output_scale}"
        later = "".join(f", then {step}" for step in self.then)
        return f"{self.outputs} of {self.op}({shown}) {self.attributes}, {types}{later}"

    def build(self):
        """The model, and a feed for it."""
        nodes, weights, feed = [], {}, {}

        def rounded(source, kind, factor=1.0):
            bits = 8 * TYPES[kind].itemsize
            weights[f"{source}s"] = np.float32(factor * 8 / 2**bits)
            weights[f"{source}z"] = np.array(2 ** (bits - 1) * kind.startswith("u"), TYPES[kind])
            nodes.append(node("QuantizeLinear", f"{source} {source}s {source}z", f"{source}q"))
            nodes.append(node("DequantizeLinear", f"{source}q {source}s {source}z", f"{source}r"))
            return f"{source}r"

        def add_input(name, given):
            if isinstance(given, tuple):
                feed[name] = np.clip(abs(normal(*given, seed=len(feed))), 0.3, 0.9)
                return rounded(name, self.type) if self.type else name
            if isinstance(given, Fed):
                feed[name] = given.array
            elif isinstance(given, Stored):
                nodes.append(_dequantized(given, name, weights))
            elif given is not None:
                weights[name] = given
            return "" if given is None else name

        def model():
            inputs = {name: (array.dtype, array.shape) for name, array in feed.items()}
            return kit.model(nodes, inputs, {}, weights, self.opset, 10)

        outputs = []
        for at, step in enumerate((self, *self.then)):
            names = [add_input(f"in{at}{index}", given) for index, given in enumerate(step.inputs)]
            results = [f"out{at}{index}" for index in range(step.outputs)]
            earlier = [info.name for info in outputs[:1]]
            nodes.append(node(step.op, earlier + names, results, **step.attributes))
            known = {v.name: v for v in onnx.shape_inference.infer_shapes(model()).graph.value_info}
            outputs = [known.get(name) or kit.info(name, None) for name in results]
            for info in outputs:
                if self.type and info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
                    info.name = rounded(info.name, self.output_type or self.type, self.output_scale)
        whole = model()
        whole.graph.output.extend(outputs)
        return whole, feed


def _brief(given):
    if isinstance(given, Fed):
        return f"fed {given.array.shape}"
    if isinstance(given, np.ndarray):
        return str(given.tolist()) if given.size < 13 else f"constant {given.shape}"
    return str(given)


def _dequantized(given, name, weights):
    kind, shape, attributes = TYPES[given.type], (), {}
    if given.axis is not None:
        shape, attributes = [given.shape[given.axis]], {"axis": given.axis}
    if given.block:
        shape, attributes["block_size"] = list(given.shape), given.block
        shape[given.axis] = -(-shape[given.axis] // given.block)
    most = 8 if given.type.endswith("4") else 60
    weights[f"{name}q"] = np.random.default_rng(0).integers(1, most, given.shape).astype(kind)
    spread = np.linspace(1, 2, int(np.prod(shape))).reshape(shape)
    weights[f"{name}s"] = np.asarray(given.scale * spread * (30 / most if most < 30 else 1), "f4")
    weights[f"{name}z"] = np.full(shape, given.zero).astype(kind)
    return node("DequantizeLinear", f"{name}q {name}s {name}z", name, **attributes)


def case(op, *inputs, **attributes):
    """A list among the inputs is a constant of int64 or float32."""
    fields = {key: attributes.pop(key) for key in list(attributes) if key in Case.__annotations__}
    arrays = [np.array(x) if isinstance(x, list | int | float) else x for x in inputs]
    arrays = [x.astype("f4") if getattr(x, "dtype", None) == "f8" else x for x in arrays]
    return Case(op, tuple(arrays), attributes, **fields)


def of_rank(rank):
    return (1, 2, 2, 2, 2, 2, 2)[-rank:] if rank else ()


def bias(size, scale=0.002 / 32):
    return Stored((size,), "int32", scale=scale)


UNARY = words(
    """Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Hardmax IsInf IsNaN LeakyRelu Log LogSoftmax LpNormalization MeanVarianceNormalization
    Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt
    Tan Tanh ThresholdedRelu Flatten Transpose Squeeze GlobalAveragePool GlobalMaxPool GlobalLpPool
    ArgMax ArgMin NonZero Trilu Det Unique"""
)
REDUCTIONS = [
    f"Reduce{kind}" for kind in words("Max Min Mean Sum Prod L1 L2 LogSum LogSumExp SumSquare")
]
BINARY = words(
    """Add Sub Mul Div Pow Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual PRelu
    MatMul"""
)
RARE = words(
    """Acos Asinh Atanh Celu Cosh Erf Hardmax IsInf MeanVarianceNormalization Selu Shrink Sinh
    Softsign ThresholdedRelu GlobalLpPool NonZero Trilu Det Unique ReduceProd ReduceL1 ReduceLogSum
    ReduceLogSumExp ReduceSumSquare Mod ScatterND GroupNormalization RotaryEmbedding RoiAlign
    MaxRoiPool MaxUnpool NonMaxSuppression Compress ReverseSequence CenterCropPad Col2Im DFT STFT
    AffineGrid DeformConv LSTM GRU RNN"""
)
"""These are tried in one form only, as HTP has them in none."""
KERNEL, MATRIX, FACTOR = Stored((4, 4, 3, 3)), Stored((32, 32)), Stored((4,), "uint8", scale=0.02)
SHIFT = bias(4, 0.02 / 32)
WAY = "coordinate_transformation_mode"
FLAGS = Fed(normal(*IMAGE) > 0)


def operators():
    """Each operator once, in its most usual form."""
    yield from (case(op, IMAGE) for op in UNARY)
    yield from (case(op, IMAGE, [2]) for op in REDUCTIONS)
    yield from (case(op, IMAGE, IMAGE) for op in BINARY)
    yield from (case(op, FLAGS, FLAGS) for op in ("And", "Or", "Xor"))
    yield from (case(op, IMAGE, kernel_shape=[2, 2]) for op in ("MaxPool", "AveragePool", "LpPool"))
    yield from (case(op, IMAGE, blocksize=2) for op in ("DepthToSpace", "SpaceToDepth"))
    yield from (case(op, IMAGE, KERNEL, bias(4)) for op in ("Conv", "ConvTranspose"))
    yield case("Not", FLAGS)
    yield case("Where", FLAGS, IMAGE, IMAGE)
    yield case("Mod", IMAGE, IMAGE, fmod=1)
    yield case("Clip", IMAGE, 0.2, 0.6)
    yield case("Gemm", (6, 32), MATRIX, bias(32))
    yield case("Einsum", (6, 32), (32, 6), equation="ij,jk->ik")
    yield case("Concat", IMAGE, IMAGE, axis=1)
    yield case("Split", IMAGE, axis=1, num_outputs=2, outputs=2)
    yield case("Reshape", IMAGE, [4, 36])
    yield case("Unsqueeze", IMAGE, [0])
    yield case("Expand", IMAGE, [2, 4, 6, 6])
    yield case("Tile", IMAGE, [1, 1, 2, 2])
    yield case("Slice", IMAGE, [1], [4], [2])
    yield case("Pad", IMAGE, [0, 0, 1, 1] * 2)
    yield case("Resize", IMAGE, None, [1.0, 1.0, 2.0, 2.0])
    yield case("Gather", IMAGE, [0, 2], axis=1)
    yield case("GatherElements", (2, 3), [[0, 1, 0]])
    yield case("GatherND", IMAGE, [[0, 1]])
    yield case("ScatterElements", (2, 3), [[0, 1, 0]], (1, 3))
    yield case("ScatterND", (4, 3), [[1]], (1, 3))
    yield case("TopK", IMAGE, [2], outputs=2)
    yield case("CumSum", IMAGE, 3)
    yield case("LRN", IMAGE, size=3)
    yield case("GridSample", IMAGE, (1, 3, 3, 2))
    yield case("BatchNormalization", IMAGE, FACTOR, SHIFT, [0.1] * 4, [1.0] * 4)
    yield case("InstanceNormalization", IMAGE, FACTOR, SHIFT)
    yield case("GroupNormalization", IMAGE, FACTOR, SHIFT, num_groups=2)
    yield case("LayerNormalization", (1, 6, 4), FACTOR, SHIFT)
    yield case("RMSNormalization", (1, 6, 4), FACTOR, opset=23)
    yield case("Swish", IMAGE, opset=24)
    yield case("Attention", IMAGE, IMAGE, IMAGE, opset=23)
    yield case("RotaryEmbedding", IMAGE, (1, 6, 3), (1, 6, 3), opset=23)
    yield case("RoiAlign", IMAGE, Fed(np.array([[1, 1, 4, 4]], "f4")), [0], sampling_ratio=2)
    yield case("MaxRoiPool", IMAGE, (1, 5), pooled_shape=[2, 2])
    yield case("MaxUnpool", (1, 1, 1, 1), [[[[0]]]], kernel_shape=[2, 2])
    yield case("NonMaxSuppression", (1, 1, 4), (1, 1, 1), [1])
    yield case("OneHot", Fed(np.array([0, 2])), 3, [0.0, 1.0])
    yield case("Compress", (2, 3), np.array([True, False]), axis=0)
    yield case("ReverseSequence", (3, 2), [2, 3])
    yield case("CenterCropPad", IMAGE, [1, 4, 4, 4])
    yield case("Col2Im", (1, 4, 4), [3, 3], [2, 2])
    yield case("DFT", (1, 8, 1))
    yield case("STFT", (1, 16, 1), 4, None, 8)
    yield case("AffineGrid", (1, 2, 3), [1, 1, 4, 4])
    yield case("DeformConv", IMAGE, KERNEL, (1, 18, 4, 4))
    for op, gates in (("LSTM", 16), ("GRU", 12), ("RNN", 4)):
        yield case(op, (3, 1, 4), *[Stored((1, gates, 4))] * 2, hidden_size=4)


def ranks():
    five, six = of_rank(5), of_rank(6)
    yield from (case(op, five) for op in UNARY if op not in RARE)
    yield from (case(op, five, five) for op in BINARY)
    yield from (case(op, five, [-1]) for op in REDUCTIONS if op not in RARE)
    yield from (case("Relu", six), case("Transpose", six), case("Add", six, six))
    yield from (case("Reshape", six, [-1]), case("Reshape", (64,), list(six)))
    for shape, order in (
        ([1, 2, 2, 2, 2, 4], [0, 1, 3, 2, 4, 5]),
        ([1, 2, 2, 2, 2, 4], [5, 0, 4, 2, 1, 3]),
        ([2, 2, 2, 2, 2, 2], [0, 1, 3, 2, 4, 5]),
    ):
        shuffle = case("Transpose", perm=order), case("Reshape", [4, 4, 4])
        yield case("Reshape", (1, 4, 4, 4), shape, then=shuffle)
    for rank in (1, 2, 3):
        shape = of_rank(rank)
        yield from (case(op, shape) for op in ("Softmax", "ArgMax", "LpNormalization"))
        yield from (case(op, shape, shape) for op in ("Add", "MatMul", "PRelu"))
        yield case("ReduceMean", shape, [-1])
    for rank in (1, 2, 3, 5):
        shape = of_rank(rank)
        yield case("Clip", shape, 0.2, 0.6)
        yield case("Concat", shape, shape, axis=-1)
        yield case("Split", shape, axis=-1, num_outputs=2, outputs=2)
        yield case("Slice", shape, [0], [1], [-1])
        yield case("Pad", shape, [0] * (2 * rank - 1) + [1])
        yield case("Tile", shape, [1] * (rank - 1) + [2])
        yield case("Expand", (*shape[:-1], 1), list(shape))
        yield case("Gather", shape, [0], axis=-1)
        yield case("TopK", shape, [1], outputs=2)
        yield case("CumSum", shape, rank - 1)
        yield case("Resize", shape, None, [1.0] * (rank - 1) + [2.0])
        yield case("Where", Fed(normal(*shape) > 0), shape, shape)
        yield case("MatMul", shape, Stored((2, 4)))
        yield case("LayerNormalization", shape, replace(FACTOR, shape=(2,)))
    for shape in (LINE, VOLUME):
        sides = len(shape) - 2
        yield from (case(op, shape, kernel_shape=[2] * sides) for op in ("MaxPool", "AveragePool"))
        yield from (case(op, shape) for op in ("GlobalMaxPool", "GlobalAveragePool"))
        yield from (
            case(op, shape, Stored((4, 4, *[3] * sides))) for op in ("Conv", "ConvTranspose")
        )
        yield case("InstanceNormalization", shape, FACTOR, SHIFT)
        yield case("BatchNormalization", shape, FACTOR, SHIFT, [0.1] * 4, [1.0] * 4)
    yield case("GridSample", VOLUME, (1, 2, 2, 2, 3))
    yield case("Conv", (1, 4, 3, 3, 3, 3), Stored((4, 4, 2, 2, 2, 2)))


def attributes():
    for op in ("MaxPool", "AveragePool"):
        for more in (
            {"dilations": [2, 2]},
            {"dilations": [1, 1]},
            {"ceil_mode": 1, "strides": [2, 2]},
            {"pads": [1, 0, 1, 0]},
            {"auto_pad": "SAME_LOWER"},
            {"auto_pad": "VALID"},
        ):
            yield case(op, IMAGE, kernel_shape=[3, 3], **more)
    yield case("MaxPool", IMAGE, kernel_shape=[2, 2], outputs=2)
    yield case("MaxPool", IMAGE, kernel_shape=[2, 2], storage_order=1)
    yield case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    for op in ("Conv", "ConvTranspose"):
        for more in ({"dilations": [2, 2]}, {"strides": [2, 1]}, {"auto_pad": "SAME_UPPER"}):
            yield case(op, IMAGE, KERNEL, **more)
        yield case(op, IMAGE, Stored((4, 2, 3, 3)), group=2)
        yield case(op, IMAGE, Stored((4, 1, 3, 3)), group=4)
        yield case(op, IMAGE, (4, 4, 3, 3))
    yield case("ConvTranspose", IMAGE, KERNEL, strides=[2, 2], output_padding=[1, 1])
    for mode in ("reflect", "edge", "wrap"):
        yield case("Pad", IMAGE, [0, 0, 1, 1] * 2, mode=mode)
        yield case("Pad", VOLUME, [0, 0, 1, 1, 1] * 2, mode=mode)
    yield case("Pad", IMAGE, [0, 0, -1, 1] * 2)
    yield case("Pad", IMAGE, [0, 1, 0, 0] * 2, 0.5)
    yield case("Pad", IMAGE, [1, 1], None, [2])
    twice, usual = [1.0, 1.0, 2.0, 2.0], ("half_pixel", "asymmetric", "align_corners")
    for mode in ("nearest", "linear", "cubic"):
        for way in (*usual, "pytorch_half_pixel", "half_pixel_symmetric"):
            yield case("Resize", IMAGE, None, twice, mode=mode, **{WAY: way})
    for way in usual:
        for mode in ("floor", "ceil", "round_prefer_ceil"):
            yield case("Resize", IMAGE, None, twice, nearest_mode=mode, **{WAY: way})
    yield case("Resize", IMAGE, None, None, [1, 4, 9, 9], mode="linear")
    yield case("Resize", IMAGE, None, None, [1, 4, 3, 3], mode="linear", antialias=1)
    yield case("Resize", IMAGE, None, twice, mode="cubic", exclude_outside=1)
    yield case("Resize", IMAGE, None, [1.0, 2.0, 1.0, 1.0])
    yield case("Resize", IMAGE, None, [2.0, 2.0], axes=[2, 3])
    yield case("Resize", IMAGE, [0.0] * 4 + [1.0] * 4, twice, **{WAY: "tf_crop_and_resize"})
    for mode in ("nearest", "cubic"):
        yield case("GridSample", IMAGE, (1, 3, 3, 2), mode=mode)
    for mode in ("border", "reflection"):
        yield case("GridSample", IMAGE, (1, 3, 3, 2), padding_mode=mode)
    for more in ({"alpha": 0.5}, {"beta": 0.5}, {"transA": 1}, {"transB": 1}):
        yield case("Gemm", (32, 32), MATRIX, bias(32), **more)
    yield case("Gemm", (6, 32), MATRIX)
    yield case("Gemm", (6, 32), (32, 32))
    yield from (case(op, IMAGE, axis=1) for op in ("Softmax", "LogSoftmax", "LpNormalization"))
    yield case("Softmax", IMAGE, axis=1, opset=11)
    yield case("LpNormalization", IMAGE, p=1)
    yield case("LayerNormalization", IMAGE, Stored((6, 6), "uint8"), axis=2)
    yield case("LayerNormalization", IMAGE, Stored((6,), "uint8"), axis=3)
    yield case("RMSNormalization", IMAGE, Stored((6, 6), "uint8"), axis=2, opset=23)
    yield case("Gelu", IMAGE, approximate="tanh")
    yield case("Elu", IMAGE, alpha=0.5)
    yield case("HardSigmoid", IMAGE, alpha=1 / 6)
    yield case("DepthToSpace", IMAGE, blocksize=2, mode="CRD")
    yield case("ArgMax", IMAGE, axis=1, select_last_index=1)
    yield case("ArgMin", IMAGE, axis=1, select_last_index=1)
    yield case("ArgMax", IMAGE, axis=1, keepdims=0)
    yield case("ReduceMean", IMAGE, [1, 3], keepdims=0)
    yield case("ReduceSum", IMAGE)
    yield case("ReduceSum", IMAGE, noop_with_empty_axes=1)
    yield case("TopK", IMAGE, [2], outputs=2, largest=0)
    yield case("TopK", IMAGE, [2], outputs=2, axis=1)
    yield case("CumSum", IMAGE, 1, reverse=1, exclusive=1)
    yield case("Slice", IMAGE, [5], [0], [2], [-2])
    yield case("Gather", IMAGE, [-1], axis=1)
    yield case("Gather", Stored((8, 4)), Fed(np.array([0, 2])))
    yield case("GatherElements", (2, 3), [[0, -1, 0]])
    for reduction in ("add", "mul", "max", "min"):
        yield case("ScatterND", (4, 3), [[1]], (1, 3), reduction=reduction)
        yield case("ScatterElements", (2, 3), [[0, 1, 0]], (1, 3), reduction=reduction)
    yield from (case(op, IMAGE, IMAGE, IMAGE) for op in ("Sum", "Max", "Min", "Mean"))
    yield case("Add", IMAGE, Stored((4, 1, 1), "uint8"))
    yield case("Add", IMAGE, 0.5)
    yield case("Pow", IMAGE, 2.0)
    yield case("Einsum", (6, 32), equation="ij->ji")
    yield case("Reshape", IMAGE, [4, 36], allowzero=1)
    yield case("Gather", Stored((8, 4), "uint8", zero=128, scale=1 / 32), Fed(np.array([0, 2])))
    yield case("CumSum", IMAGE, 1)
    yield case("CumSum", IMAGE, 3, reverse=1)
    for equation, shape in (("bhij,bhkj->bhik", (1, 2, 4, 4)), ("ij,ij->ij", (4, 4))):
        yield case("Einsum", shape, shape, equation=equation)
    for shape, factors in ((LINE, [1.0, 1.0, 2.0]), (VOLUME, [1.0, 1.0, 2.0, 2.0, 2.0])):
        yield case("Resize", shape, None, factors, mode="linear")
        yield case("Resize", shape, None, factors, nearest_mode="floor", **{WAY: "asymmetric"})
    yield case("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    yield case("AveragePool", IMAGE, kernel_shape=[3, 3], count_include_pad=1)
    yield case("ReduceSum", IMAGE, [2], noop_with_empty_axes=1)
    # Parameters that are only known at run time.
    yield case("Tile", IMAGE, Fed(np.array([1, 1, 2, 2])))
    yield case("ReduceSum", IMAGE, Fed(np.array([2])))
    yield case("Reshape", IMAGE, Fed(np.array([4, 36])))
    yield case("Clip", IMAGE, Fed(np.array(0.2, "f4")))
    yield case("Pad", IMAGE, Fed(np.array([0, 0, 1, 1] * 2)))
    yield case("Slice", IMAGE, Fed(np.array([0])), [1])
    yield case("TopK", IMAGE, Fed(np.array([2])), outputs=2)
    yield case("CumSum", IMAGE, Fed(np.array(3)))


def weights():
    """The types and the scales of the layers' weights, and their biases."""
    layers = ("Conv", IMAGE, KERNEL, 0), ("ConvTranspose", IMAGE, KERNEL, 1)
    layers += ("MatMul", ROWS, MATRIX, 1), ("Gemm", (6, 32), MATRIX, 1)
    for op, shape, weight, axis in layers:
        for kind in ("uint8", "int8", "uint16", "int16", None):
            every = op == "MatMul" or kind == "uint8"
            for stored in ("int8", "int4", *(("uint8", "uint4", "int16") if every else ())):
                for along in (None, axis):
                    yield case(op, shape, replace(weight, type=stored, axis=along), type=kind)
        yield case(op, shape, replace(weight, axis=1 - axis))
        yield case(op, shape, replace(weight, type="uint8", zero=30))
        yield case(op, shape, replace(weight, zero=3))
        yield case(op, shape, replace(weight, zero=3, axis=axis))
        yield case(op, shape, normal(*weight.shape) / 8)
        yield case(op, shape, weight, output_type="uint16")
    for kind in ("uint8", None):
        for block in (8, 24, 32):
            yield case("MatMul", ROWS, Stored((32, 32), "int4", 0, block), type=kind)
    yield case("MatMul", ROWS, replace(MATRIX, type="fp8"), type="fp8")
    yield case("MatMul", ROWS, replace(MATRIX, type="fp8"), type=None)
    for op, shape, weight, size in (("Conv", IMAGE, KERNEL, 4), ("Gemm", (6, 32), MATRIX, 32)):
        yield case(op, shape, weight, normal(size))
        yield case(op, shape, weight, normal(size), type=None)
        yield case(op, shape, weight, bias(size, 0.01))
        yield case(op, shape, weight, Stored((size,), "uint8"))
    yield case("LayerNormalization", (1, 6, 4), replace(FACTOR, type="int8"), SHIFT)
    yield case("LayerNormalization", (1, 6, 4), FACTOR, normal(4))
    yield case("LayerNormalization", (1, 6, 4), normal(4), normal(4), type=None)
    yield case("LSTM", (3, 1, 4), normal(1, 16, 4), normal(1, 16, 4), hidden_size=4, type=None)


def activations():
    """Each usual operator in the other types, and with another type or scale for its output."""
    usual = [one for one in operators() if one.op not in RARE]
    for kind in ("int8", "uint16", "int16", None):
        yield from (replace(one, type=kind) for one in usual)
    yield from (replace(one, output_scale=2.0) for one in usual if one.op not in UNARY)
    widening = "Relu Add Mul Softmax Sigmoid Reshape Concat MaxPool Gather LayerNormalization"
    yield from (replace(one, output_type="uint16") for one in usual if one.op in widening.split())
    for kind in ("uint8", "uint16"):
        for op in ("PRelu", "Pow", "Mul", "Div"):
            yield case(op, IMAGE, Stored((4, 1, 1), kind, scale=0.03), type=kind)
    yield case("PRelu", IMAGE, Stored((4, 1, 1), "uint8"), type="uint16")
    yield case("LayerNormalization", (1, 6, 4), replace(FACTOR, type="uint16"), type="uint16")
    yield case("LayerNormalization", (1, 6, 4), replace(FACTOR, type="int8"), type="uint16")
    yield case("LayerNormalization", (1, 6, 4), replace(FACTOR, type="int8"))
    yield case("Add", IMAGE, Stored((4, 1, 1), "int8"))
    yield case("Add", IMAGE, Stored((4, 1, 1), "uint8"), type="uint16")
    yield case(
        "AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1, type="int8"
    )


def sequences():
    yield case("SplitToSequence", IMAGE, axis=1, type=None, then=(case("SequenceAt", 1),))
    joined = case("ConcatFromSequence", axis=1)
    yield case("SequenceConstruct", IMAGE, IMAGE, type=None, then=(joined,))
