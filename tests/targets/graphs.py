"""Small models with every kind of node that a target has a rule for, and a plain reader of QDQ."""

import numpy as np
from onnx import numpy_helper

from tests import kit
from tests.kit import node, normal

DATA = {"x": normal(16, 3, 8, 8)}


def network(batch="n"):
    """Residual and joined branches, a spelt-out HardSwish, pools, gates and a Softmax."""
    weights = {"w0": normal(8, 3, 3, 3) / 5, "b0": normal(8), "w1": normal(8, 8, 3, 3, seed=1) / 8}
    weights |= {"bias": normal(1, 8, 1, 1), "up": normal(16, 4, 2, 2) / 4, "fc": normal(10, 4)}
    weights |= {"b": normal(10), "mix": normal(10, 10) / 3, "pads": np.array([0, 0, 1, 1] * 2)}
    weights |= {name: np.float32(x) for name, x in (("zero", 0), ("three", 3), ("six", 6))}
    nodes = [
        *(node("Conv", "x w0 b0", "c0", pads=[1] * 4), node("Relu", "c0", "r0")),
        *(node("Conv", "r0 w1", "c1", pads=[1] * 4), node("Add", "c1 bias", "biased")),
        *(node("Add", "biased r0", "sum"), node("Add", "sum three", "shifted")),
        *(node("Clip", "shifted zero six", "clipped"), node("Mul", "sum clipped", "gated")),
        *(node("Div", "gated six", "swish"), node("Sigmoid", "r0", "gate")),
        *(node("Concat", "swish gate", "both", axis=1), node("Pad", "both pads", "padded")),
        node("MaxPool", "padded", "pooled", kernel_shape=[2, 2], strides=[2, 2]),
        *(node("ConvTranspose", "pooled up", "large"), node("Tanh", "large", "bent")),
        *(node("GlobalAveragePool", "bent", "mean"), node("Flatten", "mean", "flat")),
        *(node("Gemm", "flat fc b", "h", transB=1), node("MatMul", "h mix", "z")),
        *(node("Softmax", "z", "p"), node("Identity", "p", "y")),
    ]
    return kit.model(nodes, {"x": [batch, 3, 8, 8]}, "y", weights)


class Qdq:
    """Reads a written file with nothing but onnx."""

    def __init__(self, model):
        self.model, self.arrays = model, kit.stored(model)
        self.makers = {name: item for item in model.graph.node for name in item.output}
        self.operators = [item for item in model.graph.node if "uantizeLinear" not in item.op_type]

    def of(self, *op_types):
        return [item for item in self.operators if item.op_type in op_types]

    def readers(self, name):
        return [item for item in self.model.graph.node if name in item.input]

    def decoder(self, name):
        maker = self.makers.get(name)
        return maker if maker and maker.op_type == "DequantizeLinear" else None

    def encoder(self, item):
        """The quantizer of a node's output, behind a Relu if one is fused into it."""
        reader, *copies = self.readers(item.output[0])
        assert all((c.op_type, c.input) == (reader.op_type, reader.input) for c in copies)
        return self.encoder(reader) if reader.op_type == "Relu" else reader

    def qparams(self, coder):
        return tuple(self.arrays[name] for name in coder.input[1:])

    def set(self, name, array):
        (stored,) = (tensor for tensor in self.model.graph.initializer if tensor.name == name)
        stored.CopyFrom(numpy_helper.from_array(np.asarray(array), name))
