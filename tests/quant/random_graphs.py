"""Small seeded graphs, made of the patterns that onnxruntime's optimiser rewrites."""

import math
import random

import numpy as np
from onnx import TensorProto, helper

from tests import kit

OPSETS = (9, 10, 11, 12, 13, 14, 17, 17, 18, 19, 20, 21, 21, 22, 23)


class RandomGraph:
    """Each step takes a tensor's name and returns another's, or None if it does not apply."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.opset, self.dtype = self.pick(*OPSETS), self.pick(*[np.float32] * 7, np.float16)
        self.nodes, self.weights, self.made = [], {}, 0
        self.shapes = {"x": self.pick([1, 4, 6, 8], [1, 4, 6, 8], [1, 6, 32], [1, 6, 8], [2, 32])}
        self.visible = ["x"]

    def build(self, samples=4):
        """The model, and some feeds."""
        x = "x"
        for _ in range(self.random.randint(2, 4)):
            x = self.step(self.step(x, PRODUCTS), *[OTHERS] * self.random.randint(0, 2))
        outputs = dict.fromkeys([x, self.pick(x, *self.visible[1:])], (self.dtype, None))
        inputs = {"x": (self.dtype, self.shapes["x"]), "go": (bool, []), "ids": (np.int64, [1, 6])}
        feeds = [
            {"x": self.normal(*self.shapes["x"]), "ids": self.rng.integers(0, 9, (1, 6))}
            | {"go": np.array(at % period == 0)}
            for period in [self.pick(1, 2)]
            for at in range(samples)
        ]
        return kit.model(self.nodes, inputs, outputs, self.weights, self.opset, 10), feeds

    def step(self, x, *tables):
        for table in tables:
            while (y := self.pick(*table)(self, x)) is None:
                pass
            self.visible.append(x := y)
        return x

    def pick(self, *choices):
        return self.random.choice(choices)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def name(self, shape=None):
        self.made += 1
        self.shapes[f"t{self.made}"] = None if shape is None else list(shape)
        return f"t{self.made}"

    def constant(self, array):
        array = np.asarray(array)
        name = self.name(array.shape)
        self.weights[name] = array.astype(self.dtype) if array.dtype.kind == "f" else array
        return name

    def weight(self, *shape, summed=1):
        return self.constant(self.normal(*shape) / summed**0.5)

    def add(self, op, *inputs, shape=None, since=0, **attributes):
        """From the opset `since` on, the attributes are inputs."""
        if since and self.opset >= since:
            inputs, attributes = [*inputs, *map(self.constant, attributes.values())], {}
        name = self.name(self.shapes[inputs[0]] if shape is None else shape)
        self.nodes.append(kit.node(op, list(inputs), [name], **attributes))
        return name

    def reshape(self, x, shape):
        return self.add("Reshape", x, self.constant(shape), shape=shape)

    def matmul(self, x):
        *rest, rows, size = self.shapes[x]
        width = self.pick(8, 32, size)
        if self.random.random() < 0.15:
            return self.add("MatMul", self.weight(rows, rows, summed=rows), x, shape=self.shapes[x])
        stack = self.pick([], [], [], rest[-1:])
        weight = self.weight(*stack, size, width, summed=size)
        y = self.add("MatMul", x, weight, shape=[*rest, rows, width])
        return self.pick(lambda: y, lambda: self.add("Add", y, self.weight(width)))()

    def gemm(self, x):
        *rest, size = self.shapes[x]
        rows, width, flip = math.prod(rest), self.pick(8, 32), self.pick(0, 1)
        x = self.reshape(x, [rows, size]) if len(rest) > 1 else x
        weight = self.weight(*[size, width][:: 1 - 2 * flip], summed=size)
        bias = [self.weight(*shape) for shape in self.pick([], [[width]], [[width]], [[1, width]])]
        scales = self.pick({}, {}, {}, {"alpha": 0.5}, {"beta": 2.0})
        y = self.add("Gemm", x, weight, *bias, shape=[rows, width], transB=flip, **scales)
        if self.opset < 11 and not bias:
            self.nodes[-1].input.append(self.weight(width))
        return self.reshape(y, [*rest, width]) if len(rest) > 1 and self.pick(0, 1) else y

    def conv(self, x):
        _, channels, *sizes = self.shapes[x]
        if not 0 < len(sizes) < 3:
            return None
        op, side = self.pick("Conv", "Conv", "ConvTranspose"), self.pick(1, 3)
        group = self.pick(1, 1, channels)
        kernel, pads = [side] * len(sizes), [side // 2] * 2 * len(sizes)
        weight = self.weight(channels, channels // group, *kernel, summed=channels * side)
        return self.add(
            op, x, weight, *self.pick([], [self.weight(channels)]), group=group, pads=pads
        )

    def embed(self, x):
        if self.shapes[x][-2] != 6 or len(self.shapes[x]) < 3:
            return None
        width = self.shapes[x][-1]
        return self.add("Add", x, self.add("Gather", self.weight(9, width), "ids"))

    def einsum(self, x):
        if self.opset < 12 or self.dtype != np.float32:
            return None
        size = self.shapes[x][-1]
        equation = self.pick("...i,io->...o", "...i,oi->...o", "...i,ij")
        return self.add("Einsum", x, self.weight(size, size, summed=size), equation=equation)

    def attend(self, x):
        *rest, rows, size = self.shapes[x]
        order = [*range(len(rest)), len(rest) + 1, len(rest)]
        keys = self.add("Transpose", x, perm=order)
        scores = self.add("MatMul", x, keys, shape=[*rest, rows, rows])
        scores = self.add("Div", scores, self.constant(float(size)))
        scores = self.add("Softmax", scores, axis=len(rest) + 1)
        return self.add("MatMul", scores, x, shape=self.shapes[x])

    def recur(self, x):
        if len(self.shapes[x]) != 3:
            return None
        steps, batch, size = self.shapes[x]
        op, gates = self.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        weights = [self.weight(1, gates * 8, width, summed=width) for width in (size, 8)]
        y = self.add(op, x, *weights, hidden_size=8)
        return self.add("Squeeze", y, shape=[steps, batch, 8], since=13, axes=[1])

    def activate(self, x):
        ops = "Relu Relu Relu Sigmoid Tanh LeakyRelu HardSigmoid Neg Abs Identity Dropout Softmax"
        return self.add(self.pick(*ops.split()), x)

    def clip(self, x):
        return self.add("Clip", x, since=11, min=self.pick(0.0, -1.0), max=self.pick(1.0, 6.0))

    def gelu(self, x):
        erf = self.add("Erf", self.add("Div", x, self.constant(2**0.5)))
        gated = self.add("Mul", x, self.add("Add", erf, self.constant(1.0)))
        return self.add("Mul", gated, self.constant(0.5))

    def gate(self, x):
        return self.add("Mul", x, self.add(self.pick("Sigmoid", "HardSigmoid"), x))

    def scale(self, x):
        _, *rest = self.shapes[x]
        shape = self.pick([], rest[-1:], [rest[0], *[1] * (len(rest) - 1)])
        factor = self.constant(self.rng.uniform(0.5, 2, shape))
        return self.add(self.pick("Mul", "Div", "Add", "Sub"), x, factor)

    def join(self, x):
        other = self.pick(*(name for name in self.visible if self.shapes[name] == self.shapes[x]))
        op = self.pick("Add", "Add", "Mul", "Max", "Concat", "Where")
        if op == "Concat":
            batch, channels, *rest = self.shapes[x]
            return self.add(op, x, other, shape=[batch, 2 * channels, *rest], axis=1)
        return self.add(op, *["go"] * (op == "Where"), x, other, shape=self.shapes[x])

    def batch_norm(self, x):
        parts = [self.constant(self.rng.uniform(0.5, 2, self.shapes[x][1])) for _ in range(4)]
        return self.add("BatchNormalization", x, *parts)

    def layer_norm(self, x):
        gain, bias = (self.weight(self.shapes[x][-1]) for _ in range(2))
        if self.opset >= 17 and self.pick(0, 1):
            return self.add("LayerNormalization", x, gain, bias)
        centre = self.pick(True, True, False)
        x = self.add("Sub", x, self.add("ReduceMean", x, since=18, axes=[-1])) if centre else x
        power = self.add("ReduceMean", self.add("Pow", x, self.constant(2.0)), since=18, axes=[-1])
        root = self.add("Sqrt", self.add("Add", power, self.constant(1e-3)))
        y = self.add("Mul", self.add("Div", x, root), gain)
        return self.add("Add", y, bias) if centre else y

    def pool(self, x):
        if not 0 < (rank := len(self.shapes[x]) - 2) < 3:
            return None
        if self.random.random() < 0.25:
            return self.add("Mul", x, self.add("GlobalAveragePool", x))
        op = self.pick("MaxPool", "AveragePool")
        return self.add(op, x, kernel_shape=[3] * rank, pads=[1] * 2 * rank)

    def transpose(self, x):
        order = self.random.sample(range(len(self.shapes[x])), len(self.shapes[x]))
        return self.add("Transpose", x, shape=[self.shapes[x][at] for at in order], perm=order)

    def regroup(self, x):
        shape = self.shapes[x]
        if len(shape) < 4 and self.pick(0, 1):
            return self.add("Unsqueeze", x, shape=[1, *shape], since=13, axes=[0])
        if len(shape) > 2 and shape[0] == 1:
            return self.add("Squeeze", x, shape=shape[1:], since=13, axes=[0])
        return self.reshape(x, [math.prod(shape[:-1]), shape[-1]])

    def cut(self, x):
        *rest, size = self.shapes[x]
        half, axis = [*rest, size // 2], len(rest)
        if size % 2 or size < 4:
            return None
        if self.pick(0, 1):
            return self.add(
                "Slice", x, shape=half, since=10, starts=[0], ends=half[-1:], axes=[axis]
            )
        if self.pick(0, 1):
            return self.add(
                "Gather", x, self.constant(np.arange(0, size, 2)), shape=half, axis=axis
            )
        count = {"num_outputs": 2} if self.opset >= 18 else {}
        first, second = self.add("Split", x, shape=half, axis=axis, **count), self.name(half)
        self.nodes[-1].output.append(second)
        return self.add("Add", first, second)

    def pad(self, x):
        *rest, size = self.shapes[x]
        pads = [*[0] * len(rest), 1] * 2
        return self.add("Pad", x, shape=[*rest, size + 2], since=11, pads=pads)

    def resize(self, x):
        if len(self.shapes[x]) != 4 or self.dtype != np.float32:
            return None
        factors = [1.0, 1.0, *(self.pick(0.625, 1.5, 2.0) for _ in range(2))]
        factors = [
            max(f, 1.0) if self.opset < 10 or 1 in self.shapes[x][2:] else f for f in factors
        ]
        shape = [int(size * factor) for size, factor in zip(self.shapes[x], factors, strict=True)]
        inputs = [self.constant(np.zeros(0))] * (self.opset > 10) + [self.constant(factors)]
        op = "Resize" if self.opset > 9 else "Upsample"
        return self.add(op, x, *inputs, shape=shape, mode=self.pick("nearest", "linear"))

    def recast(self, x):
        there = self.add("Cast", x, to=self.pick(TensorProto.FLOAT, TensorProto.DOUBLE))
        return self.add("Cast", there, to=helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)))

    def measure(self, x):
        return self.add("Reshape", x, self.add("Shape", x))

    def body(self, x, inputs=None, first=None):
        """A subgraph that reads `x` from outside, and gives a tensor of its shape."""
        outer, self.nodes, self.visible = (self.nodes, self.visible), [], list(self.visible)
        y = self.step(x, BODIES)
        y = y if self.shapes[y] == self.shapes[x] else self.add("Neg", x)
        y = self.add("Add", y, list(inputs)[-1]) if inputs else y
        outputs = {self.add("Identity", first): (bool, [])} if first else {}
        body = kit.graph(self.nodes, inputs or {}, outputs | {y: (self.dtype, None)})
        self.nodes, self.visible = outer
        return body

    def branch(self, x):
        bodies = {"then_branch": self.body(x), "else_branch": self.body(x)}
        return self.add("If", "go", shape=self.shapes[x], **bodies)

    def loop(self, x):
        count, more, total = (self.name() for _ in range(3))
        inputs = {count: (np.int64, []), more: (bool, []), total: (self.dtype, self.shapes[x])}
        trips, body = self.constant(2), self.body(x, inputs, more)
        return self.add("Loop", trips, self.constant(True), x, shape=self.shapes[x], body=body)


def _steps(names):
    return [getattr(RandomGraph, name) for name in names.split()]


PRODUCTS = _steps("matmul matmul gemm gemm conv conv conv conv embed einsum attend recur")
OTHERS = _steps(
    "activate activate clip gelu gate scale join join batch_norm layer_norm pool transpose "
    "regroup cut pad resize recast measure branch loop"
)
BODIES = _steps("activate activate matmul conv pool transpose measure scale branch")
