"""The .qnz archive: a model's graph and its entropy-coded weights, versioned and checksummed."""

import hashlib
import lzma
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeGuard

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from qanalyze import limits
from qanalyze.codecs.coded import Coded
from qanalyze.codecs.entropy import decode_coded, encode_coded
from qanalyze.codecs.frame import Reader, varints
from qanalyze.errors import FormatError, ModelError
from qanalyze.files import PathLike, names_archive
from qanalyze.graph.load import LoadedModel, load_model
from qanalyze.graph.save import to_proto
from qanalyze.graph.traverse import values_by_name
from qanalyze.graph.weights import constant
from qanalyze.metrics.figures import Array
from qanalyze.progress import track

MAGIC = b"\x89QNZ\r\n\x1a\n"
VERSION = 2
"""It has all the forms of version 1."""
_HEADER = struct.Struct("<8sIQ")  # the magic, the version, and the length of the whole file
_DIGEST_BYTES = hashlib.sha256().digest_size
_SLOW_PRESET_BYTES = 1 << 22  # xz is slow, and float weights that stay in the graph gain little
_XZ_MEMORY = 1 << 28


@dataclass(frozen=True)
class Archive:
    """A model and the weights that are coded in it. Its bytes are made when first asked for."""

    model: ir.Model
    coded: Mapping[str, Coded]

    @cached_property
    def _records(self) -> dict[str, bytes]:
        names = track(list(self.coded), "Coding indices")
        return {n: _framed(n.encode()) + encode_coded(self.coded[n]) for n in names}

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each coded tensor."""
        return {name: len(record) for name, record in self._records.items()}

    @cached_property
    def parts(self) -> list[bytes]:
        """The bytes of the file, to be written one after another."""
        hollow = self.model.clone()
        _refill(hollow, {name: np.zeros(0, coded.dtype) for name, coded in self.coded.items()})
        content = to_proto(hollow).SerializeToString()
        graph = lzma.compress(content, preset=6 if len(content) < _SLOW_PRESET_BYTES else 0)
        body = [_framed(graph), varints(len(self.coded)), *self._records.values()]
        length = _HEADER.size + sum(map(len, body)) + _DIGEST_BYTES
        parts = [_HEADER.pack(MAGIC, VERSION, length), *body]
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        return [*parts, digest.digest()]


def is_archive(source: object) -> TypeGuard[PathLike]:
    """Whether a model's source is a file that is named like an archive, or starts like one."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):
        return False
    try:
        with open(source, "rb") as file:
            return names_archive(source) or file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def load_archive(path: PathLike) -> tuple[LoadedModel, dict[str, Array]]:
    """The float model that an archive holds, and the weights in it that were decoded."""
    file = Path(path)
    try:
        content = memoryview(file.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}.") from error
    reader = Reader(_checked(content, file))
    try:
        model = load_model(_read_graph(reader)).model
        arrays = {}
        for _ in track(range(reader.number("count", reader.left)), "Decoding weights"):
            name = bytes(reader.take(reader.number("length"))).decode()
            with np.errstate(over="ignore", invalid="ignore"):
                arrays[name] = decode_coded(reader).decode()
        hollow = values_by_name(model.graph)
        for name, array in arrays.items():
            held = constant(hollow.get(name))
            if held is None or held.size or held.dtype != array.dtype:
                raise FormatError(f"its graph has no place for the tensor {name!r}")
    except (FormatError, ModelError, UnicodeError, lzma.LZMAError, DecodeError) as error:
        raise FormatError(
            f"{file} is not a valid archive, though its checksum matches. Compress the model "
            f"again. The cause: {error}"
        ) from error
    _refill(model, arrays)
    return LoadedModel(model, file.name, (file,), len(content)), arrays


def _checked(content: memoryview, file: Path) -> memoryview:
    """The body of an archive whose header and checksum are right."""
    if not content or not MAGIC.startswith(content[: len(MAGIC)]):
        raise FormatError(
            f"{file} is not a qanalyze archive. Write one with `compress-weights -o model.qnz`."
        )
    if len(content) < _HEADER.size + _DIGEST_BYTES:
        raise FormatError(f"{file} is cut short: it has {len(content)} bytes. Copy it again.")
    _, version, length = _HEADER.unpack_from(content)
    if not 1 <= version <= VERSION:
        raise FormatError(
            f"{file} has format version {version}, but this qanalyze reads versions up to "
            f"{VERSION}. Upgrade qanalyze, or copy the file again if it is damaged."
        )
    if length != len(content):
        raise FormatError(
            f"{file} is {'cut short' if length > len(content) else 'altered'}: it has "
            f"{len(content):,} bytes, and its header says {length:,}. Copy it again."
        )
    if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() != content[-_DIGEST_BYTES:]:
        raise FormatError(f"{file} is altered: its checksum does not match. Copy it again.")
    return content[_HEADER.size : -_DIGEST_BYTES]


def _read_graph(reader: Reader) -> onnx.ModelProto:
    xz = lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY)
    content = xz.decompress(reader.take(reader.number("length")), limits.MAX_MODEL_BYTES)
    if not xz.eof:
        raise FormatError("its graph is cut short, or over 2 GiB")
    return onnx.ModelProto.FromString(content)


def _refill(model: ir.Model, arrays: Mapping[str, Array]) -> None:
    """Give initializers and Constant nodes other contents, leaving them where they are."""
    values = values_by_name(model.graph)
    for name, array in arrays.items():
        value, tensor = values[name], ir.Tensor(array, name=name)
        if (node := value.producer()) is None:
            value.const_value = tensor
        else:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(array))
        if not (value.is_graph_input() or value.is_graph_output()):
            value.shape = None


def _framed(data: bytes) -> bytes:
    return varints(len(data)) + data
