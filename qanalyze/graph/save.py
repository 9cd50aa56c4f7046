"""Saving a model whole or not at all, with a data file only when it needs one."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qanalyze.errors import ModelError
from qanalyze.files import PathLike, atomic_write, check_output, remove_data_files
from qanalyze.graph.load import load_model
from qanalyze.graph.maps import restore_maps
from qanalyze.graph.traverse import name_of
from qanalyze.graph.weights import stored_tensors, tensor_bytes

MOST_INLINE_BYTES = 2_000_000_000
"""Past this many bytes of tensors, they go to a data file: protobuf stops at 2 GiB."""
_LEAST_EXTERNAL_BYTES = 1024
_ALIGNMENT = 64


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model as one self-contained ModelProto."""
    if tensor_bytes(model) > MOST_INLINE_BYTES:
        raise ModelError("this model is over 2 GB, too large for a ModelProto. Use .save(path).")
    return _serialize(model)


def saved_size(model: ir.Model) -> int:
    """The bytes that `save_model` writes (for a data file, under the name model.onnx)."""
    if tensor_bytes(model) <= MOST_INLINE_BYTES:
        return to_proto(model).ByteSize()
    proto, _, length = _split(model, "model.onnx.00000000.data")
    return proto.ByteSize() + length


def save_model(model: ir.Model, path: PathLike, inputs: Iterable[PathLike] = ()) -> int:
    """Write `model` to `path`, never over one of `inputs`, and return the bytes written.

    A data file is named after its content and is in place before the model that names it, so an
    earlier model at `path` stays whole until the last rename.
    """
    target = Path(path)
    kept = [Path(file) for file in inputs]
    check_output(target, kept)
    length, orphan = 0, None
    if tensor_bytes(model) <= MOST_INLINE_BYTES:
        proto = to_proto(model)
    else:
        checksum = 0
        for _, tensor in stored_tensors(model):
            checksum = zlib.crc32(_raw(tensor), checksum)
        data = target.with_name(f"{target.name}.{checksum:08x}.data")
        proto, parts, length = _split(model, data.name)
        orphan = None if data.exists() else data
        with atomic_write(data) as file:
            for offset, tensor in parts:
                file.write(bytes(offset - file.tell()))
                file.write(_raw(tensor))
        kept.append(data)
    content = proto.SerializeToString()
    try:
        with atomic_write(target) as file:
            file.write(content)
    except BaseException:
        if orphan is not None:
            orphan.unlink(missing_ok=True)
        raise
    remove_data_files(target, keep=kept)
    return len(content) + length


@dataclass(frozen=True)
class ModelFile:
    """A model as a result holds it."""

    model: ir.Model

    def to_proto(self) -> onnx.ModelProto:
        return to_proto(self.model)

    def save(self, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
        save_model(self.model, path, inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A graph is linked too deeply for pickle to copy it node by node.
        return _unpickled, (self.to_proto(),)


def _unpickled(proto: onnx.ModelProto) -> ModelFile:
    return ModelFile(load_model(proto).model)


def _raw(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if tensor.dtype == ir.DataType.STRING:
        return b""
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def _split(
    model: ir.Model, location: str
) -> tuple[onnx.ModelProto, list[tuple[int, ir.TensorProtocol]], int]:
    """The proto that points into a data file, each tensor's offset there, and its length."""
    copy = model.clone()
    parts = []
    end = 0
    for holder, tensor in stored_tensors(copy):
        if tensor.nbytes < _LEAST_EXTERNAL_BYTES or tensor.dtype == ir.DataType.STRING:
            continue
        offset = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = offset + tensor.nbytes
        parts.append((offset, tensor))
        shape, name = ir.Shape(tensor.shape.numpy()), name_of(holder)
        pointer = ir.ExternalTensor(
            location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name
        )
        if isinstance(holder, ir.Value):
            holder.const_value = pointer
        else:
            holder.attributes["value"] = ir.AttrTensor("value", pointer)
    return _serialize(copy), parts, end


def _serialize(model: ir.Model) -> onnx.ModelProto:
    """The proto with its map types, and without the value_info that onnx-ir gives initializers."""
    proto = ir.serde.serialize_model(model)
    restore_maps(proto)
    graph = proto.graph
    stored = {tensor.name for tensor in graph.initializer}
    notes = [note for note in graph.value_info if note.name not in stored]
    graph.ClearField("value_info")
    graph.value_info.extend(notes)
    return proto
