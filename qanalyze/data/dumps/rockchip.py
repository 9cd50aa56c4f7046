"""What Rockchip's tools save: snapshots of `accuracy_analysis`, and the runtime's layer dumps.

A snapshot has the folders `golden`, `simulator` and, from a board, `runtime`. Each holds a text
file or a .npy for each tensor, and `map_name_to_file.txt` beside them gives the tensors' names.
The runtime names its files like `052_ConvClip_463_shape_1_1280_7_7_float.npy`, for the tensor 463.
"""

import re
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from qanalyze.data import npy
from qanalyze.data.arrays import LazyArray
from qanalyze.data.dumps.dump import Dump, TensorFile
from qanalyze.data.folders import list_files, reading, short_name
from qanalyze.errors import DataError

_NAMES = "map_name_to_file.txt"
_STAGES = ("runtime", "simulator", "golden")
_LAYER = re.compile(r"\d+_(?P<op>[A-Za-z0-9]+)_(?P<name>.+)_shape(_\d+)*_(?P<type>[a-z]+\d*)")


def is_rockchip(folder: Path, files: Sequence[Path]) -> bool:
    """Whether a folder is a snapshot, a part of one, or a dump of the runtime."""
    arrays = [file for file in files if file.suffix == ".npy"]
    if arrays and all(_LAYER.fullmatch(file.stem) for file in arrays):
        return True
    has_stages = sum((folder / stage).is_dir() for stage in _STAGES) > 1
    return has_stages or (folder / _NAMES).is_file() or short_name(folder) in _STAGES


def read_rockchip(folder: Path) -> Dump:
    """The tensors of one run. Of a whole snapshot, those that are nearest to the device."""
    notes = []
    stages = [
        stage for stage in _STAGES if (folder / stage).is_dir() and list_files(folder / stage)
    ]
    if stages:
        notes.append(f"Of the snapshot {short_name(folder)}, the folder {stages[0]} was read.")
        folder = folder / stages[0]
    names = _names_by_file(folder.absolute())
    files = [file for file in list_files(folder) if file.suffix in (".npy", ".txt")]
    run: dict[str, TensorFile] = {}
    for file in sorted(files, key=lambda file: file.suffix):  # a .npy has a shape, so it is first
        layer = _LAYER.fullmatch(file.stem)
        name = names.get(file.stem, layer["name"] if layer else file.stem)
        is_pixels = bool(layer and (layer["op"], layer["type"]) == ("InputOperator", "uint8"))
        if file.suffix == ".npy":
            stored = TensorFile(partial(LazyArray.stored, npy.Location(file)), is_pixels=is_pixels)
        else:
            stored = TensorFile(partial(_text, file), "flat")
        run.setdefault(name, stored)  # an OutputOperator repeats the layer before it
    if not run:
        raise DataError(f"{folder} holds no tensors, as .npy or .txt files. Check the path.")
    return Dump.of_runs({short_name(folder): run}, files, notes)


def _names_by_file(folder: Path) -> dict[str, str]:
    for table in (parent / _NAMES for parent in (folder, folder.parent)):
        if table.is_file():
            with reading(table):
                rows = [line.split() for line in table.read_text("utf-8", "replace").splitlines()]
            return {Path(row[-1]).stem: " ".join(row[:-1]) for row in rows if len(row) > 1}
    return {}


def _text(file: Path) -> LazyArray:
    try:
        with reading(file), warnings.catch_warnings(action="ignore"):
            return LazyArray.held(np.loadtxt(file, np.float32).ravel(), file.name)
    except ValueError as error:
        raise DataError(f"{file} is not a list of numbers: {error} Remove it.") from error
