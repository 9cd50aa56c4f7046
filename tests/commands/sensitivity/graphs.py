"""Small models of the kinds that `sensitivity` and `tune` must handle, each with its data."""

import numpy as np

from tests.kit import graph, model, node, normal

WIDTH = 16


def weight(seed, rows=WIDTH, columns=WIDTH):
    return normal(rows, columns, seed=seed, scale=rows**-0.5)


def rows(count=16, seed=50):
    return {"x": normal(count, WIDTH, seed=seed)}


def chain(depth=3, **replaced):
    """MatMuls with Tanh between them."""
    nodes, source = [], "x"
    for layer in range(depth):
        out = "y" if layer == depth - 1 else f"h{layer}"
        nodes.append(node("MatMul", f"{source} w{layer}", out, f"fc{layer}"))
        if out != "y":
            nodes.append(node("Tanh", out, source := f"t{layer}"))
    weights = {f"w{layer}": weight(layer) for layer in range(depth)}
    return model(nodes, {"x": ["n", WIDTH]}, "y", weights | replaced)


def outlier_channel(where=1, size=300):
    """`chain`, but one channel is huge on its way into a layer, whose weight undoes that."""
    gains = np.ones(WIDTH, np.float32)
    gains[3] = size
    proto = chain(**{f"w{where}": weight(where) / gains[:, None], "gains": gains})
    at = next(i for i, layer in enumerate(proto.graph.node) if layer.name == f"fc{where}")
    source = proto.graph.node[at].input[0]
    proto.graph.node[at].input[0] = "loud"
    proto.graph.node.insert(at, node("Div", f"{source} inverse", "loud"))
    proto.graph.initializer.extend(graph([], {}, {}, {"inverse": 1 / gains}).initializer)
    return proto


def two_outputs():
    nodes = [
        node("MatMul", "x w0", "h", "trunk"),
        node("Relu", "h", "r"),
        node("MatMul", "r w1", "y", "head.0"),
        node("Gemm", "r w2 b", "z", "head.1"),
        node("ArgMax", "z", "best", axis=1),
    ]
    weights = {"w0": weight(0), "w1": weight(1), "w2": weight(2), "b": normal(WIDTH, seed=3)}
    outputs = {"y": None, "z": None, "best": (np.int64, None)}
    return model(nodes, {"x": ["n", WIDTH]}, outputs, weights)


def shared_weight():
    nodes = [
        node("MatMul", "x w", "a", "first"),
        node("Tanh", "a", "t"),
        node("MatMul", "t w", "b", "second"),
        node("Tanh", "b", "u"),
        node("MatMul", "u v", "y", "last"),
    ]
    return model(nodes, {"x": ["n", WIDTH]}, "y", {"w": weight(0), "v": weight(1)})


def branch():
    """All the work lies in the branch that a positive sum of squares takes."""
    inner = [
        node("Gemm", "x w0 b", "h", "inner0"),
        node("Relu", "h", "r"),
        node("MatMul", "r w1", "taken", "inner1"),
    ]
    other = graph([node("MatMul", "x w1", "untaken", "elsewhere")], {}, "untaken")
    nodes = [
        node("ReduceSumSquare", "x", "sum", keepdims=0),
        node("Greater", "sum zero", "positive"),
        node("If", "positive", "z", then_branch=graph(inner, {}, "taken"), else_branch=other),
        node("MatMul", "z w2", "y", "after"),
    ]
    weights = {f"w{i}": weight(i) for i in range(3)} | {"b": normal(WIDTH), "zero": np.float32(0)}
    return model(nodes, {"x": ["n", WIDTH]}, "y", weights)


def noisy():
    nodes = [
        node("MatMul", "x w0", "h", "fc0"),
        node("RandomNormalLike", "h", "draw"),
        node("Add", "h draw", "s"),
        node("MatMul", "s w1", "y", "fc1"),
    ]
    return model(nodes, {"x": ["n", WIDTH]}, "y", {"w0": weight(0), "w1": weight(1)})


def half():
    nodes = [node("MatMul", "x w0", "h", "fc0"), node("Tanh", "h", "t")]
    nodes.append(node("MatMul", "t w1", "y", "fc1"))
    weights = {f"w{i}": weight(i).astype(np.float16) for i in range(2)}
    return model(
        nodes, {"x": (np.float16, ["n", WIDTH])}, {"y": (np.float16, None)}, weights, 19, 9
    )


def nothing():
    return model([node("Tanh", "x", "y")], {"x": ["n", WIDTH]}, "y")


KINDS = {make.__name__: make for make in (two_outputs, shared_weight, branch, noisy, half)}


def data_for(kind, count=16):
    return {"x": rows(count)["x"].astype(np.float16 if kind == "half" else np.float32)}
