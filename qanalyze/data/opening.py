"""Detecting the form of the user's data, and opening it with the matching reader."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from qanalyze.data.arrays import ARRAY_SUFFIXES, NamedArrays, open_arrays
from qanalyze.data.dataset import Dataset, Source
from qanalyze.data.decoder import role_of, token_input, with_decoding, with_filled
from qanalyze.data.feeds import (
    file_arrays,
    folder_source,
    indexed_source,
    iterable_source,
    reader_items,
)
from qanalyze.data.fit import UNNAMED
from qanalyze.data.folders import inside, list_files, short_name, stray_notes
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.images import image_source, is_image
from qanalyze.data.inputs import Input, optional_inputs, required, resolve_inputs
from qanalyze.data.options import DataOptions
from qanalyze.data.rows import rows_source
from qanalyze.data.sound import sound_source, sound_streams
from qanalyze.data.sound_files import is_sound
from qanalyze.data.stacked import stacked_source
from qanalyze.data.streams import stream_source
from qanalyze.data.synthetic import Accepts, random_source
from qanalyze.data.table import TABLE_SUFFIXES
from qanalyze.data.text_data import text_data
from qanalyze.data.zoo import is_zoo_input, zoo_source
from qanalyze.errors import DataError, OptionError, listing
from qanalyze.graph.inputs import InputSpec
from qanalyze.metrics.figures import Array


class DataReader(Protocol):
    """What onnxruntime calls a CalibrationDataReader."""

    def get_next(self) -> Any:
        """The next feed, or None after the last."""


DataSource = str | os.PathLike[str] | Array | Mapping[str, Any] | Iterable[Any] | DataReader | None

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".h5", ".pkl", ".pt", ".onnx")
_ONLY_TEXT = (".json", ".parquet")
_OTHER_SOUND = (".m4a", ".aac", ".wma", ".amr", ".mp4", ".webm")
_FORMS = (
    "Give arrays (.npy or .npz), a table of numbers (.csv, .tsv or .txt), text (.txt, .tsv, .csv, "
    ".jsonl, .json or .parquet), an image, or sound (.wav, .flac, .mp3 or .ogg); or a folder of "
    "arrays, of images, of sound or of test_data_set_* folders."
)


def open_data(
    source: DataSource,
    inputs: Sequence[InputSpec],
    options: DataOptions,
    accepts: Accepts | None = None,
    model: ModelHooks | None = None,
) -> Dataset:
    """Open data of any form for a model with these inputs. None gives random samples.

    `accepts` is used only for random samples, to find sizes that the model runs on.
    """
    specs, model = resolve_inputs(inputs, options.shapes), model or ModelHooks()
    if options.sample_rate is not None and not _sound_files(source, options):
        raise OptionError(
            "--sample-rate resamples sound files, but the data has none. Leave it out."
        )
    if (text := text_data(source, specs, options, model)) is not None:
        return Dataset(with_decoding(text, required(specs), model), required(specs))
    if source is None:
        options.refuse_image_flags("no data was given")
        return Dataset(random_source(required(specs), options, accepts), required(specs))
    if options.states:
        return _dataset(_from_streams(source, specs, options, model), specs)
    if (
        (ids := token_input(specs)) is None
        or not any(map(role_of, specs))
        or not model.is_decoder()
    ):
        return _dataset(_from_any(source, specs, options, model), specs)
    fillable = [spec.name for spec in specs if role_of(spec)]
    given = _from_any(source, optional_inputs(specs, fillable), options, model)
    prompts = _dataset(whole := with_filled(given, specs, ids), specs)
    return (
        prompts
        if whole is given
        else Dataset(with_decoding(whole, prompts.inputs, model), prompts.inputs)
    )


def _from_any(
    source: DataSource, specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Source:
    if isinstance(source, str | os.PathLike):
        return _from_path(source, specs, options, model)
    options.refuse_image_flags("the data is not one")
    return _from_python(source, specs, options)


def _from_streams(
    source: DataSource, specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Source:
    """Open data as streams: one for each file of a folder, or each list or stack in a list."""
    if sequences := [spec.name for spec in specs if spec.sequence]:
        raise OptionError(f"--state cannot run a model that takes a sequence, as {sequences[0]!r}.")
    # The model's own mapping has the patterns of --state expanded.
    states = model.caches or options.states
    if isinstance(source, str | os.PathLike) and (sounds := _sound_files(source, options)):
        return _from_sound_streams(Path(source), sounds, specs, states, options, model)
    loose, uncapped = optional_inputs(specs, states), replace(options, samples=None)

    def opened(part: DataSource) -> Dataset:
        return _dataset(_from_any(part, loose, uncapped, model), loose)

    origin, notes, parts = "the streams given", list[str](), list[Dataset]()
    if isinstance(source, str | os.PathLike) and (folder := Path(source)).is_dir():
        files = list_files(folder)
        used = [f for f in files if f.suffix.lower() in (*ARRAY_SUFFIXES, *TABLE_SUFFIXES)]
        origin, parts = short_name(folder), list(map(opened, used))
        notes = stray_notes(folder, files, used)
    elif isinstance(source, list | tuple) and source and not np.isscalar(source[0]):
        is_several = isinstance(source[0], list) or any(len(opened(x)) > 1 for x in source[:2])
        parts = list(map(opened, source)) if is_several else []
    if sum(map(len, parts)) <= len(parts):  # each file or item is one step
        parts, notes = [opened(source)], []
        origin = parts[0].description
    made = stream_source(parts, origin, specs, states, model.run, options.samples)
    return replace(made, notes=(*made.notes, *notes))


def _from_sound_streams(
    path: Path,
    sounds: Sequence[Path],
    specs: Sequence[Input],
    states: Mapping[str, str],
    options: DataOptions,
    model: ModelHooks,
) -> Source:
    origin, loose = short_name(path), optional_inputs(specs, states)
    streams = sound_streams(sounds, origin, specs, states, options, model)
    parts = [_dataset(stream, loose) for stream in streams]
    made = stream_source(parts, origin, specs, states, model.run, options.samples)
    strays = stray_notes(path, list_files(path), sounds) if path.is_dir() else []
    available = made.available if len(streams) == len(sounds) else None
    return replace(made, available=available, files=tuple(sounds), notes=(*made.notes, *strays))


def _sound_files(source: DataSource, options: DataOptions) -> list[Path]:
    """The file if it is sound, or the sound in a folder that has more of it than of other data."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return []
    if not (path := Path(source)).is_dir():
        return [path] if is_sound(path) else []
    files = list_files(path)
    sounds = list(filter(is_sound, files))
    suffixes = [file.suffix.lower() for file in files]
    arrays = sum(suffix in ARRAY_SUFFIXES for suffix in suffixes)
    if len(sounds) <= max(arrays, sum(map(is_image, files)), sum(map(is_zoo_input, files))):
        return []
    # Tables can be streams too, but one beside each recording holds its transcript or its labels.
    tables = sum(suffix in TABLE_SUFFIXES for suffix in suffixes)
    return [] if options.states and tables > 2 * len(sounds) else sounds


