"""Running a QDQ model on LiteRT, as the .tflite file that would be written from it."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.errors import DataError, ModelError
from qanalyze.execute.child import Child
from qanalyze.execute.runtime import Runtime
from qanalyze.execute.segment import Segment
from qanalyze.execute.vendor_worker import LiteRtModel
from qanalyze.execute.vendors import VENDORS, VendorSession
from qanalyze.graph.defaults import defaults
from qanalyze.graph.traverse import name_of
from qanalyze.graph.types import type_name
from qanalyze.metrics.figures import Array
from qanalyze.tflite.convert import Network, convert
from qanalyze.tflite.flatbuffer import serialized
from qanalyze.tflite.layout import TensorView


class LiteRtSession(VendorSession):
    """A model on LiteRT, with the inputs and outputs of the ONNX model.

    Inputs are transposed and quantized, and outputs converted back, as the user's program would do.
    A .tflite file has fixed shapes, so it is made anew whenever those of the inputs change.
    """

    content: bytes
    """The bytes of the .tflite file that ran last."""

    def __init__(self, model: ir.Model, runtime: Runtime) -> None:
        self.nodes = list(model.graph)
        self.inputs = [name_of(v) for v in model.graph.inputs if not v.is_initializer()]
        self.outputs = list(dict.fromkeys(map(name_of, model.graph.outputs)))
        self._vendor, self._child = VENDORS["litert"], Child()
        self._model, self._runtime, self._lock = model, runtime, threading.Lock()
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._tail: Segment | None = None
        with self._reporting(ModelError):
            self._child.keep(LiteRtModel, runtime.threads)

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:  # another thread's shapes may need another file
            return self._run({name: values[name] for name in self.inputs if name in values})

    def _run(self, feed: dict[str, Any]) -> dict[str, Any]:
        if (shapes := {name: np.shape(array) for name, array in feed.items()}) != self._shapes:
            self._load(convert(self._model, shapes))
            self._shapes = shapes
        inputs, outputs = self._network.inputs, self._network.outputs
        encoded = [_encoded(view, feed[name]) for name, view in inputs.items()]
        with self._reporting():
            results = self._child.call(LiteRtModel.run, encoded)
        found = defaults(self._model.graph) | feed | self._network.tail_constants
        found |= {
            name: _decoded(view, array)
            for (name, view), array in zip(outputs.items(), results, strict=True)
        }
        if self._network.tail:
            self._tail = self._tail or self._open_tail(found)
            found |= self._tail.run(found)
        return {name: found[name] for name in self.outputs}

    def _load(self, network: Network) -> None:
        self._network, self._shapes = network, None
        self._tail = None
        try:
            self.content = serialized(network)
        except ModelError as error:
            raise DataError(f"LiteRT refuses the model: {error}") from error
        with self._reporting(verb="refuses"):
            self._child.call(LiteRtModel.load, self.content)

    def _open_tail(self, found: Mapping[str, Array]) -> Segment:
        dtypes = {name: ir.DataType.from_numpy(array.dtype) for name, array in found.items()}
        types = {name: type_name(ir.TensorType(dtype)) for name, dtype in dtypes.items()}
        missing = [name for name in self.outputs if name not in found]
        return Segment.of_nodes(self._model, self._network.tail, missing, types, self._runtime)


def _encoded(view: TensorView, array: Array) -> Array:
    array, quantization = np.transpose(array, view.order), view.tensor.quantization
    return quantization.encode(array) if quantization and array.dtype.kind == "f" else array


def _decoded(view: TensorView, array: Array) -> Array:
    array, quantization = array.transpose(np.argsort(view.order)), view.tensor.quantization
    if quantization is None:
        return array
    return (array.astype(np.float32) - quantization.zero_point) * np.float32(quantization.scale)
