"""Telling which tool saved some tensors."""

import os
from pathlib import Path

from qanalyze.data.arrays import Tensors
from qanalyze.data.dumps.dump import Dump
from qanalyze.data.dumps.polygraphy import is_polygraphy, read_polygraphy
from qanalyze.data.dumps.qualcomm import raw_files, read_raw_folder
from qanalyze.data.dumps.rockchip import is_rockchip, read_rockchip
from qanalyze.data.folders import list_files
from qanalyze.errors import DataError


def has_suffix(source: object, suffix: str) -> bool:
    """Whether `source` is a path that ends in this way."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == suffix


def is_array_folder(source: Tensors) -> bool:
    """Whether `source` is a folder with .npy files in it."""
    if not isinstance(source, str | os.PathLike) or not Path(source).is_dir():
        return False
    return any(has_suffix(file, ".npy") for file in list_files(Path(source)))


def open_vendor_dump(source: Tensors) -> Dump | None:
    """What a vendor's tool has saved. None for plain arrays, which `open_arrays` reads.

    `PATH:RUNNER` chooses among the runners in Polygraphy's results.
    """
    if not isinstance(source, str | os.PathLike):
        return None
    path, runner = Path(source), ""
    if not path.exists() and ":" in path.name:
        name, runner = path.name.split(":", 1)
        path = path.with_name(name or path.name)
    if not path.is_dir():
        is_json = has_suffix(path, ".json") and path.exists()
        return read_polygraphy([path], runner) if is_json else None
    files = list_files(path)
    if is_rockchip(path, files):
        return read_rockchip(path)
    if any(has_suffix(file, ".npy") for file in files):
        return None
    if raw_files(files):
        return read_raw_folder(path, files)
    if saved := list(filter(is_polygraphy, files)):
        return read_polygraphy(saved, runner)
    raise DataError(
        f"the folder {path} holds no tensors that `diff` can read. Give a folder of .npy or .raw "
        "files, a snapshot of Rockchip's, or the file itself if it is a .npz or a .tflite."
    )
