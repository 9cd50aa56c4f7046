"""What MODEL stands for, where that is more than a file: a recorded model, or several models."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qanalyze.context.cache import Cache
from qanalyze.errors import ModelError, OutputError, suggest
from qanalyze.files import PathLike
from qanalyze.folder.hub import is_repository
from qanalyze.folder.layout import ModelFolder
from qanalyze.folder.opening import open_folder
from qanalyze.folder.writing import Destination
from qanalyze.graph.load import load_model
from qanalyze.graph.weights import quantized_nodes, stored_tensors, tensor_bytes
from qanalyze.programs.recording import SOURCE_SHA256, RecordedModel, is_recording, open_recording
from qanalyze.rewrite.packed.model import is_packed

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def recorded_models(source: Any) -> list[RecordedModel]:
    """The models of a recording, or the one that `RECORDING/NAME` picks.

    Empty for other sources.
    """
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source)
    if is_recording(path):
        return open_recording(path).models
    if os.path.lexists(path) or not is_recording(path.parent):
        return []
    models = {model.name: model for model in open_recording(path.parent).models}
    if path.name not in models:
        raise ModelError(f"the recording has no model {path.name!r}. {suggest(path.name, models)}")
    return [models[path.name]]


def cached_folder(source: Any, cache: Cache) -> ModelFolder | None:
    """Call `open_folder`, cached for a Hub repository. A folder on disk is listed each time."""
    key = source if is_repository(source) else object()
    return cache.get("folder", key, partial(open_folder, source))


def destinations_of(source: str) -> list[Destination]:
    """Where each model goes in a folder that `-o` names. No model is read or downloaded."""
    if recorded := recorded_models(source):
        return list(map(recorded_destination, recorded))
    if (folder := open_folder(source)) is None:
        return [Destination.like(Path(source), expects_folder=False)]
    names = folder.encoder_decoder.names if folder.encoder_decoder else [folder.main]
    return [Destination.like(folder.root / name, expects_folder=True) for name in names]


def recorded_destination(model: RecordedModel) -> Destination:
    """A recorded model is saved alone into the folder, under the name that the program uses."""
    return Destination(model.name, expects_folder=True, sources=(model.file,), is_recorded=True)


def check_place(destination: Destination, path: PathLike, inputs: list[PathLike]) -> None:
    """Run `Destination.check`, and refuse to overwrite a model that the user has not named.

    In a folder, only a quantized or compressed model is replaced, as that of an earlier run is.
    """
    destination.check(path, inputs)
    if not destination.is_folder(path):
        return
    if is_recording(path):
        raise OutputError(f"{path} is a recording, and holds only what was recorded. Name another.")
    file = Path(destination.model_file(path))
    if os.path.lexists(file) and (problem := _why_keep(file, is_recorded=destination.is_recorded)):
        raise OutputError(
            f"{file} is in the way: {problem}. Name another folder, or remove that file."
        )


def _why_keep(file: Path, *, is_recorded: bool) -> str | None:
    """Why a file may be the user's own model, and not the output of an earlier run."""
    if file.is_symlink():
        return "it is a link to another file"
    try:
        model = load_model(file).model
    except ModelError:
        return "it is not a quantized model"
    if is_recorded:  # the program's own model has the same name, whatever its types
        return None if SOURCE_SHA256 in model.metadata_props else "it was not made from a recording"
    if quantized_nodes(model.graph) or is_packed(model) or _has_16_bit_weights(model):
        return None
    return "it is not a quantized model"


def _has_16_bit_weights(model: ir.Model) -> bool:
    """Whether most of the stored bytes are 16-bit floats, while no input is.

    The schemes `fp16` and `bf16` write such models.
    """
    stored = (tensor.nbytes for _, tensor in stored_tensors(model) if tensor.dtype in _HALVES)
    takes_halves = any(value.dtype in _HALVES for value in model.graph.inputs)
    return not takes_halves and 2 * sum(stored) > tensor_bytes(model)
