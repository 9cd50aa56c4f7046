"""The bytes of a .tflite file, through LiteRT's own bindings of its schema."""

from importlib import import_module
from typing import Any

import numpy as np

from qanalyze.errors import ModelError, listing
from qanalyze.graph.traverse import name_of
from qanalyze.tflite.convert import Network
from qanalyze.tflite.kernels import KERNELS
from qanalyze.tflite.tensors import LiteOperation, LiteTensor

_SCHEMA_VERSION, _IDENTIFIER = 3, b"TFL3"
_ALIGNMENT = 16
"""A microcontroller reads the weights where they lie in the file."""
_LAST_OLD_CODE = 127
"""The first field for an operator's code had one byte, and old runtimes read only that."""


def serialized(network: Network) -> bytes:
    """The file. Refuses a network that has faults or floats."""
    if network.faults:
        node, problem = network.faults[0]
        raise ModelError(f"{problem} ({node.name!r}).")
    if network.floats:
        raise ModelError(f"these are not in int8: {listing(dict.fromkeys(network.floats), 3)}.")
    builder = import_module("flatbuffers").Builder(0)
    builder.Finish(_SchemaWriter(network).model().Pack(builder), file_identifier=_IDENTIFIER)
    return bytes(builder.Output())


def _names(network: Network) -> dict[LiteTensor, str]:
    """Every tensor, with a name of its own. One that ONNX does not have is named after its node."""
    views = (*network.inputs.values(), *network.outputs.values())
    wanted = {view.tensor: view.tensor.name for view in views}
    for operation in network.operations:
        stem = f"{name_of(operation.node)}/{operation.kernel}"
        for tensor in operation.outputs:
            wanted.setdefault(tensor, tensor.name or stem)
        for index, tensor in enumerate(operation.inputs):
            wanted.setdefault(tensor, tensor.name or f"{stem}/input_{index}")
    taken: dict[str, LiteTensor] = {}
    for tensor, name in wanted.items():
        while name in taken:
            name += "_"
        taken[name] = tensor
    return {tensor: name for name, tensor in taken.items()}


class _AlignedBuffer:
    """The schema asks for this alignment, but its Python bindings leave it out."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self._buffer.data))
        return self._buffer.Pack(builder)


class _SchemaWriter:
    def __init__(self, network: Network) -> None:
        self._network, self._schema = network, import_module("ai_edge_litert.schema_py_generated")
        self._names = _names(network)
        self._index = {tensor: index for index, tensor in enumerate(self._names)}
        self._kernels = list(dict.fromkeys(operation.kernel for operation in network.operations))
        self._buffers: dict[bytes, int] = {}
        """Equal constants share one. The buffer 0 stands for no data."""

    def model(self) -> Any:
        network = self._network
        inputs, outputs = (
            {name: self._index[view.tensor] for name, view in views.items()}
            for views in (network.inputs, network.outputs)
        )
        graph = self._table(
            "SubGraph",
            name="main",
            tensors=list(map(self._tensor, self._names)),
            inputs=list(inputs.values()),
            outputs=list(outputs.values()),
            operators=list(map(self._operator, network.operations)),
        )
        signature = self._table(
            "SignatureDef",
            signatureKey="serving_default",
            inputs=[self._table("TensorMap", name=n, tensorIndex=i) for n, i in inputs.items()],
            outputs=[self._table("TensorMap", name=n, tensorIndex=i) for n, i in outputs.items()],
        )
        filled = (self._table("Buffer", data=np.frombuffer(b, np.uint8)) for b in self._buffers)
        return self._table(
            "Model",
            version=_SCHEMA_VERSION,
            description="qanalyze",
            operatorCodes=list(map(self._operator_code, self._kernels)),
            subgraphs=[graph],
            buffers=[self._table("Buffer"), *map(_AlignedBuffer, filled)],
            signatureDefs=[signature],
        )

    def _table(self, kind: str, /, **fields: Any) -> Any:
        return getattr(self._schema, f"{kind}T")(**fields)

    def _type(self, dtype: np.dtype[Any]) -> Any:
        return getattr(self._schema.TensorType, dtype.name.upper())

    def _tensor(self, tensor: LiteTensor) -> Any:
        made = self._table("Tensor", name=self._names[tensor], type=self._type(tensor.dtype))
        made.shape, made.hasRank = list(map(int, tensor.shape)), True
        if tensor.data is not None:
            made.buffer = self._buffers.setdefault(tensor.data.tobytes(), len(self._buffers) + 1)
        if (quantization := tensor.quantization) is not None:
            made.quantization = self._table(
                "QuantizationParameters",
                scale=np.array(quantization.scales, np.float32),
                zeroPoint=np.full(len(quantization.scales), quantization.zero_point, np.int64),
                quantizedDimension=quantization.axis if len(quantization.scales) > 1 else 0,
            )
        return made

    def _operator(self, operation: LiteOperation) -> Any:
        made = self._table(
            "Operator",
            opcodeIndex=self._kernels.index(operation.kernel),
            inputs=[self._index[tensor] for tensor in operation.inputs],
            outputs=[self._index[tensor] for tensor in operation.outputs],
        )
        if (kind := KERNELS[operation.kernel].options) is not None:
            fields = {
                key: self._type(value) if isinstance(value, np.dtype) else value
                for key, value in operation.options.items()
            }
            made.builtinOptionsType = getattr(self._schema.BuiltinOptions, kind)
            made.builtinOptions = self._table(kind, **fields)
        return made

    def _operator_code(self, kernel: str) -> Any:
        code = getattr(self._schema.BuiltinOperator, kernel)
        return self._table(
            "OperatorCode",
            builtinCode=code,
            deprecatedBuiltinCode=min(code, _LAST_OLD_CODE),
            version=KERNELS[kernel].version,
        )
