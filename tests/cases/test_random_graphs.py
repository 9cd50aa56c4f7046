"""Random small graphs through the main commands, against plain onnxruntime."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from tests import kit
from tests.kit import node, quick_compare, quick_compress, quick_stats

WIDTH = 12
DATA = {"x": kit.normal(3, 5, WIDTH)}


class Builder:
    """Every step takes tensors of the input's shape, and adds one."""

    def __init__(self):
        self.nodes, self.tensors, self.others = [], ["x"], {}
        self.weights = {"zero": np.float32(0), "two": np.array(2), "one": np.array([1])}
        self.weights["shared"] = kit.normal(WIDTH, WIDTH, scale=0.3)

    def add(self, op, inputs, **attributes):
        self.nodes.append(node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def weight(self, *shape):
        name = f"w{len(self.weights)}"
        self.weights[name] = kit.normal(*shape, seed=len(self.weights), scale=0.3)
        return name

    def inner(self, source, *more):
        name = f"inner{len(self.weights)}"
        return [node("MatMul", [source, self.weight(WIDTH, WIDTH)], [name]), *more], name

    def product(self, a, b):
        return self.add("MatMul", [a, self.weight(WIDTH, WIDTH)])

    def shared(self, a, b):
        return self.add("Relu", [self.add("MatMul", [a, "shared"])])

    def transposed(self, a, b):
        return self.add("MatMul", [a, self.add("Transpose", ["shared"])])

    def constant(self, a, b):
        value = numpy_helper.from_array(kit.normal(WIDTH, WIDTH, seed=len(self.nodes), scale=0.3))
        return self.add("MatMul", [a, self.add("Constant", [], value=value)])

    def convolution(self, a, b):
        conv = self.add("Conv", [a, self.weight(5, 5, 3), self.weight(5)], pads=[1, 1])
        parts = [self.weight(5) for _ in range(3)]
        return self.add("BatchNormalization", [conv, *parts, self.add("Abs", [self.weight(5)])])

    def attention(self, a, b):
        scores = self.add("MatMul", [a, self.add("Transpose", [b], perm=[0, 2, 1])])
        return self.add("MatMul", [self.add("Softmax", [scores]), b])

    def residual(self, a, b):
        return self.add("Add", [a, b])

    def squash(self, a, b):
        return self.add("Tanh", [a])

    def boolean(self, a, b):
        test = self.add("Greater", [a, "zero"])
        self.others[test] = (bool, None)
        return self.add("Where", [test, a, b])

    def integer(self, a, b):
        self.others[self.add("ArgMax", [a])] = (np.int64, None)
        whole = self.add("Cast", [b], to=TensorProto.INT32)
        return self.add(
            "Add",
            [
                self.add("Reshape", [a, self.add("Shape", [b])]),
                self.add("Cast", [whole], to=TensorProto.FLOAT),
            ],
        )

    def sequence(self, a, b):
        return self.add("ConcatFromSequence", [self.add("SplitToSequence", [a], axis=1)], axis=1)

    def branch(self, a, b):
        sides = [kit.graph(nodes, {}, name) for nodes, name in (self.inner(a), self.inner(b))]
        test = self.add("GreaterOrEqual", [self.add("ReduceL2", [a], keepdims=0), "zero"])
        return self.add("If", [test], then_branch=sides[0], else_branch=sides[1])

    def loop(self, a, b):
        i, go, again, state = (f"{part}{len(self.nodes)}" for part in ("i", "go", "again", "state"))
        nodes, name = self.inner(state, node("Identity", [go], [again]))
        inputs = {i: (np.int64, []), go: (bool, []), state: None}
        return self.add(
            "Loop", ["two", "", a], body=kit.graph(nodes, inputs, {again: (bool, []), name: None})
        )


STEPS = """product shared transposed constant convolution attention residual squash boolean integer
sequence branch loop"""


@st.composite
def models(draw):
    builder = Builder()
    for step in draw(st.lists(st.sampled_from(STEPS.split()), min_size=1, max_size=7)):
        picks = (draw(st.sampled_from(builder.tensors[::-1])) for _ in range(2))
        builder.tensors.append(getattr(builder, step)(*picks))
    used = {name for item in builder.nodes for name in item.input}
    ends = [name for name in builder.tensors[1:] if name not in used or draw(st.booleans())]
    outputs = {**dict.fromkeys(ends), **builder.others}
    return kit.model(builder.nodes, {"x": [1, 5, WIDTH]}, outputs, builder.weights)


def check_outputs(rows, source, other):
    floats = [row for row in rows if row.is_float]
    assert floats
    for row in floats:
        assert kit.same_db(row.qsnr, kit.output_qsnr(source, other, DATA, row.name)), row.name


def check_nodes(rows, source, result):
    top = {name for item in source.graph.node for name in item.output}
    rows = [row for row in rows if row.tensor in top]
    floats = kit.tensors(source, DATA, [row.tensor for row in rows])
    others = kit.unscaled_tensors(source, result, DATA, floats)
    for row in rows:
        assert kit.same_db(row.qsnr, kit.qsnr(floats[row.tensor], others[row.tensor])), row.name


@settings(max_examples=25)
@given(models(), st.sampled_from(["int8", "int8", "w4", "w8a16", "dynamic", "fp16"]), st.booleans())
def test_stats_and_compare(source, scheme, plain):
    result = quick_stats(source, DATA, scheme=scheme, plain=plain)
    written = result.model
    check_outputs(result.outputs, source, written)
    check_nodes(result.nodes, source, result)
    assert not [note for note in result.notes if "optimisations" in note], kit.op_types(source)
    listed = {name for row in result.nodes for name in (row.name, *row.fused)}
    listed |= {row.name for row in result.skipped}
    assert {
        item.name for item in source.graph.node if item.op_type in ("MatMul", "Conv", "Loop")
    } <= listed
    compared = quick_compare(source, written, DATA)
    check_outputs(compared.outputs, source, written)
    products = [
        row
        for row in compared.nodes
        if row.op == "MatMul" and row.tensor == result[row.name].tensor
    ]
    if products and plain:  # `compare` gives a product the quantizer that all its readers share
        check_nodes(products, source, result)


@given(models())
def test_compress_weights(source):
    result = quick_compress(source, DATA, bits=4, force=True)
    check_outputs(result.outputs, source, result.model)
    assert result.bytes_after == len(result.model.SerializeToString())
