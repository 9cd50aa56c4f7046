"""Single operators with many attributes, ranks and types, for the sweep against LiteRT."""

import numpy as np

from tests import kit
from tests.kit import node, normal

IMAGE, SOUND, MATRIX = (1, 4, 7, 8), (1, 4, 9), (3, 8)
CASES = {}
"""By name: a function that makes the model, its input's shape, and the words of its refusal."""


def add(op, shape, *constants, refused=None, opset=19, outputs=1, dtype=np.float32, **attributes):
    """`op` on the input and these constants. "x" is the input again, and "z" another activation."""
    weights = {f"c{at}": c for at, c in enumerate(constants) if not isinstance(c, str)}
    names = [c if isinstance(c, str) else f"c{at}" for at, c in enumerate(constants)]
    results = [f"y{at}" for at in range(outputs)]
    nodes = [node("Tanh", "x", "z")] if "z" in names else []
    nodes.append(node(op, ["x", *names], results, **attributes))
    types = dict.fromkeys(results, (dtype, None))
    types |= {"y1": (np.int64, None)} if op in ("TopK", "MaxPool") and outputs > 1 else {}
    described = [c if isinstance(c, str) else _described(np.asarray(c)) for c in constants]
    words = [op, shape, *described, *(f"{key}={value}" for key, value in attributes.items())]
    graph(
        " ".join(map(str, [*words, outputs, opset])), nodes, shape, types, weights, refused, opset
    )


def graph(name, nodes, shape, outputs="y", weights=None, refused=None, opset=19):
    assert name not in CASES
    CASES[name] = (
        lambda: kit.model(nodes, {"x": list(shape)}, outputs, weights, opset, 9),
        shape,
        refused,
    )


def _described(array):
    return array.tolist() if array.dtype.kind == "i" or array.size < 5 else array.shape


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def of_rank(rank):
    return (2, 3, 2, 2, 2, 2, 2, 2)[:rank]


def too_many(rank, most):
    return f"at most {most} axes" if rank > most else None


