"""The vendors' compilers as oracles. They run in a child process, as a bad graph may crash them."""

import sys
from functools import cache


@cache
def _htp():
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    ort.disable_telemetry_events()
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices, settings)
    return lambda model: ort.InferenceSession(model, options, enable_fallback=0)


@cache
def _openvino():
    sys.modules["openvino.tools.ovc"] = None  # it would start the telemetry
    import openvino

    return openvino.Core()


def on_htp(model, feed):
    return _htp()(model).run(None, feed)


def openvino_lacks(model):
    """Whether it has no conversion for the operator, whatever else is wrong with the node."""
    try:
        _openvino().read_model(model)
    except Exception as error:
        return "No conversion rule" in str(error)
    return False


def in_openvino(model, feed):
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = _openvino().compile_model(_openvino().read_model(model), "CPU", options)
    return compiled(feed).to_tuple()
