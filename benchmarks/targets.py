"""Our models for two vendors' runtimes beside each vendor's own tool, run by that runtime."""

import sys
import tempfile
from functools import cache
from pathlib import Path

import onnxruntime as ort

import qanalyze
from benchmarks import measure, peers, suite

IN_OPENVINO = ("resnet18", "mobilenet", "minilm", "text_recogniser", "text_detector", "fastestdet")


@cache
def _htp_options() -> tuple[list, dict[str, str]]:
    import onnxruntime_qnn as qnn

    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    return devices, {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}


def on_htp(path: Path) -> suite.Runner:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(*_htp_options())
    running = ort.InferenceSession(path, options, enable_fallback=0)
    return lambda feed: running.run(None, feed)[0]


def in_openvino(path: Path) -> suite.Runner:
    sys.modules["openvino.tools.ovc"] = None  # it would start the telemetry
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": 1})
    return lambda feed: compiled(feed)[0]


def _written(name: str, target: str, folder: Path) -> Path:
    path, data = folder / f"{name}.onnx", suite.data(name, "calib")
    measure.qanalyze("quantize", suite.model(name), "--data", data, "--target", target, "-o", path)
    assert qanalyze.check(path, target=target).passed
    return path


def qnn(name: str, folder: Path) -> list[object]:
    ours, theirs = _written(name, "qnn", folder), peers.for_qnn(name)
    figures = suite.unseen_qsnr(name, ours, on_htp), suite.unseen_qsnr(name, ours)
    return [name, *(f"{x:.1f}" for x in (*figures, suite.unseen_qsnr(name, theirs, on_htp)))]


def openvino(name: str, folder: Path) -> list[object]:
    paths = [_written(name, "openvino", folder), peers.advised(name, "nncf")]
    speeds = suite.speedups(name, paths, 6, in_openvino)
    figures = (suite.unseen_qsnr(name, path, in_openvino) for path in paths)
    return [name, *map("{:.1f} dB, {:.2f}×".format, figures, speeds)]


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        measure.print_table(
            ["OpenVINO", "qanalyze", "NNCF"],
            (openvino(name, Path(work)) for name in IN_OPENVINO),
        )
        measure.print_table(
            ["HTP simulator, dB", "qanalyze", "the same on the CPU", "onnxruntime's configuration"],
            (qnn(name, Path(work)) for name in ("resnet18", "mobilenet", "classifier")),
        )


if __name__ == "__main__":
    main()
