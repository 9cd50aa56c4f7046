"""The tensors to encode: arrays, a model's weights, or a sequence of training steps."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qanalyze.codecs.frame import DTYPES
from qanalyze.context.model import read_model
from qanalyze.data.arrays import ARRAY_SUFFIXES, LazyArray, NamedArrays, open_arrays
from qanalyze.data.folders import inside, list_files, reading, short_name, stray_notes
from qanalyze.errors import DataError
from qanalyze.execute.runtime import Runtime
from qanalyze.files import PathLike
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import select
from qanalyze.graph.weights import is_mask
from qanalyze.metrics.figures import Array
from qanalyze.results.base import Skipped
from qanalyze.rewrite.prepare import prepare

TensorSource = PathLike | onnx.ModelProto | Array | Mapping[str, Any] | Iterable[Mapping[str, Any]]
StepOpener = Callable[[], NamedArrays]
"""Opens one step's arrays. Thousands of steps cannot all stay open."""

_LEAST_VECTOR = 1024
"""A model's shorter vectors are biases and scales, which nobody would encode."""
_MOST_HELD_BYTES = 1 << 28
_ARRAY_MAGIC = (b"\x93NUMPY", b"PK")


@dataclass
class TensorSeries:
    """One tensor name, in each step that has it."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    steps: dict[int, StepOpener] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """Elements over all steps."""
        return len(self.steps) * int(np.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def reader(self) -> Callable[[], Iterable[tuple[int, Array]]]:
        """Gives the numbered steps any number of times, holding them only if they are small."""

        def read() -> Iterator[tuple[int, Array]]:
            return ((index, step()[self.name].load()) for index, step in self.steps.items())

        if len(self.steps) > 1 and self.nbytes > _MOST_HELD_BYTES:
            return read
        return list(read()).copy


@dataclass
class TensorSet:
    """What a source holds."""

    label: str
    layers: list[TensorSeries] = field(default_factory=list)
    steps: list[str] | None = None
    skipped: list[Skipped] = field(default_factory=list)
    files: tuple[Path, ...] = ()
    notes: Sequence[str] = ()


def open_tensors(source: TensorSource, patterns: str | Sequence[str] | None) -> TensorSet:
    """Open `source`, and keep the tensors that `patterns` pick."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is not None and not path.exists():
        raise DataError(f"{path} does not exist. Name a .npy, a .npz, a model or a folder.")
    if isinstance(source, onnx.ModelProto):
        return _from_model(source, patterns)
    if path is not None and path.is_file() and not _holds_arrays(path):
        return _from_model(path, patterns)
    if path is not None and path.is_dir():
        files = list_files(path)
        if used := [file for file in files if file.suffix.lower() == ".npz"]:
            names, notes = [inside(path, file) for file in used], stray_notes(path, files, used)
            found = TensorSet(short_name(path), steps=names, files=tuple(used), notes=notes)
            return _fill(found, [partial(open_arrays, file) for file in used], patterns)
    given: Any = list(source) if isinstance(source, Iterator) else source
    if isinstance(given, list | tuple) and given and all(isinstance(s, Mapping) for s in given):
        found = TensorSet("the steps given", steps=[str(index) for index in range(len(given))])
        return _fill(found, [partial(open_arrays, step) for step in given], patterns)
    arrays = open_arrays(given)
    label = "the arrays given" if path is None else short_name(path)
    return _fill(
        TensorSet(label, files=arrays.files, notes=arrays.notes), [lambda: arrays], patterns
    )


def _holds_arrays(path: Path) -> bool:
    with reading(path), open(path, "rb") as file:
        return path.suffix.lower() in ARRAY_SUFFIXES or file.read(6).startswith(_ARRAY_MAGIC)


def _from_model(source: ModelSource, patterns: str | Sequence[str] | None) -> TensorSet:
    loaded = read_model(source)
    found = TensorSet(loaded.name, files=loaded.files)
    weights = {}
    for name, value in prepare(loaded.model, Runtime()).graph.initializers.items():
        tensor = value.const_value
        if tensor is None or not (tensor.dtype.is_floating_point() or tensor.dtype.bitwidth <= 8):
            continue  # shapes and indices
        array = tensor.numpy()
        if not patterns and array.size < _LEAST_VECTOR and np.squeeze(array).ndim < 2:
            found.skipped.append(Skipped(name=name, reason="a short vector or a scalar"))
        elif array.dtype in DTYPES and array.dtype.kind == "f" and is_mask(array):
            found.skipped.append(Skipped(name=name, reason="an attention mask"))
        else:
            weights[name] = array
    return _fill(found, [partial(open_arrays, weights)], patterns)


def _fill(
    found: TensorSet, steps: Sequence[StepOpener], patterns: str | Sequence[str] | None
) -> TensorSet:
    layers: dict[str, TensorSeries] = {}
    problems: dict[str, str] = {}
    for index, step in enumerate(steps):
        arrays = step()
        for name in arrays:
            if not isinstance(name, str):
                raise DataError(f"a tensor's name is text, but one is {name!r}. Rename it.")
            array = arrays[name]
            layer = layers.setdefault(name, TensorSeries(name, array.shape, array.dtype))
            layer.steps[index] = step
            if problem := _problem(array, layer, found.steps[index] if found.steps else ""):
                problems.setdefault(name, problem)
    for name in select(patterns, list(layers), "--tensor", "tensor") if patterns else layers:
        if name in problems:
            found.skipped.append(Skipped(name=name, reason=problems[name]))
        else:
            found.layers.append(layers[name])
    return found


def _problem(array: LazyArray, layer: TensorSeries, step: str) -> str | None:
    if array.dtype.kind not in "fiub" or array.dtype.newbyteorder("=") not in DTYPES:
        return f"no codec takes the type {array.dtype}"
    if (array.shape, array.dtype) != (layer.shape, layer.dtype):
        return (
            f"it changes from {layer.dtype} {list(layer.shape)} to {array.dtype} "
            f"{list(array.shape)} in step {step}"
        )
    return None if array.size else "it is empty"
