"""A graph or a point cloud is one sample, and a batch stays a batch."""

import numpy as np
import onnx_ir as ir
import pytest

from qanalyze.data import DataOptions, open_data
from qanalyze.graph.inputs import input_specs
from tests import kit
from tests.kit import node, normal, quick_stats

X = normal(40, 3)
EDGES = np.random.default_rng(0).integers(0, 40, (2, 90))
WEIGHTS = {"w": normal(3, 8), "zero": np.array(0), "one": np.array(1), "first": np.array([0])}
WEIGHTS |= {"last": np.array([1]), "channels": np.array([1, 8, -1])}
POOLED = [node("ReduceMax", "h", "top", axes=[0]), node("Add", "h top", "y")]
PAIRS = [node("Transpose", "h", "t"), node("MatMul", "h t", "pairs")]
MESSAGES = [
    node("Gather", "edges zero", "from"),
    node("Gather", "edges one", "into"),
    node("Gather", "h from", "sent"),
    node("Unsqueeze", "into last", "at"),
    node("ScatterND", "h at sent", "y", reduction="add"),
]


def model(nodes, rows="N", outputs="y", **inputs):
    nodes = [node("MatMul", "x w", "h"), *nodes]
    return kit.model(nodes, {"x": [rows, 3], **inputs}, outputs, WEIGHTS)


def opened(source, data):
    return open_data(data, input_specs(ir.from_proto(source)), DataOptions())


@pytest.mark.parametrize("rows", ["N", "s77", None, "points"])
@pytest.mark.parametrize(
    "nodes",
    [
        POOLED,
        [node("ReduceMean", "h", "y", axes=[0])],
        [*PAIRS, node("MatMul", "pairs h", "y")],
        [PAIRS[0], node("Reshape", "t channels", "line"), node("GlobalMaxPool", "line", "y")],
    ],
    ids=["pooled and added", "pooled", "attention", "as channels"],
)
def test_a_point_cloud_runs_whole(nodes, rows):
    data = opened(model(nodes, rows), X)
    assert [batch.feed["x"].shape for batch in data] == [X.shape]
    assert data.samples == 1
    assert "ran whole, as one sample" in " ".join(data.notes)


@pytest.mark.parametrize("rows", ["s77", "nodes"])
def test_a_graph_is_measured_as_onnxruntime_runs_it(rows):
    source, feed = model(MESSAGES, rows, edges=(np.int64, [2, "s3"])), {"x": X, "edges": EDGES}
    result = quick_stats(source, feed)
    wanted, found = (kit.session(m).run(None, feed)[0] for m in (source, result.model))
    assert result.output_qsnr == pytest.approx(kit.qsnr(wanted, found), abs=0.01)
    assert opened(source, feed).samples == 1


def test_several_clouds_are_a_sample_each():
    assert opened(model(POOLED), np.stack([X, X + 1])).sizes.tolist() == [1, 1]
    assert opened(model(POOLED), [X, X[:9]]).sizes.tolist() == [1, 1]


@pytest.mark.parametrize(
    "source",
    [
        model([node("Softmax", "h", "y")]),
        model([node("ReduceMax", "h", "y", axes=[1])]),
        model([node("ReduceMax", "h", "peak"), node("Div", "h peak", "y")]),
        model([node("ReduceMean", "h", "y", axes=[0])], outputs="h y"),
        model(PAIRS, outputs="pairs"),
        model(POOLED, "batch_size"),
    ],
    ids=["classes", "features", "one peak", "a mean beside the rows", "similarities", "named"],
)
def test_stacked_samples_stay_samples(source):
    assert opened(source, X).sizes.tolist() == [1] * len(X)
