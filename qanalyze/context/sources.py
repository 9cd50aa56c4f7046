"""What MODEL stands for, where that is more than a file: a recorded model, or several models."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from qanalyze.context.cache import Cache
from qanalyze.errors import ModelError, suggest
from qanalyze.folder.hub import is_repository
from qanalyze.folder.layout import ModelFolder
from qanalyze.folder.opening import open_folder
from qanalyze.folder.writing import Destination
from qanalyze.programs.recording import RecordedModel, is_recording, open_recording


def recorded_models(source: Any) -> list[RecordedModel]:
    """All those of a recording, or the one that `RECORDING/NAME` picks. Else there are none."""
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
    """`open_folder`. The Hub is asked only once, while a folder on disk is listed each time."""
    key = source if is_repository(source) else object()
    return cache.get("folder", key, partial(open_folder, source))


def destinations_of(source: str) -> list[Destination]:
    """Where each of the models goes in a folder that `-o` names. None is read or downloaded."""
    if recorded := recorded_models(source):
        return list(map(recorded_destination, recorded))
    if (folder := open_folder(source)) is None:
        return [Destination.like(Path(source), expects_folder=False)]
    names = folder.encoder_decoder.names if folder.encoder_decoder else [folder.main]
    return [Destination.like(folder.root / name, expects_folder=True) for name in names]


def recorded_destination(model: RecordedModel) -> Destination:
    """The folder gets the model alone, under the name that the program knows."""
    return Destination(model.name, expects_folder=True, sources=(model.file,))
