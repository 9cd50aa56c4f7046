"""The JSON files of Polygraphy's `--save-outputs` and `--save-inputs`.

Outputs are a list of runners, each with its iterations. Inputs are a list of feeds. Every array is
a .npy file in base64. A PyTorch tensor is a pickle there, which is never opened.
"""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.data.dumps.dump import Dump, TensorFile
from qanalyze.data.folders import reading
from qanalyze.errors import DataError, listing
from qanalyze.metrics.figures import Array

_INPUTS = "inputs"


def is_polygraphy(file: Path) -> bool:
    """Whether a file is JSON that has Polygraphy's type markers, which end each object."""
    if file.suffix.lower() != ".json" or not file.is_file():
        return False
    with reading(file), file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - 4096))
        return b"polygraphy_" in stream.read()


def read_iterations(files: Sequence[Path], runner: str = "") -> list[dict[str, Array]]:
    """The arrays of each iteration of the one runner whose name starts with `runner`."""
    runners: dict[str, list[dict[str, Any]]] = {}
    for file in files:
        try:
            with reading(file):
                content = json.loads(file.read_bytes())
            for name, iteration in _iterations(content):
                arrays = {key: _array(file, key, value) for key, value in iteration.items()}
                runners.setdefault(name, []).append(arrays)
        except (ValueError, KeyError, TypeError, AttributeError, EOFError) as error:
            raise DataError(
                f"{file} is damaged, or is not a file of Polygraphy's. Save it with "
                "`polygraphy run --save-outputs`."
            ) from error
    chosen = [runner] if runner in runners else [n for n in runners if n.startswith(runner)]
    if not runners:
        raise DataError(f"{files[0]} holds no iteration. Run Polygraphy again.")
    if len(chosen) != 1:
        raise DataError(
            f"{files[0]} holds the results of {listing(runners)}. Choose one by the start of its "
            f"name, as in {files[0].name}:{next(iter(runners)).split('-N')[0]}."
        )
    return runners[chosen[0]]


def read_polygraphy(files: Sequence[Path], runner: str = "") -> Dump:
    """The tensors in one file, or in a folder's files, which have an iteration each."""
    runs = {
        f"iteration {index}": {name: TensorFile.of(values) for name, values in arrays.items()}
        for index, arrays in enumerate(read_iterations(files, runner))
    }
    return Dump.of_runs(runs, files)


def _iterations(content: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(content, dict) and "lst" in content:
        for runner, iterations in content["lst"]:
            for iteration in iterations:
                yield runner, {key: lazy["values"] for key, lazy in iteration["outputs"].items()}
    else:
        yield from (
            (_INPUTS, feed) for feed in (content if isinstance(content, list) else [content])
        )


def _array(file: Path, name: str, encoded: dict[str, str]) -> Array:
    if "tensor" in encoded:
        raise DataError(
            f"{name!r} in {file} is a pickled PyTorch tensor, and unpickling can run any code. "
            "Feed the runner numpy arrays, and save its outputs again."
        )
    content = io.BytesIO(base64.b64decode(encoded["array"], validate=True))
    return np.asarray(np.lib.format.read_array(content, allow_pickle=False))
