"""Loading a model: it is checked once, and its tensors become arrays that all its clones share."""

import math
import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError

from qanalyze import limits
from qanalyze.errors import ModelError
from qanalyze.files import PathLike
from qanalyze.graph.external import ExternalData, move_to_scratch
from qanalyze.graph.maps import hide_maps
from qanalyze.graph.names import make_names_unique
from qanalyze.graph.traverse import all_graphs, reads
from qanalyze.graph.weights import is_large, tensor_bytes


@dataclass(frozen=True)
class LoadedModel:
    """A model in memory, sorted, with unique names. Clone `model` before changing it."""

    model: ir.Model
    name: str
    """The file's name without its folder, for messages and results."""
    files: tuple[Path, ...]
    """The model file and its data files; empty for a model given in memory."""
    size: int
    """Bytes on disk, or that it would take there."""


ModelSource = PathLike | onnx.ModelProto | LoadedModel


def load_model(source: ModelSource) -> LoadedModel:
    """Read a path or a ModelProto. The source is never changed."""
    if isinstance(source, LoadedModel):
        return source
    if isinstance(source, onnx.ModelProto):
        model = _convert(source, "the model", None)
        return LoadedModel(model, "model", (), _proto_size(source, model))
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"a model is a path or an onnx.ModelProto, but this is a {type(source).__name__}."
        )
    path = Path(source)
    external = ExternalData(path)
    model = _convert(_parse(path), str(path), external)
    files = (path, *external.files)
    return LoadedModel(model, path.name, files, sum(file.stat().st_size for file in files))


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > limits.MAX_MODEL_BYTES:
            raise ModelError(
                f"{path} is over 2 GiB, which no ONNX file can be. Save the model with "
                "external data."
            )
        content = path.read_bytes()
    except FileNotFoundError:
        raise ModelError(f"the model {path} does not exist. Check the path.") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. Name an .onnx file.") from error
    if not content:
        raise ModelError(f"{path} is empty. Export or copy the model again.")
    if content.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if content[4:8] == b"TFL3":
        raise ModelError(
            f"{path} is a .tflite file, and this needs an ONNX model. To check the file against "
            "its ONNX form, run `qanalyze diff FILE.tflite --model MODEL.onnx --data DATA`."
        )
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise ModelError(
            f"{path} is not an ONNX model, or it is cut short. Export or copy it again."
        ) from error


def _convert(proto: onnx.ModelProto, label: str, external: ExternalData | None) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(
            f"{label} has no graph outputs or no opset: it is not an ONNX model, or it is cut "
            "short. Export or copy it again."
        )
    try:
        model = ir.serde.deserialize_model(hide_maps(_without_sparse(proto, label)))
        if external is not None and is_large(model):
            move_to_scratch(model)
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            _detach_tensors(graph, label, external)
            _check_order(graph, label)
    except (ValueError, TypeError, IndexError, KeyError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"{label} is malformed: {cause}. Export it again.") from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    make_names_unique(model.graph)
    return model


def _graph_protos(graph: onnx.GraphProto, label: str, depth: int = 0) -> Iterator[onnx.GraphProto]:
    if depth > limits.MAX_NESTING:
        raise ModelError(f"{label} nests subgraphs deeper than {limits.MAX_NESTING}, the limit.")
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _graph_protos(attribute.g, label, depth + 1)


def _without_sparse(proto: onnx.ModelProto, label: str) -> onnx.ModelProto:
    """A copy with sparse initializers and constants made dense, as onnx-ir cannot hold them."""

    def sparse_attributes(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
        constants = (node for node in graph.node if node.op_type == "Constant")
        return [a for node in constants for a in node.attribute if a.name == "sparse_value"]

    graphs = list(_graph_protos(proto.graph, label))
    if not any(graph.sparse_initializer or sparse_attributes(graph) for graph in graphs):
        return proto
    copy = deepcopy(proto)
    for graph in _graph_protos(copy.graph, label):
        graph.initializer.extend(_dense(sparse, label) for sparse in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
        for attribute in sparse_attributes(graph):
            dense = _dense(attribute.sparse_tensor, label)
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense))
    return copy


def _dense(sparse: onnx.SparseTensorProto, label: str) -> onnx.TensorProto:
    values = onnx.numpy_helper.to_array(sparse.values)
    where = onnx.numpy_helper.to_array(sparse.indices)
    _check_size(sparse.values.name, list(sparse.dims), values.itemsize, label)
    dense = np.zeros(list(sparse.dims), values.dtype)
    dense.put(where if where.ndim == 1 else np.ravel_multi_index(where.T, dense.shape), values)
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _check_size(name: str | None, shape: list[int], itemsize: float, label: str) -> None:
    if (
        len(shape) > limits.MAX_RANK
        or min(shape, default=0) < 0
        or math.prod(shape) * itemsize > limits.MAX_TENSOR_BYTES
    ):
        raise ModelError(
            f"{label}: tensor {name!r} claims the shape {shape}, past the limit of "
            f"{limits.MAX_TENSOR_BYTES >> 30} GiB and {limits.MAX_RANK} dimensions. "
            "The file is probably damaged: export it again."
        )


def _detach_tensors(graph: ir.Graph, label: str, external: ExternalData | None) -> None:
    """Replace tensors that point into the proto or a file, so that the proto can be freed."""

    def detached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        _check_size(tensor.name, list(tensor.shape.numpy()), tensor.dtype.itemsize, label)
        if not isinstance(tensor, ir.ExternalTensor):
            return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
        if external is None:
            raise ModelError(
                f"the weights of this ModelProto are still in {str(tensor.location)!r}. "
                "Pass the model's path instead."
            )
        return external.read(tensor)

    for inner in all_graphs(graph):
        for value in inner.initializers.values():
            if value.const_value is not None:
                value.const_value = detached(value.const_value)
        for node in inner:
            for key, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[key] = ir.AttrTensor(key, detached(attribute.as_tensor()))


def _check_order(graph: ir.Graph, label: str) -> None:
    """Sort the nodes, and refuse a value that nothing provides."""
    for value in (*(v for node in graph for v in reads(node)), *graph.outputs):
        if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise ModelError(
                f"{label} uses {value.name!r}, which no node, input or initializer provides. "
                "Export it again."
            )
    graph.sort()


def _proto_size(proto: onnx.ModelProto, model: ir.Model) -> int:
    try:
        return proto.ByteSize()
    except (EncodeError, ValueError):  # protobuf cannot even count past 2 GiB
        return tensor_bytes(model)
