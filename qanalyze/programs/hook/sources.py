"""Identifying the model of a session by its content, and copying it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
"""In protobuf's bytes, the key "location" of an entry, and the length of its value."""
_EXTERNAL_DATA_TAG = 0x6A
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_CHUNK_BYTES = 1 << 20
_SETTLED_SECONDS = 2
"""A file's timestamp is coarse, so it tells two versions apart only once it is this old."""


class UnrecordableError(Exception):
    """The program is sound, but does something that a recording cannot hold."""


class ModelFiles(NamedTuple):
    """Where a session's model came from."""

    sha256: str
    """The digest of the model's bytes, and then of its data files."""
    path: str | None
    """None for a model that was given as bytes."""
    data: dict[str, Path]
    """The files of its external data, by the names that the model has for them."""


_known: dict[str, tuple[ModelFiles, list[tuple[int, int, float]]]] = {}


def identify(session: Any) -> ModelFiles:
    """Find the model of a session. A file that is opened many times is read once."""
    if not session._model_path:
        folder = "."
        with suppress(AttributeError, RuntimeError):  # there are no options, or no such entry
            folder = session._sess_options_initial.get_session_config_entry(_DATA_FOLDER)
        return _read(session._model_bytes, None, Path(folder))
    path = os.path.abspath(session._model_path)
    if path in _known and _versions(_known[path][0]) == _known[path][1]:
        return _known[path][0]
    model = _read(Path(path).read_bytes(), path, Path(path).parent)
    versions = _versions(model)
    if all(changed < time.time() - _SETTLED_SECONDS for _, _, changed in versions):
        _known[path] = model, versions
    return model


def copy_model(session: Any, model: ModelFiles, folder: Path) -> None:
    """Make `folder`, with model.onnx and data/. Other processes may be doing the same."""
    if folder.exists():
        return
    staged = Path(tempfile.mkdtemp(dir=folder.parent))
    (staged / "data").mkdir()
    if model.path is None:
        (staged / "model.onnx").write_bytes(session._model_bytes)
    else:
        shutil.copyfile(model.path, staged / "model.onnx")
    for name, file in model.data.items():
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise UnrecordableError(f"it keeps its weights in {name!r}, outside its folder")
        (staged / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, staged / "data" / name)
    try:
        staged.rename(folder)
    except OSError:
        shutil.rmtree(staged)
        if not folder.exists():
            raise


def _read(content: bytes, path: str | None, folder: Path) -> ModelFiles:
    if content[4:8] == b"ORTM":
        raise UnrecordableError(
            "it is in the .ort format, which only onnxruntime reads. Have the program open the "
            ".onnx file that it was made from"
        )
    digest = hashlib.sha256(content)
    data = {name: folder / name for name in sorted(_data_names(content))}
    for name, file in data.items():
        if not file.is_file():
            raise UnrecordableError(f"its weights are not in {name!r}, where it says they are")
        with open(file, "rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
    return ModelFiles(digest.hexdigest(), path, data)


def _data_names(content: bytes) -> set[str]:
    """The locations in the tensors' `external_data`, found without the onnx package."""
    names = set()
    for match in _LOCATION.finditer(content):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        # Metadata has such entries too. The tag stands before the entry's length of 1 or 2 bytes.
        tag = match.start() - (2 if len(match[0]) + length < 0x80 else 3)
        if content[tag] == _EXTERNAL_DATA_TAG:
            names.add(os.fsdecode(content[match.end() : match.end() + length]))
    return names


def _versions(model: ModelFiles) -> list[tuple[int, int, float]]:
    found = [os.stat(file) for file in (Path(str(model.path)), *model.data.values())]
    return [(status.st_ino, status.st_size, status.st_ctime) for status in found]
