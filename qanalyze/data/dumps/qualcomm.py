"""Folders of raw tensors, as qnn-net-run and snpe-net-run write them.

Each sample has a folder `Result_N`, with a file `NAME.raw` of float32 values for each tensor.
`NAME_native.raw` holds the device's own type instead. A slash in a name may make a subfolder.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from qanalyze.data.arrays import LazyArray
from qanalyze.data.dumps.dump import Dump, TensorFile
from qanalyze.data.folders import inside, reading, short_name
from qanalyze.errors import DataError, listing

_RESULT = re.compile(r"(.*?)Result_(\d+)/(.+)")
_NATIVE = "_native"


def raw_files(files: Sequence[Path]) -> list[Path]:
    """Those that hold nothing but a tensor's bytes."""
    return [file for file in files if file.suffix.lower() == ".raw"]


def read_raw_folder(folder: Path, files: Sequence[Path]) -> Dump:
    """The tensors in a tool's output folder, or in one `Result_N`. `files` are in natural order."""
    used = raw_files(files)
    paths = {file: inside(folder, file).removesuffix(file.suffix) for file in used}
    results = {file: found for file in used if (found := _RESULT.fullmatch(paths[file]))}
    if len(graphs := sorted({found[1] for found in results.values()})) > 1:
        raise DataError(f"{folder} holds several sets of results: {listing(graphs)}. Name one.")
    notes = []
    if results and (strays := [paths[file] for file in used if file not in results]):
        notes.append(f"Not read, as they are in no Result_N folder: {listing(strays, 3)}.")
    runs: dict[str, dict[str, TensorFile]] = {}
    for file in results or used:
        title = f"Result_{results[file][2]}" if results else short_name(folder)
        name = results[file][3] if results else paths[file]
        stored = TensorFile(partial(_bytes, file), "bytes", is_native=name.endswith(_NATIVE))
        run, name = runs.setdefault(title, {}), name.removesuffix(_NATIVE)
        # Of two files, the float one is right even where the device has chosen other scales.
        if name not in run or not stored.is_native:
            run[name] = stored
    numbered = [title for title in runs if title.startswith("Result_")]
    if numbered != [f"Result_{index}" for index in range(len(numbered))]:
        notes.append(f"The first samples are taken to be those of {listing(numbered, 4)}.")
    return Dump.of_runs(runs, used, notes)


def _bytes(file: Path) -> LazyArray:
    with reading(file):
        return LazyArray.held(np.fromfile(file, np.uint8), file.name)
