"""Other tools' quantized forms of the real models, and onnxruntime's debugger.

`python -m benchmarks.peers` fills the cache. Each form is made in a process of its own, by the
interpreter that `benchmarks.cache.peer_python` names.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import inputs, measure, models, suite
from benchmarks.cache import cached, peer_python

CALIBRATION_SAMPLES = 32
_COMMON = ("qdq", "qoperator", "dynamic", "fp16", "nncf_int8")

# 4-bit and weight-only quantizers need a MatMul with a constant weight, which ResNet-18 lacks.
FORMS = {
    "minilm": (*_COMMON, "4bit", "nncf_weights_int8", "nncf_weights_int4"),
    "resnet18": _COMMON,
    "classifier": (*_COMMON, "4bit"),
}


def quantized(model: str, form: str) -> Path:
    """One of FORMS[model], made with the tool's default settings."""

    def make(path: Path) -> None:
        data = models.data(model, "calib", CALIBRATION_SAMPLES)
        source = models.MODELS[model]()
        measure.run(peer_python(), "-m", "benchmarks.peers", form, source, data, path)

    return cached(f"{model}_{form}.onnx", make)


def advised(name: str, tool: str) -> Path:
    """A model of the suite, quantized by "onnxruntime" or "nncf" as that tool's manual advises."""

    def make(path: Path) -> None:
        job = f"{tool}_{'transformer' if suite.WORKLOADS[name].transformer else 'advised'}"
        source, data = suite.model(name), suite.data(name, "calib")
        measure.run(peer_python(), "-m", "benchmarks.peers", job, source, data, path)

    return cached(f"{name}_{tool}_advised.onnx", make)


def for_qnn(name: str) -> Path:
    """A model in onnxruntime's own configuration for QNN, with scales per channel."""

    def make(path: Path) -> None:
        source, data = suite.model(name), suite.data(name, "calib")
        measure.run(peer_python(), "-m", "benchmarks.peers", "qnn", source, data, path)

    return cached(f"{name}_qnn.onnx", make)


def debugger(samples: int = 32) -> measure.Cost:
    """The cost of `quantize_static` and `qdq_loss_debug` on MiniLM. 32 samples take about 12 GB."""
    data = models.data("minilm", "test", samples)
    return measure.run(peer_python(), "-m", "benchmarks.peers", "debugger", models.minilm(), data)


class _Reader:
    """A stacked .npz as an onnxruntime CalibrationDataReader."""

    def __init__(self, data: Path) -> None:
        self._feeds = iter(inputs.feeds(data))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)

    def __iter__(self):
        return self._feeds


def _load(source: Path, opset: int = 0, least: int = 0) -> onnx.ModelProto:
    """The model with Constants of `least` values or more as initializers, where the peers look."""
    import onnx_ir
    from onnx_ir.passes.common import LiftConstantsToInitializersPass

    model = onnx.load(source)
    if model.opset_import[0].version < opset:
        model = onnx.version_converter.convert_version(model, opset)
        model.ir_version = max(model.ir_version, 10)
    if model.graph.initializer:
        return model
    lift = LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=least)
    return onnx_ir.to_proto(lift(onnx_ir.from_proto(model)).model)


