"""One sample's run through a graph: the type, shape and a few values of every tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from qanalyze.data import Batch
from qanalyze.execute.frame import Frame
from qanalyze.execute.program import Reference
from qanalyze.execute.walk import REFERENCE, Key, Path, Walk
from qanalyze.metrics.figures import Array

_SKETCH_VALUES = 1024


@dataclass(frozen=True)
class Sketch:
    """A tensor's shape, and its values at places that depend only on its size."""

    shape: tuple[int, ...]
    values: Array


@dataclass(frozen=True)
class Probe:
    """What one run showed, by value name."""

    dtypes: dict[str, ir.DataType]
    sketches: dict[str, Sketch]


def probe(program: Reference, batch: Batch) -> Probe:
    """Run `batch` through a graph."""
    dtypes = {
        name: ir.DataType[kind.removeprefix("tensor(").rstrip(")").upper()]
        for name, kind in program.types.items()
        if kind.startswith("tensor(")
    }
    return Probe(dtypes, sketch(program, batch, ((REFERENCE, name) for name in program.stage)))


def sketch(
    program: Reference, batch: Batch, keys: Iterable[Key], paths: Mapping[str, Path] | None = None
) -> dict[str, Sketch]:
    """The sketch of each of `keys` that is a tensor."""
    sketcher = _Sketcher(keys)
    walk = Walk(program, [sketcher], paths)
    walk.rewind()
    walk.step(batch)
    return sketcher.found


class _Sketcher:
    def __init__(self, keys: Iterable[Key]) -> None:
        self.taps = [(key,) for key in keys]
        self.found: dict[str, Sketch] = {}

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        if isinstance(array := values[0], np.ndarray):
            self.found[self.taps[tap][0][1]] = Sketch(array.shape, array.take(_places(array.size)))

    def fork(self) -> Self:
        return self

    def merge(self, other: Self) -> None:
        """It sees one batch, so there is never a twin."""


@lru_cache(maxsize=256)
def _places(size: int) -> Array:
    if size <= _SKETCH_VALUES:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(size, size=_SKETCH_VALUES))
