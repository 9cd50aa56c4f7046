"""The sample models as onnxruntime's own tools quantize them, and plain runs to check against."""

import copy
import logging
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests import kit

SAMPLES = Path(__file__).parents[2] / "sample_models"


def sample(name):
    return onnx.load(SAMPLES / f"digits_{name}.onnx")


@cache
def sample_feeds(name, count=4):
    return kit.feeds(kit.sample(SAMPLES, name, count, "test")[1])


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def written(write):
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            write(f"{folder}/model.onnx")
            return onnx.load(f"{folder}/model.onnx")
    finally:
        logging.disable(logging.NOTSET)


def static(model, feeds, extra=None, **options):
    quantize = partial(quantization.quantize_static, extra_options=extra, **options)
    return written(lambda path: quantize(copy.deepcopy(model), path, Reader(feeds)))


def dynamic(model, feeds, **options):
    return written(partial(quantization.quantize_dynamic, copy.deepcopy(model), **options))


def four_bit(model, feeds, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    def write(path):
        newer = onnx.version_converter.convert_version(model, 21)
        newer.ir_version = 10
        quantizer = MatMulNBitsQuantizer(newer, block_size=16, **options)
        quantizer.process()
        quantizer.model.save_model_to_file(path)

    return written(write)


def fp16(model, feeds, keep_io_types=True):
    from onnxruntime.transformers.onnx_model import OnnxModel

    half = OnnxModel(copy.deepcopy(model))
    half.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=keep_io_types)
    return written(half.save_model_to_file)


def optimized(model, feeds, level="BASIC"):
    def write(path):
        options = ort.SessionOptions()
        options.graph_optimization_level = getattr(
            ort.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
        )
        options.optimized_model_filepath = path
        ort.InferenceSession(model.SerializeToString(), options)

    return written(write)


UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
qoperator = partial(static, quant_format=QuantFormat.QOperator, **UNSIGNED)

FORMS = {
    "qdq": static,
    "qdq per channel": partial(static, per_channel=True, activation_type=QuantType.QUInt8),
    "qdq symmetric": partial(static, extra={"ActivationSymmetric": True}),
    "qdq float weights": partial(static, extra={"AddQDQPairToWeight": True}),
    "qdq dedicated": partial(static, extra={"DedicatedQDQPair": True}),
    "qdq contrib": partial(
        static, activation_type=QuantType.QUInt16, extra={"UseQDQContribOps": True}
    ),
    "qdq folded": lambda model, feeds: static(optimized(model, feeds), feeds),
    "qoperator": qoperator,
    "qoperator folded": lambda model, feeds: qoperator(optimized(model, feeds), feeds),
    "dynamic": partial(dynamic, weight_type=QuantType.QUInt8),
    "dynamic per channel": partial(dynamic, per_channel=True, op_types_to_quantize=["MatMul"]),
    "dynamic fused": lambda model, feeds: optimized(
        FORMS["dynamic"](model, feeds), feeds, "EXTENDED"
    ),
    "4bit": partial(four_bit, op_types_to_quantize=("MatMul", "Gather")),
    "4bit qdq": partial(four_bit, quant_format=QuantFormat.QDQ),
    "fp16": fp16,
    "fp16 inputs": partial(fp16, keep_io_types=False),
    "fused": partial(optimized, level="EXTENDED"),
}


@cache
def peer(name, form):
    """One of FORMS of a sample model. Do not change it."""
    return FORMS[form](sample(name), sample_feeds(name, 16))


def scrambled(model):
    """A copy in which no node or tensor keeps its name, but for the inputs and outputs."""
    model = copy.deepcopy(model)
    graph = model.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}
    numbers = iter(np.random.default_rng(0).permutation(100_000))

    def new(name):
        return names.setdefault(name, f"t{next(numbers)}")

    for item in (*graph.initializer, *graph.value_info):
        item.name = new(item.name)
    for node in graph.node:
        node.name = f"n{next(numbers)}"
        node.input[:] = [new(name) for name in node.input]
        node.output[:] = [new(name) for name in node.output]
    return model


def run(model, feeds, names, optimize=False):
    """For each of `names`, its values on all feeds in a plain session, as one float64 array."""
    return [kit.flat(values) for values in kit.tensors(model, feeds, names, optimize).values()]


def parse(text, opset=17, **constants):
    """A model from the text of its graph. Each node is named after its first output."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    for name, array in constants.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model
