"""One sample's run through a graph: the type, shape and a few values of every tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from qanalyze.data import Batch
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Callback, Key, PairedGraph
from qanalyze.execute.paired import PairedExecutor
from qanalyze.execute.program import Reference
from qanalyze.graph.types import element_type
from qanalyze.metrics.figures import Array

_SKETCH_VALUES = 1024


@dataclass(frozen=True)
class Sketch:
    """A tensor's shape, and its values at places that depend only on its size."""

    shape: tuple[int, ...]
    values: Array


@dataclass(frozen=True)
class GraphTrace:
    """What one run showed, by value name."""

    dtypes: dict[str, ir.DataType]
    sketches: dict[str, Sketch]


def trace_graph(program: Reference, batch: Batch) -> GraphTrace:
    """Run `batch` through a graph."""
    types = program.types.items()
    dtypes = {name: element_type(kind) for name, kind in types if kind.startswith("tensor(")}
    return GraphTrace(dtypes, sketch(program, batch, ((REFERENCE, name) for name in program.stage)))


def sketch(
    program: Reference,
    batch: Batch,
    keys: Iterable[Key],
    graphs: Mapping[str, PairedGraph] | None = None,
) -> dict[str, Sketch]:
    """The sketch of each of `keys` that is a tensor."""
    found: dict[str, Sketch] = {}

    def keep(name: str, array: Any, frame: Frame) -> None:
        if isinstance(array, np.ndarray):
            found[name] = Sketch(array.shape, array.take(_places(array.size)))

    observers = [Callback(key, partial(keep, key[1])) for key in keys]
    PairedExecutor(program, observers, graphs).run([batch])
    return found


@lru_cache(maxsize=256)
def _places(size: int) -> Array:
    if size <= _SKETCH_VALUES:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(size, size=_SKETCH_VALUES))
