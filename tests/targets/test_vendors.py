"""Verdicts on the vendors' own runtimes, where they are installed."""

import sys

import numpy as np
import onnxruntime as ort
import pytest

import qanalyze
from qanalyze.errors import RefusalError
from qanalyze.execute import vendors
from tests import kit
from tests.kit import node, normal
from tests.targets.graphs import DATA, network
from tests.targets.test_joins import nested_head, split_head


@pytest.fixture
def any_spread(monkeypatch):
    """A busy machine must not leave the speed out."""
    monkeypatch.setattr("qanalyze.execute.timing._MOST_SPREAD", float("inf"))


TEST = {"x": normal(4, 3, 8, 8, seed=7)}


def in_openvino(path):
    sys.modules["openvino.tools.ovc"] = None  # it would start the telemetry
    compiled = pytest.importorskip("openvino").Core().compile_model(path, "CPU")
    return lambda feed: compiled(feed)[0]


def on_htp(path):
    qnn = pytest.importorskip("onnxruntime_qnn")
    if not any(device.ep_name == qnn.EP_NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices, settings)
    session = ort.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def needs(target):
    if not vendors.VENDORS[target].is_installed:
        pytest.skip(f"{vendors.VENDORS[target].package} is not installed")


@pytest.mark.parametrize(
    ("target", "scheme", "runtime"),
    [("openvino", "int8", in_openvino), ("qnn", "int8", on_htp), ("qnn", "w8a16", on_htp)],
)
def test_the_verdict_is_that_of_the_written_file_on_the_runtime(
    target, scheme, runtime, tmp_path, any_spread
):
    needs(target)
    result = qanalyze.quantize(
        network(), TEST, calib=DATA, target=target, scheme=scheme, output="y"
    )
    result.save(tmp_path / "model.onnx")
    run, expected = runtime(tmp_path / "model.onnx"), kit.tensors(network(), TEST, ["y"])["y"]
    verdict, device = result.verdict, result.verdict.device
    assert kit.same_db(verdict.qsnr, kit.qsnr(expected, [run(feed) for feed in kit.feeds(TEST)]))
    assert kit.same_db(device.simulated_qsnr, kit.output_qsnr(network(), result.model, TEST))
    assert verdict.qsnr > 20
    assert f"Measured on {device.runtime}" in " ".join(str(result).split())
    assert (verdict.speedup is None) == (target == "qnn")


@pytest.mark.parametrize("head", [nested_head, split_head])
@pytest.mark.parametrize(("target", "runtime"), [("openvino", in_openvino), ("qnn", on_htp)])
def test_the_runtime_keeps_the_scores_beside_the_boxes(head, target, runtime, tmp_path):
    needs(target)
    qanalyze.quantize(head(), TEST, calib=DATA, target=target).save(tmp_path / "model.onnx")
    run, expected = runtime(tmp_path / "model.onnx"), kit.tensors(head(), TEST, ["y"])["y"]
    scores = [run(feed)[..., 4:] for feed in kit.feeds(TEST)]
    assert kit.qsnr([rows[..., 4:] for rows in expected], scores) > 20


def test_htp_compiles_a_transformer_and_a_mix_of_widths(samples):
    needs("qnn")
    model, data = kit.sample(samples, "transformer", 8)
    assert qanalyze.quantize(model, data, target="qnn", plain=True).verdict.qsnr > 20
    wide = {
        "version": 1,
        "node_overrides": {"n_c1": {"scheme": "w8a16"}, "n_bent": {"scheme": "w8a16"}},
    }
    assert qanalyze.quantize(network(), TEST, target="qnn", recipe=wide).verdict.qsnr > 20


