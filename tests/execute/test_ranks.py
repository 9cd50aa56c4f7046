"""Operators that onnxruntime runs only if it knows the ranks of their inputs."""

import numpy as np
import pytest
from onnx import helper

import qanalyze
from qanalyze.execute.program import SEGMENT_NODES
from tests import kit
from tests.kit import node, normal, quick_compare, quick_stats

STEP = helper.make_graph(
    [
        node("Unsqueeze", "row axis", "column"),  # ONNX cannot see this axis from inside the body
        node("Add", "before column", "after"),
        node("Reshape", "after shape", "each"),
    ],
    "step",
    *(
        [helper.make_empty_tensor_value_info(name) for name in names.split()]
        for names in ("before row", "after each")
    ),
)
CASES = {
    "CausalConvWithState": [node("CausalConvWithState", "h kernel", "y state")],
    "LinearAttention": [
        node(
            "LinearAttention",
            "h h h",
            "y state",
            q_num_heads=2,
            kv_num_heads=2,
            update_rule="linear",
        )
    ],
    "Scan": [
        node("ReduceMean", "h first", "mean", keepdims=0),
        node("Unsqueeze", "mean axis", "start"),
        node("Shape", "start", "shape"),
        *(node("Relu", f"r{n}" if n else "h", f"r{n + 1}") for n in range(SEGMENT_NODES)),
        node("Scan", f"start r{SEGMENT_NODES}", "state y", body=STEP, num_scan_inputs=1),
    ],
}


@pytest.mark.parametrize("operator", CASES)
def test_they_run_in_a_segment_as_in_the_whole_model(operator):
    weights = {"w": normal(8, 8), "kernel": normal(4, 1, 3), "axis": [-1], "first": [0]}
    nodes = [node("MatMul", "x w", "h"), *CASES[operator]]
    versions = {"opset": 18} if operator == "Scan" else {"opset": 27, "ir_version": 13}
    source = kit.model(nodes, {"x": ["batch", 4, 8]}, "y", weights, **versions)
    try:
        kit.session(source)
    except Exception:
        if operator == "Scan":
            raise
        pytest.skip("this onnxruntime is older than the operator")
    data = {"x": normal(1, 4, 8)}
    result = quick_stats(source, data)
    wanted, found = (kit.session(m).run(None, data)[0] for m in (source, result.model))
    assert np.isfinite(qsnr := kit.qsnr(wanted, found))
    assert result.output_qsnr == pytest.approx(qsnr, abs=0.01)
    assert quick_compare(source, result.model, data).output_qsnr == pytest.approx(qsnr, abs=0.01)
    assert qanalyze.sensitivity(source, data).nodes