for more in (
    {},
    {"pads": [1, 1, 1, 1]},
    {"pads": [1, 1, 1, 1], "strides": [2, 2]},
    {"pads": [0, 2, 1, 0], "strides": [1, 3]},
    {"pads": [2, 2, 2, 2], "dilations": [2, 2]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
):
    add("Conv", IMAGE, normal(6, 4, 3, 3), normal(6), **more)
    add("Conv", IMAGE, normal(8, 1, 3, 3), group=4, **more)
    add("ConvTranspose", IMAGE, normal(4, 3, 3, 3), normal(3), **more)
    add("MaxPool", IMAGE, kernel_shape=[3, 3], refused="dilations" in more and "dilated", **more)
    for count in (0, 1) if "dilations" not in more else ():
        wide = not count and more.get("pads") == [0, 2, 1, 0] and "so much padding"
        add(
            "AveragePool", IMAGE, kernel_shape=[3, 3], count_include_pad=count, refused=wide, **more
        )
add("Conv", (2, 4, 5, 5), normal(6, 2, 1, 3), normal(6), group=2)
add("Conv", (1, 1, 5, 5), normal(3, 1, 2, 2), auto_pad="SAME_UPPER")
add("Conv", SOUND, normal(6, 4, 3), normal(6), pads=[2, 0], strides=[2])
add("Conv", SOUND, normal(4, 1, 3), group=4, dilations=[2], pads=[2, 2])
add("Conv", (1, 2, 3, 3, 3), normal(2, 2, 2, 2, 2), refused="3 dimensions")
add("Conv", (1, 2, 3, 3), "z", refused="weight is computed")
add("ConvTranspose", IMAGE, normal(4, 3, 2, 2), strides=[2, 2])
add("ConvTranspose", IMAGE, normal(4, 3, 4, 4), strides=[2, 2], pads=[1, 1, 1, 1])
add("ConvTranspose", IMAGE, normal(4, 3, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
add("ConvTranspose", IMAGE, normal(4, 3, 2, 2), strides=[3, 3], output_padding=[2, 1])
add("ConvTranspose", IMAGE, normal(4, 3, 3, 3), strides=[2, 2], output_shape=[14, 16])
add("ConvTranspose", IMAGE, normal(4, 3, 2, 2), normal(6), strides=[2, 2], group=2)
add("ConvTranspose", SOUND, normal(4, 2, 4), strides=[2], pads=[1, 1])
for op in ("MaxPool", "AveragePool"):
    add(op, IMAGE, kernel_shape=[2, 2], strides=[2, 2])
    add(op, IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    add(op, IMAGE, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1, refused=(
        op == "AveragePool" and "so much padding"
    ))  # fmt: skip
    add(op, IMAGE, kernel_shape=[1, 1], strides=[2, 2])
    add(op, SOUND, kernel_shape=[3], strides=[2], pads=[1, 1])
    add(op, (1, 2, 3, 3, 3), kernel_shape=[2, 2, 2], refused="3 dimensions")
    for shape in (SOUND, IMAGE, (1, 2, 3, 3, 3)):
        add(f"Global{op}", shape)
add("MaxPool", IMAGE, kernel_shape=[2, 2], outputs=2, refused="only one output")

add("Gemm", MATRIX, normal(5, 8), normal(5), transB=1, alpha=0.5, beta=2.0)
add("Gemm", MATRIX, normal(3, 5), transA=1)
add("Gemm", MATRIX, "z", transB=1)
for shape in (MATRIX, IMAGE, (2, 1, 2, 3, 2, 8)):
    add("MatMul", shape, normal(8, 5))
add("MatMul", MATRIX, normal(8))
add("MatMul", IMAGE, normal(4, 8, 5))
for rank in (2, 4, 5, 6):
    add("MatMul", (2,) * rank, "z", refused=too_many(rank, 5))

_UNARY = "Abs Elu Exp Gelu HardSigmoid HardSwish LeakyRelu Log Neg Relu Sigmoid Sqrt Tanh"
for op in _UNARY.split():
    for shape in (MATRIX, of_rank(6)):
        add(op, shape, opset=20)
add("Elu", MATRIX, alpha=0.5, refused="alpha")
add("Gelu", MATRIX, approximate="tanh", opset=20)
add("HardSigmoid", MATRIX, alpha=1 / 6, beta=0.0)
add("HardSigmoid", MATRIX, alpha=2.0, beta=-0.5)
add("LeakyRelu", MATRIX, alpha=-0.5)
add("Erf", MATRIX, refused="no Erf")
for low, high in ((0, 6), (-1, 1), (0.5, 1.5)):
    add("Clip", MATRIX, np.float32(low), np.float32(high))
add("Pow", MATRIX, np.float32(2))
add("Pow", MATRIX, np.float32(4), refused="no Pow")
add("Sum", MATRIX, "z", "x")
for shape in ((3, 4), SOUND, IMAGE):
    add("BatchNormalization", shape, *normal(3, 4), floats(1, 2, 3, 0.1))
for op in ("Add", "Sub", "Mul", "Max", "Min", "PRelu"):
    add(op, IMAGE, normal(4, 1, 1))
    add(op, IMAGE, "z")
    for rank in (6, 8):
        add(op, of_rank(rank), normal(2, 1))
add("Add", (3,), floats(1))
add("Div", IMAGE, floats(0.01, 1, 2, 3).reshape(4, 1, 1))
graph(
    "Div",
    [node("Abs", "x", "e"), node("Add", "e c", "d"), node("Div", "x d", "y")],
    MATRIX,
    weights={"c": floats(1)},
)
for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
    for rank, limit in ((4, 0), (6, 400)):
        add(op, of_rank(rank), floats(limit), dtype=np.bool_)
graph("Cast", [node("Relu", "x", "r"), node("Cast", "r", "y", to=9)], MATRIX, {"y": (bool, None)})
_SIGNS = [node("Greater", "x c", "a"), node("Not", "a", "b"), node("Or", "a b", "either")]
for last in (node("Where", "b x c", "y"), node("And", "either b", "m")):
    ending = [node("Cast", "m", "f", to=1), node("Mul", "f x", "y")] if "m" in last.output else []
    for shape in (IMAGE, of_rank(6)):
        graph(f"{last.op_type} {shape}", [*_SIGNS, last, *ending], shape, weights={"c": floats(0)})

for op in ("Softmax", "LogSoftmax", "LpNormalization"):
    for shape, axis in ((MATRIX, -1), (IMAGE, 1), (IMAGE, 2), (of_rank(5), 0)):
        add(op, shape, axis=axis)
add("Softmax", IMAGE, axis=2, opset=11)
add("LpNormalization", MATRIX, p=1, refused="p = 1")
for op in ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"):
    add(op, IMAGE, ints(1), keepdims=0)
    add(op, of_rank(6), ints(0, -1))
    add(op, of_rank(7), ints(0, -1), refused=op != "ReduceProd" and too_many(7, 6))
    add(op, (2, 2), keepdims=0)
add("ReduceMean", IMAGE, axes=[2, 3], opset=13)
for op in ("ArgMax", "ArgMin"):
    add(op, IMAGE, axis=1, dtype=np.int64)
    add(op, MATRIX, axis=-1, keepdims=0, dtype=np.int64)
    add(op, MATRIX, select_last_index=1, dtype=np.int64, refused="last index")
for op in ("Equal", "Add", "Div", "Max", "Abs", "Neg", "ReduceSum", "ReduceMean", "Transpose"):
    operands = "i c" if op in ("Equal", "Add", "Div", "Max") else "i"
    nodes = [node("ArgMax", "x", "i", axis=1), node(op, operands, "y0")]
    output, refused = (bool if op == "Equal" else int, None), op in ("Div", "Abs") and "no int64"
    graph(f"{op} of indices", nodes, MATRIX, {"y0": output}, {"c": ints(2)}, refused)
graph("Cast to float", [node("Cast", "x", "f", to=1), node("Tanh", "f", "y")], MATRIX)
add("TopK", IMAGE, ints(2), axis=1, outputs=2)
add("TopK", MATRIX, ints(2), largest=0, outputs=2, refused="smallest")

add("Reshape", IMAGE, ints(2, -1, 7))
add("Flatten", IMAGE, axis=2)
add("Squeeze", IMAGE, ints(0))
add("Unsqueeze", IMAGE, ints(2, -1))
for rank in (2, 6, 8):
    add("Transpose", of_rank(rank))
add("Concat", IMAGE, "x", normal(*IMAGE), axis=1)
add("Concat", SOUND, *normal(11, *SOUND, scale=2), axis=1)
for rank in (5, 6, 7):
    add("Concat", of_rank(rank), "x", axis=-2, refused=too_many(rank, 6))
add("Split", IMAGE, ints(1, 3), axis=1, outputs=2)
add("Slice", IMAGE, ints(1, -2), ints(100, -100), ints(2, 3), ints(2, -1))
for rank in (5, 6):
    add("Slice", of_rank(rank), ints(1), ints(3), ints(1))
    add("Pad", of_rank(rank), ints(*[1] * 2 * rank), mode="reflect")
    add("Pad", of_rank(rank), ints(*[1] * 2 * rank), refused=too_many(rank, 5))
for indices in (np.int64(-1), ints(2, 0, -1), ints(0, 1, 3, 3).reshape(2, 2)):
    add("Gather", IMAGE, indices, axis=1)
graph(
    "Gather",
    [node("ArgMax", "x", "i", axis=1), node("Gather", "t i", "y")],
    MATRIX,
    weights={"t": normal(8, 3)},
)
add("GatherND", IMAGE, ints(0, 1, 0, -1).reshape(2, 2))
add("GatherND", MATRIX, ints(0, 1, 2).reshape(3, 1), batch_dims=1, refused="batch_dims")
add("Tile", IMAGE, ints(1, 2, 1, 3))
add("Expand", (4, 1), ints(2, 4, 3))
for mode in ("constant", "reflect", "edge", "wrap"):
    add("Pad", IMAGE, ints(0, 0, 1, 2, 0, 1, 3, 0), mode=mode)
add("Pad", IMAGE, ints(1, -2, -1, 2), np.float32(-3), ints(2, 3))
add("Pad", IMAGE, pads=[0, 0, 1, 1, 0, 0, 1, 1], value=1.0, opset=9)
for mode in ("DCR", "CRD"):
    add("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode=mode)
add("SpaceToDepth", (1, 3, 4, 6), blocksize=2)

for way in ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"):
    more = {"coordinate_transformation_mode": way}
    for size in (["", floats(1, 1, 2, 2)], ["", "", ints(1, 4, 10, 5)]):
        add("Resize", IMAGE, *size, mode="linear", **more)
        for rounding in ("floor", "round_prefer_floor"):
            add("Resize", IMAGE, *size, nearest_mode=rounding, **more)
add("Resize", SOUND, "", floats(1, 1, 3), mode="linear")
add("Resize", IMAGE, "", floats(1, 2, 1.5, 1))
add("Resize", IMAGE, "", floats(1, 1, 1.5, 1), mode="linear", refused="no whole number")
add("Resize", IMAGE, "", floats(1, 1, 2, 2), mode="cubic", refused="cubic")
add("Upsample", IMAGE, floats(1, 1, 2, 2), opset=9)