def test_what_htp_refuses_is_named_and_not_written(tmp_path):
    needs("qnn")
    model = kit.model([node("Erf", "x", "y")], {"x": [1, 8]}, "y")
    hopeful = {"like": "qnn", "name": "hopeful", "operators": None}
    result = qanalyze.quantize(model, normal(4, 8), target=hopeful)
    assert (result.verdict.grade, "the Erf 'n_y'" in result.verdict.reason) == ("broken", True)
    with pytest.raises(RefusalError, match="Erf"):
        result.save(tmp_path / "model.onnx")


def test_bench_times_in_openvino_and_reads_its_kernels():
    needs("openvino")
    model, data = kit.dense(256, 2), normal(8, 256)
    other = qanalyze.quantize(model, data, target="openvino", exclude="fc1", quick=True).model
    first, second = qanalyze.bench(model, other, data=data, target="openvino", seconds=0.01).models
    assert (first.integer_share, second.integer_share) == (0, 0.5)
    assert [row.name for row in second.float_nodes] == ["fc1"]
    assert second.speedup == pytest.approx(first.ms / second.ms)


@pytest.mark.parametrize(("target", "package"), [("openvino",) * 2, ("qnn", "onnxruntime-qnn")])
def test_without_the_runtime_it_says_so_and_how_to_install_it(without_vendors, target, package):
    result = qanalyze.stats(network(), TEST, target=target)
    assert (result.verdict.device.runtime, result.verdict.speedup) == (None, None)
    assert f"Simulated on the CPU: `pip install {package}`" in " ".join(str(result).split())


def test_a_large_gap_is_traced_to_the_first_node(monkeypatch):
    """This runtime computes a Sigmoid for each Tanh."""

    def faulty(self, model, runtime):
        model = model.clone()
        for item in (item for item in model.graph if item.op_type == "Tanh"):
            item.op_type = "Sigmoid"
        vars(self).update(vars(vendors.Segment.of_model(model, runtime)))

    monkeypatch.setattr(vendors.Vendor, "is_installed", True)
    monkeypatch.setattr(vendors.VendorSession, "__init__", faulty)
    monkeypatch.setattr(vendors.VendorSession, "run", vendors.Segment.run)
    result = qanalyze.stats(network(), TEST, target="qnn", fail_below=20, quick=True)
    assert (result.verdict.device.parts_at, result.target_met) == ("n_bent", False)
    assert result.verdict.device.simulated_qsnr > 20 > result.verdict.qsnr
    assert np.isfinite(result.verdict.qsnr)


@pytest.mark.parametrize("target", ["openvino", "qnn"])
def test_an_input_with_a_default_needs_no_data(target):
    """Old exports of PyTorch list a counter that nothing reads among the inputs."""
    needs(target)
    inputs = {"x": [1, 8], "batches": (np.int64, [])}
    weights = {"w": normal(8, 8), "batches": np.array(100)}
    model = kit.model([node("MatMul", "x w", "y")], inputs, "y", weights)
    verdict = kit.quick_quantize(model, normal(16, 8), target=target).verdict
    assert (verdict.device.runtime is not None, verdict.qsnr > 20) == (True, True)


def test_htp_runs_a_prelu_in_16_bits():
    needs("qnn")
    model = kit.model([node("PRelu", "x slope", "y")], {"x": [1, 8]}, "y", {"slope": normal(8)})
    assert kit.plain_quantize(model, normal(16, 8), target="qnn", scheme="w8a16").verdict.qsnr > 10


@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_openvino_does_not_fuse_a_pointwise_conv_with_a_transpose(scheme):
    """It would ignore that this Transpose also swaps the height and the width."""
    needs("openvino")
    nodes = [node("Conv", "x w", "scores"), node("Transpose", "scores", "y", perm=[0, 3, 2, 1])]
    model = kit.model(nodes, {"x": [1, 32, 4, 4]}, "y", {"w": normal(32, 32, 1, 1, seed=1)})
    result = kit.plain_quantize(model, normal(4, 32, 4, 4), target="openvino", scheme=scheme)
    assert len(result.weights) == 1
    assert result.verdict.qsnr == pytest.approx(result.verdict.device.simulated_qsnr, abs=3)
