import numpy as np
import onnx
import pytest
from onnx import helper

import qanalyze
from tests import kit
from tests.kit import quick_quantize


def notes(holder):
    return {entry.key.removeprefix("qanalyze."): entry.value for entry in holder.metadata_props}


def test_each_node_carries_its_figures_and_the_model_runs_as_before(run, samples, tmp_path):
    model, data = kit.sample(samples, "cnn", 2)
    out, saved = tmp_path / "out.onnx", tmp_path / "result.json"
    assert run("stats", model, "--annotate", out, "--json", saved).exit_code == 0
    result, written = qanalyze.load_result(saved), onnx.load(out)
    onnx.checker.check_model(written, full_check=True)
    assert kit.op_types(written) == kit.op_types(onnx.load(model))
    assert kit.output_qsnr(model, written, data, "logits") == np.inf
    assert float(notes(written)["output_qsnr"]) == pytest.approx(result.output_qsnr, abs=1e-3)
    nodes = {node.name: node for node in written.graph.node}
    for row in result.nodes:
        written = notes(nodes[row.name])
        figures = float(written["qsnr"]), float(written["local_qsnr"])
        assert figures == pytest.approx((row.qsnr, row.local_qsnr), abs=1e-3)
        assert f"qsnr {written['qsnr']}" in nodes[row.name].doc_string
        assert all(notes(nodes[name]) == {"fused_into": row.name} for name in row.fused)


def test_a_second_run_replaces_the_figures_and_keeps_the_users_own(run, tmp_path):
    model = kit.dense()
    model.graph.node[0].doc_string = "mine"
    helper.set_metadata_props(model.graph.node[0], {"owner": "me"})
    source, first, second, other = (tmp_path / f"{name}.onnx" for name in "abcd")
    onnx.save(model, source)
    quick_quantize(model, scheme="w4").save(other)
    assert run("stats", source, "--annotate", first).exit_code == 0
    assert run("compare", first, other, "--annotate", second).exit_code == 0
    written = onnx.load(second)
    assert "scheme" not in notes(written)
    assert notes(written)["other"] == "d.onnx"
    (node,) = written.graph.node
    assert notes(node)["owner"] == "me"
    assert [line[:4] for line in node.doc_string.splitlines()] == ["mine", "qana"]


def test_unnamed_nodes_inside_a_function(run, tmp_path):
    body = [kit.node("MatMul", "a b", "h", ""), kit.node("Tanh", "h", "c", "")]
    layer = helper.make_function(
        "own", "Layer", ["a", "b"], ["c"], body, [helper.make_opsetid("", 17)]
    )
    call = kit.node("Layer", "x w", "y", domain="own")
    model = kit.model([call], {"x": ["n", 8]}, "y", {"w": kit.normal(8, 8)}, functions=[layer])
    onnx.save(model, source := tmp_path / "model.onnx")
    assert run("stats", source, "--annotate", tmp_path / "out.onnx").exit_code == 0
    assert [notes(node)["step"] for node in onnx.load(tmp_path / "out.onnx").graph.node] == [
        "0",
        "1",
    ]


def test_it_refuses_the_input_and_several_schemes(run, tmp_path):
    onnx.save(kit.dense(), source := tmp_path / "model.onnx")
    assert "never overwritten" in run("stats", source, "--annotate", source).stderr
    several = ("--scheme", "w4", "--scheme", "w8", "--annotate", tmp_path / "out.onnx")
    assert "Give --scheme once" in run("stats", source, *several).stderr
