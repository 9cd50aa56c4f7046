"""For each cause, a small model that has it and a twin that does not.

Each function takes `sick`, and gives a model, its data, and the options that quantize it.
"""

import numpy as np

from tests import kit
from tests.kit import node, normal

WIDTH, SAMPLES = 32, 16


def weight(seed=1, rows=WIDTH, columns=WIDTH):
    return normal(rows, columns, seed=seed, scale=rows**-0.5)


def inputs(seed=0):
    return normal(SAMPLES, WIDTH, seed=seed)


def layer(w, bias=None):
    bias = normal(w.shape[1], seed=9, scale=0.1) if bias is None else bias
    nodes = [node("Gemm", "x w b", "y", "fc")]
    return kit.model(nodes, {"x": ["n", len(w)]}, "y", {"w": w, "b": bias})


def attention(sick):
    """The twin's mask is shallow enough to share a scale with the scores."""
    nodes = [
        node("MatMul", "x wq", "q", "query"),
        node("Transpose", "x", "k", "keys", perm=[0, 2, 1]),
        node("MatMul", "q k", "s", "scores"),
        node("Add", "s mask", "masked", "add mask"),
        node("Softmax", "masked", "p", "softmax"),
        node("MatMul", "p x", "y", "mix"),
    ]
    mask = np.triu(np.full((4, 4), -1e4 if sick else -4, np.float32), 1)
    model = kit.model(nodes, {"x": ["n", 4, WIDTH]}, "y", {"wq": weight() / 8, "mask": mask})
    return model, {"x": normal(SAMPLES, 4, WIDTH)}, {}


def outlier_channel(sick):
    x, w = inputs(), weight()
    x[:, 3] *= 200 if sick else 1
    w[3] /= 200 if sick else 1
    return layer(w), {"x": x}, {}


def outlier_token(sick):
    x = normal(SAMPLES, 12, WIDTH)
    x[:, 0] *= 200 if sick else 1
    nodes = [node("MatMul", "x w", "h", "fc"), node("LpNormalization", "h", "y", "norm")]
    return kit.model(nodes, {"x": ["n", 12, WIDTH]}, "y", {"w": weight()}), {"x": x}, {}


def spread(sick):
    sizes = np.logspace(0, -2.5 if sick else 0, WIDTH, dtype=np.float32)
    nodes = [node("MatMul", "x w", "h", "fc"), node("Div", "h sizes", "y", "undo")]
    model = kit.model(nodes, {"x": ["n", WIDTH]}, "y", {"w": weight() * sizes, "sizes": sizes})
    return model, {"x": inputs()}, {"scheme": "int8-per-tensor"}


def narrow_calibration(sick):
    return layer(weight()), {"x": inputs()}, {"calib": {"x": inputs() * (0.3 if sick else 1.2)}}


def keen_calibrator(sick):
    return layer(weight()), {"x": inputs()}, {"percentile": 90.0 if sick else 100.0}


def boxes_and_scores(sick):
    size = np.float32(600 if sick else 1)
    nodes = [
        node("MatMul", "x wb", "boxes", "box head"),
        node("MatMul", "x ws", "scores", "score head"),
        node("Concat", "boxes scores", "both", "join", axis=1),
        node("Neg", "both", "y"),  # a Concat that ends the model would get no 8-bit scale
    ]
    weights = {"wb": weight(1, columns=4) * size, "ws": weight(2, columns=20)}
    model = kit.model(nodes, {"x": ["n", WIDTH]}, "y", weights)
    return model, {"x": inputs()}, {"ops": "MatMul,Concat"}


def joined_inputs(sick):
    w = weight()
    w[:8] /= 300 if sick else 1
    nodes = [node("Concat", "a b", "x", "join", axis=1), node("MatMul", "x w", "y", "fc")]
    model = kit.model(nodes, {"a": ["n", 8], "b": ["n", WIDTH - 8]}, "y", {"w": w})
    return model, {"a": inputs()[:, :8] * (300 if sick else 1), "b": inputs()[:, 8:]}, {}


def offset_inputs(sick):
    mean, w = np.float32(12 if sick else 0), weight()
    return layer(w, -mean * w.sum(axis=0)), {"x": inputs() + mean}, {}


def huge_bias(sick):
    bias = normal(WIDTH, seed=9)
    bias[0] = 1e8 if sick else 1
    nodes = [node("Gemm", "x w b", "h", "fc"), node("Tanh", "h", "y", "squash")]
    model = kit.model(nodes, {"x": ["n", WIDTH]}, "y", {"w": weight(), "b": bias})
    return model, {"x": inputs()}, {"scheme": "int8-per-tensor"}


def tiny_weights(sick):
    return layer(weight() * (1e-7 if sick else 1), normal(WIDTH, seed=9)), {"x": inputs()}, {}


def long_sum(sick):
    """70,000 products of 255 and 127 pass 2³¹, and onnxruntime's integer kernel wraps."""
    length = 70_000 if sick else 700
    w = np.ones((length, 2), np.float32)
    model = kit.model([node("MatMul", "x w", "y", "fc")], {"x": ["n", length]}, "y", {"w": w})
    x = 1 - np.abs(normal(2, length, scale=0.01)) if sick else np.abs(normal(16, length))
    return model, {"x": x}, {"acc_bits": 32}


def fused_weights(sick):
    """MatMulNBits rounds its input to 8 bits, which an outlier does not survive."""
    x, w = inputs(), weight()
    x[:, 3] *= 300 if sick else 1
    w[3] = 0
    model = kit.model([node("MatMul", "x w", "y", "fc")], {"x": ["n", WIDTH]}, "y", {"w": w})
    return model, {"x": x}, {"scheme": "w4"}


def scaled_between(factor):
    nodes = [node("MatMul", "x w1", "h", "up"), node("MatMul", "h w2", "y", "down")]
    weights = {"w1": weight(1) * factor**0.5, "w2": weight(2) * factor**-0.5}
    model = kit.model(nodes, {"x": ["n", WIDTH]}, "y", weights)
    return model, {"x": inputs() * factor**0.5}, {"scheme": "fp16"}


def large_activations(sick):
    return scaled_between(1e5 if sick else 100.0)


def tiny_activations(sick):
    return scaled_between(1e-8 if sick else 0.01)


def cancellation(sick):
    near = weight(1) + weight(2) * (0.03 if sick else 2)
    nodes = [
        node("MatMul", "x w1", "a", "left"),
        node("MatMul", "x w2", "b", "right"),
        node("Sub", "a b", "y", "difference"),
    ]
    model = kit.model(nodes, {"x": ["n", WIDTH]}, "y", {"w1": weight(1), "w2": near})
    return model, {"x": inputs()}, {}
