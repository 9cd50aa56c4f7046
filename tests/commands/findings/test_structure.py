"""Faults in how another tool built its model, and its fixes given to that tool as typed."""

import ast
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

from qanalyze.findings.causes import with_findings
from qanalyze.results.bench import FloatNode
from tests import kit
from tests.kit import quick_compare, quick_quantize, quick_stats
from tests.matching import tools

SIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
FORMS = {
    "QDQ": lambda model, feeds, **more: tools.static(model, feeds, **SIGNED | more),
    "QOperator": lambda model, feeds, **more: tools.static(
        model, feeds, quant_format=QuantFormat.QOperator, **SIGNED | more
    ),
    "dynamic": tools.dynamic,
}


def keywords(finding):
    typed = finding.fix.splitlines()[0].split(": ", 1)[1]
    call = ast.parse(f"f({typed})", mode="eval").body
    found = {
        word.arg: eval(ast.unparse(word.value), {"QuantType": QuantType}) for word in call.keywords
    }
    return {"extra" if key == "extra_options" else key: value for key, value in found.items()}


def finding_of(result, cause):
    return next((finding for finding in result.findings if finding.cause == cause), None)


def large_pairs():
    rng = np.random.default_rng(0)
    weight = rng.uniform(0.5, 1, (16, 8)).astype(np.float32)
    model = kit.model([kit.node("MatMul", "x w", "y", "fc")], {"x": [8, 16]}, "y", {"w": weight})
    return model, {"x": rng.uniform(0, 1, (8, 16)).astype(np.float32)}, weight


@pytest.mark.parametrize("form", FORMS)
def test_saturation_is_found_on_any_cpu_with_the_harm_of_16_bit_pairs(form):
    model, data, weight = large_pairs()
    result = quick_compare(model, FORMS[form](model, [data]), data)
    x, w = np.rint(data["x"] / data["x"].max() * 255), np.rint(weight / weight.max() * 127)
    pairs = (x[:, :, None] * w).reshape(8, 8, 2, 8).sum(axis=2)
    wanted = kit.qsnr(x @ w, pairs.clip(-32768, 32767).sum(axis=1))
    assert result["fc"].saturation_qsnr == pytest.approx(wanted, abs=0.5)
    finding = finding_of(result, "kernel-saturation")
    assert finding.nodes == ["fc"]
    mended = quick_compare(model, FORMS[form](model, [data], **keywords(finding)), data)
    assert finding_of(mended, "kernel-saturation") is None
    assert mended.verdict.qsnr > wanted + 10


def test_our_own_weights_do_not_saturate():
    model, data, _ = large_pairs()
    assert quick_compare(model, quick_quantize(model, data).model, data).findings == []


def test_a_relu_that_was_dropped_into_a_symmetric_quantizer():
    nodes = [kit.node("MatMul", "x w", "h", "fc"), kit.node("Relu", "h", "y", "relu")]
    model = kit.model(nodes, {"x": ["n", 16]}, "y", {"w": kit.normal(16, 16, seed=1)})
    data = {"x": kit.normal(32, 16)}
    other = tools.static(model, [data], **tools.UNSIGNED)
    assert finding_of(quick_compare(model, other, data), "lost-activation") is None
    last = [node for node in other.graph.node if node.op_type == "QuantizeLinear"][-1]
    (zero,) = [tensor for tensor in other.graph.initializer if tensor.name == last.input[2]]
    zero.CopyFrom(onnx.numpy_helper.from_array(np.array(128, np.uint8), zero.name))
    assert np.min(kit.tensors(other, data, ["y"])["y"]) < 0
    finding = quick_compare(model, other, data).findings[0]
    assert (finding.cause, "relu" in finding.evidence) == ("lost-activation", True)


def test_weights_in_constant_nodes_are_named():
    weight = onnx.numpy_helper.from_array(kit.normal(64, 64, seed=1))
    nodes = [kit.node("Constant", "", "w", value=weight), kit.node("MatMul", "x w", "y", "fc")]
    model, data = kit.model(nodes, {"x": ["n", 64]}, "y"), {"x": kit.normal(8, 64)}
    result = quick_compare(model, tools.dynamic(model, [data]), data)
    finding = finding_of(result, "float-weights")
    assert (finding.nodes, "Constant nodes" in finding.evidence) == (["fc"], True)
    ours = quick_compare(model, quick_quantize(model, data).model, data)
    assert finding_of(ours, "float-weights") is None


def test_a_slow_model_names_what_failed_to_fuse():
    """The speed differs between machines, so it is set by hand."""
    data = kit.normal(8, 16)
    result = quick_stats(kit.dense(16, 2), data, calib=data)
    assert result.findings == []
    node = FloatNode(name="fc1", op="Gemm", share=0.5, reason="its bias is in float")
    slow = replace(result, verdict=replace(result.verdict, speedup=0.5), unfused=[node])
    (finding,) = with_findings(slow).findings
    assert (finding.cause, finding.nodes) == ("slower-than-float", ["fc1"])
    assert "50% of the matrix work" in finding.evidence