def static(source: Path, data: Path, target: Path, operators: bool = False, **options) -> None:
    """onnxruntime's `quantize_static`, in this process."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    # onnxruntime advises unsigned activations for the QOperator form on x86.
    chosen = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
    quantize_static(
        _load(source), target, _Reader(data), **(chosen if operators else {}), **options
    )


def _dynamic(source: Path, data: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(_load(source), target)


def _four_bit(source: Path, data: Path, target: Path, **options) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source) if options else _load(source, 21), **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def _fp16(source: Path, data: Path, target: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(target))


def _nncf_static(source: Path, data: Path, target: Path) -> None:
    import nncf

    model = _load(source, 13, least=2)  # NNCF fails on a Cast of a scalar initializer
    feeds = inputs.feeds(data)
    kind = nncf.ModelType.TRANSFORMER if "attention_mask" in feeds[0] else None
    result = nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind)
    onnx.save(result, target)


def _nncf_weights(source: Path, data: Path, target: Path, mode: str) -> None:
    import nncf

    result = nncf.compress_weights(_load(source, 21), mode=nncf.CompressWeightsMode(mode))
    onnx.save(result, target)


def _folded(source: Path, target: Path) -> onnx.ModelProto:
    """The model after onnxruntime's basic optimisations, which fold constants and BatchNorm."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    # The quantizers expect these patterns as they were exported.
    apart = ["LayerNormFusionL1", "GeluFusionL1", "MatMulAddFusion"]
    ort.InferenceSession(_load(source, 13).SerializeToString(), options, disabled_optimizers=apart)
    return onnx.load(target)


def _advised(source: Path, data: Path, target: Path, transformer: bool = False) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

    model, options = _folded(source, target), {"per_channel": True, "reduce_range": True}
    if transformer:
        quantize_dynamic(model, target, ["MatMul", "Gather"], **options)
    else:
        quantize_static(model, target, _Reader(data), activation_type=QuantType.QUInt8, **options)


def _nncf_advised(source: Path, data: Path, target: Path, transformer: bool = False) -> None:
    import nncf

    feeds, kind = inputs.feeds(data), nncf.ModelType.TRANSFORMER if transformer else None
    model = _folded(source, target)
    onnx.save(
        nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), target
    )


def _qnn(source: Path, data: Path, target: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

    model = _load(source, 13)
    for given, array in zip(model.graph.input, inputs.feeds(data)[0].values(), strict=True):
        given.type.tensor_type.ClearField("shape")
        for size in array.shape:
            given.type.tensor_type.shape.dim.add(dim_value=size)
    onnx.save(model, target)
    model = _folded(target, target)
    options = {"per_channel": True, "weight_type": QuantType.QInt8}
    quantize(model, target, get_qnn_qdq_config(model, _Reader(data), **options))


def _debug(source: Path, data: Path) -> None:
    from onnxruntime.quantization import qdq_loss_debug as debug
    from onnxruntime.quantization import quantize_static

    with tempfile.TemporaryDirectory() as work:
        qdq, tapped = f"{work}/qdq.onnx", f"{work}/tapped.onnx"
        quantize_static(source, qdq, _Reader(data))
        weights = debug.compute_weight_error(debug.create_weight_matching(str(source), qdq))
        activations = []
        for model in (qdq, source):
            debug.modify_model_output_intermediate_tensors(model, tapped)
            activations.append(debug.collect_activations(tapped, _Reader(data)))
        errors = debug.compute_activation_error(debug.create_activation_matching(*activations))
    print(f"{len(weights)} weights, {len(errors)} activations")


_JOBS: dict[str, Callable[..., None]] = {
    "qdq": static,
    "qoperator": partial(static, operators=True),
    "dynamic": _dynamic,
    "4bit": _four_bit,
    "4bit_blocks": partial(_four_bit, block_size=32, accuracy_level=4),
    "fp16": _fp16,
    "nncf_int8": _nncf_static,
    "nncf_weights_int8": partial(_nncf_weights, mode="int8_asym"),
    "nncf_weights_int4": partial(_nncf_weights, mode="int4_sym"),
    "onnxruntime_advised": _advised,
    "onnxruntime_transformer": partial(_advised, transformer=True),
    "nncf_advised": _nncf_advised,
    "nncf_transformer": partial(_nncf_advised, transformer=True),
    "qnn": _qnn,
    "debugger": _debug,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=_JOBS, help="run one job in this process")
    parser.add_argument("paths", nargs="*", type=Path, help="its model, data and output")
    arguments = parser.parse_args()
    if arguments.job:
        _JOBS[arguments.job](*arguments.paths)
        return
    for model, forms in FORMS.items():
        for form in forms:
            print(quantized(model, form), flush=True)


if __name__ == "__main__":
    main()