def _dataset(source: Source, specs: Sequence[Input]) -> Dataset:
    """Make the dataset. An input with a default is fed only if the first feed gives it."""
    if any(spec.default is not None for spec in specs):
        with closing(source.read([0])) as feeds:
            given = next(feeds)
        specs = [spec for spec in specs if spec.default is None or spec.name in given]
    return Dataset(source, specs)


def _from_python(source: Any, specs: Sequence[Input], options: DataOptions) -> Source:
    if isinstance(source, Mapping):
        if any(s.sequence and isinstance(source.get(s.name), list | tuple) for s in specs):
            return indexed_source([source], specs, options)
        return stacked_source(NamedArrays(source), specs, options, "the dict given")
    if hasattr(source, "get_next"):
        return iterable_source(reader_items(source), specs, options)
    numbers = isinstance(source, list | tuple) and source and np.isscalar(source[0])
    if hasattr(source, "__array__") or (numbers and not isinstance(source[0], str)):
        return stacked_source(NamedArrays({UNNAMED: source}), specs, options, "the array given")
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    is_list = isinstance(source, Sequence) and not isinstance(source, bytes)
    if is_list or (indexed and not isinstance(source, Iterable)):
        return indexed_source(source, specs, options)
    if isinstance(source, Iterable) and not isinstance(source, bytes):
        return iterable_source(source, specs, options)
    raise DataError(
        f"the data is a {type(source).__name__}. Give a path, an array, a dict of arrays, an "
        "iterable of feeds or a CalibrationDataReader."
    )


def _from_path(
    given: str | os.PathLike[str], specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Source:
    path = Path(given)
    if not os.fspath(given) or not os.path.exists(path):
        raise DataError(f"the data {os.fspath(given)!r} does not exist. {_FORMS}")
    if path.is_dir():
        return _from_folder(path, specs, options, model)
    if is_image(path):
        return replace(image_source(path.parent, [path], specs, options, model), files=(path,))
    if is_sound(path):
        return replace(sound_source(path.parent, [path], specs, options, model), files=(path,))
    if path.suffix.lower() in _OTHER_SOUND:
        raise DataError(f"{path.name} is in a format that is not read. Convert it to WAV or FLAC.")
    options.refuse_image_flags(f"{path.name} is not one")
    if path.suffix.lower() in TABLE_SUFFIXES:
        return rows_source(path, specs, options)
    if path.suffix.lower() in _ONLY_TEXT:
        raise DataError(
            f"{path.name} is in a format that is not read, except as text for a model with a "
            f"tokenizer. {_FORMS}"
        )
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DataError(f"{path.name} is in a format that is not read. {_FORMS}")
    if is_zoo_input(path):
        return replace(zoo_source(path.parent, [path], specs, options), files=(path,))
    return stacked_source(file_arrays(path), specs, options, path.name, (path,))


def _from_folder(
    folder: Path, specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Source:
    files = list_files(folder)
    zoo = [file for file in files if is_zoo_input(file)]
    arrays = [file for file in files if file.suffix.lower() in ARRAY_SUFFIXES]
    images = [file for file in files if is_image(file)]
    sounds = _sound_files(folder, options)
    if sounds or len(images) <= max(len(arrays), len(zoo)):
        images = []
        options.refuse_image_flags(f"{short_name(folder)} is not one")
    by_input = {inside(folder, file).removesuffix(".npy") for file in arrays}
    needed = {spec.name for spec in required(specs)}
    if sounds:
        source, used = sound_source(folder, sounds, specs, options, model), sounds
    elif images:
        source, used = image_source(folder, images, specs, options, model), images
    elif zoo:
        source, used = zoo_source(folder, zoo, specs, options), zoo
        files = [file for file in files if not file.match("output_*.pb")]
    elif by_input >= needed and sum(spec.name in by_input for spec in specs) > 1:
        source = stacked_source(open_arrays(folder), specs, options, short_name(folder))
        used = arrays
    elif arrays:
        source, used = folder_source(folder, arrays, file_arrays, specs, options), arrays
    else:
        held = f"only {listing(inside(folder, file) for file in files)}" if files else "no files"
        raise DataError(f"the folder {folder} holds {held}. {_FORMS}")
    notes = (*source.notes, *stray_notes(folder, files, used))
    return replace(source, files=tuple(used), notes=notes)
