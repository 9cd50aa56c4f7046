"""A model in a vendor's runtime. These objects live in the child process of a `VendorSession`."""

import sys
import time
from importlib import import_module
from typing import Any

_MATRIX_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "Subgraph")


class OpenVinoModel:
    """A model that OpenVINO has compiled for the CPU."""

    def __init__(self, path: str, threads: int | None) -> None:
        # Importing its converter would start its telemetry.
        sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        core, options = import_module("openvino").Core(), {"INFERENCE_NUM_THREADS": threads or 1}
        self._model = core.compile_model(path, "CPU", options)
        self._request = self._model.create_infer_request()
        self._inputs = {name for port in self._model.inputs for name in port.get_names()}

    def run(self, feed: dict[str, Any], outputs: list[str]) -> list[Any]:
        results = self._request.infer({name: feed[name] for name in self._inputs & feed.keys()})
        return [results[name] for name in outputs]

    def integer_kernels(self) -> list[str]:
        """For each integer kernel, the names of the nodes that it was compiled from."""
        found = (node.get_rt_info() for node in self._model.get_runtime_model().get_ordered_ops())
        return [
            info["originalLayersNames"].astype(str)
            for info in found
            if info["layerType"].astype(str) in _MATRIX_LAYERS
            and info["runtimePrecision"].astype(str).lower() in ("u8", "i8")
        ]


class HtpModel:
    """Qualcomm's compiler, and on x86 its simulator. No node may fall back to the CPU."""

    def __init__(self, path: str, threads: int | None) -> None:
        ort, qnn = import_module("onnxruntime"), import_module("onnxruntime_qnn")
        ort.disable_telemetry_events()
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
        settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}

        def open_with(entry: str) -> Any:
            options = ort.SessionOptions()
            options.add_session_config_entry(entry, "1")
            options.add_provider_for_devices(devices, settings)
            return ort.InferenceSession(path, options, enable_fallback=0)

        try:
            self._session = open_with("session.disable_cpu_ep_fallback")
        except Exception:
            lenient = open_with("session.record_ep_graph_assignment_info")
            parts = lenient.get_provider_graph_assignment_info()
            left = [
                node for part in parts if part.ep_name != qnn.EP_NAME for node in part.get_nodes()
            ]
            main = [node for node in left if not node.op_type.endswith("uantizeLinear")] or left
            if not main:
                raise
            names = ", ".join(f"the {node.op_type} {node.name!r}" for node in main[:3])
            more = f" and {len(main) - 3} more" if main[3:] else ""
            raise ValueError(f"it leaves {names}{more} to the CPU") from None

    def run(self, feed: dict[str, Any], outputs: list[str]) -> list[Any]:
        inputs = (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        names = {given.name for given in inputs} & feed.keys()
        return list(self._session.run(outputs, {name: feed[name] for name in names}))


class LiteRtModel:
    """A .tflite file in LiteRT's interpreter, under its default options."""

    def __init__(self, threads: int | None) -> None:
        self._open = import_module("ai_edge_litert.interpreter").Interpreter
        self._threads = threads or 1

    def load(self, content: bytes) -> None:
        self._interpreter = self._open(model_content=content, num_threads=self._threads)
        self._interpreter.allocate_tensors()

    def run(self, inputs: list[Any]) -> list[Any]:
        """The inputs and the outputs are in the file's order, and in its types."""
        interpreter = self._interpreter
        for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(item["index"]) for item in interpreter.get_output_details()]


def seconds_of_run(model: OpenVinoModel | HtpModel, feed: dict[str, Any]) -> float:
    """The time of one run, without that of sending its inputs and outputs between processes."""
    began = time.perf_counter()
    model.run(feed, [])
    return time.perf_counter() - began
