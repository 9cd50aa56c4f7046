"""The .tflite files on LiteRT, on TFLite Micro and in Arm's compiler, beside their ONNX form."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
from ai_edge_litert.interpreter import Interpreter

import qanalyze
from benchmarks import decode, inputs, measure, scores, suite
from benchmarks.hard import CONFIDENT, is_found
from benchmarks.inputs import Arrays

SAMPLES = measure.ROOT / "sample_models"
DEVICE_PYTHON = os.environ.get("QANALYZE_DEVICE_PYTHON", sys.executable)
_ON_MICRO = """
import sys
import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

interpreter, outputs = Interpreter.from_file(sys.argv[1]), []
for codes in np.load(sys.argv[2]):
    interpreter.set_input(codes, 0)
    interpreter.invoke()
    outputs.append(interpreter.get_output(0))
np.save(sys.argv[2], outputs)
"""


def _encoded(interpreter: Interpreter, feed: Arrays) -> np.ndarray:
    (image,) = feed.values()
    scale, zero_point = interpreter.get_input_details()[0]["quantization"]
    codes = np.clip(np.rint(image / np.float32(scale)) + zero_point, -128, 127)
    return np.ascontiguousarray(codes.transpose(0, 2, 3, 1), np.int8)


def simulated(path: Path) -> suite.Runner:
    """The ONNX form node by node. Fused, its weights would saturate on a CPU without VNNI."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def on_litert(path: Path, feeds: list[Arrays]) -> Iterator[np.ndarray]:
    """The ONNX model's output. A detector's parts are joined along their channels."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    for feed in feeds:
        interpreter.set_tensor(
            interpreter.get_input_details()[0]["index"], _encoded(interpreter, feed)
        )
        interpreter.invoke()
        parts = []
        for output in interpreter.get_output_details():
            scale, zero_point = output["quantization"]
            parts.append((interpreter.get_tensor(output["index"]) - np.float32(zero_point)) * scale)
        yield np.moveaxis(np.concatenate(parts, -1), -1, 1)


def on_micro(path: Path, feeds: list[Arrays]) -> np.ndarray:
    """A classifier's integers, which have the order of its real scores."""
    interpreter, file = Interpreter(str(path)), path.with_suffix(".npy")
    np.save(file, [_encoded(interpreter, feed) for feed in feeds])
    subprocess.run([DEVICE_PYTHON, "-c", _ON_MICRO, path, file], check=True)
    return np.load(file)


def on_npu(path: Path) -> str:
    """The operators that Vela places on the NPU."""
    flags = "--accelerator-config", "ethos-u55-128", "--output-dir", path.parent
    command = [DEVICE_PYTHON, "-m", "ethosu.vela", path, *flags]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    npu, cpu = (int(re.search(rf"{unit} operators = (\d+)", printed)[1]) for unit in ("NPU", "CPU"))
    return f"{npu} of {npu + cpu} ({npu / (npu + cpu):.0%})"


def boxes_kept(expected: list[Arrays], found: list[Arrays]) -> float:
    pairs = zip(map(decode.fastestdet, expected), map(decode.fastestdet, found), strict=True)
    return np.mean([is_found(box, b) for a, b in pairs for box in a if box[4] >= CONFIDENT])


def row(name: str, folder: Path, kept: Callable[..., float] = scores.answers_kept) -> list[object]:
    is_sample = name == "digits_cnn"
    if is_sample:
        model, calib, test = (
            SAMPLES / f"{name}{end}" for end in (".onnx", "_calib.npz", "_test.npz")
        )
    else:
        model, calib, test = (
            suite.model(name),
            suite.data(name, "calib"),
            suite.data(name, "unseen"),
        )
    result = qanalyze.quantize(model, calib, target="full-int8", quick=True)
    onnx_form, path, feeds = folder / f"{name}.onnx", folder / f"{name}.tflite", inputs.feeds(test)
    for file in (onnx_form, path):
        result.save(file, force=True)
    key = suite.session(model).get_outputs()[0].name
    expected = [{key: y} for y in map(suite.in_onnxruntime(model), feeds)]
    runs = [map(simulated(onnx_form), feeds), on_litert(path, feeds)]
    runs += [on_micro(path, feeds)] if is_sample else []
    shares = [f"{kept(expected, [{key: y} for y in run]):.1%}" for run in runs]
    tensors = Interpreter(str(path)).get_tensor_details()
    floats = sum(np.dtype(tensor["dtype"]).kind == "f" for tensor in tensors)
    size = round(path.stat().st_size / 1e3)
    return [name, len(feeds), *[*shares, "–"][:3], on_npu(path), floats, size]


def main() -> None:
    header = ["model", "samples", "kept, ONNX", "kept, LiteRT", "kept, TFLite Micro"]
    with tempfile.TemporaryDirectory() as work:
        rows = [row(name, Path(work)) for name in ("digits_cnn", "resnet18", "mobilenet")]
        rows.append(row("fastestdet", Path(work), boxes_kept))
    measure.print_table([*header, "operators on the NPU", "float tensors", "kB"], rows)


if __name__ == "__main__":
    main()
