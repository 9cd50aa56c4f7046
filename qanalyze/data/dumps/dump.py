"""A device's tensors, whichever tool saved them, and reading them one run at a time."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Self

from qanalyze.data.arrays import LazyArray, NamedArrays
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class TensorFile:
    """One tensor in one file, with what its tool says about it."""

    open: Callable[[], LazyArray]
    form: Literal["shaped", "flat", "bytes"] = "shaped"
    """`flat` values have lost their shape, and `bytes` their type too."""
    is_native: bool = False
    """The bytes are in the device's own type, and were not converted to float32."""
    is_pixels: bool = False
    """It may be an image from before the normalisation that the device applies."""
    has_any_order: bool = False
    """A converter has chosen the order of its axes, so it need not be one of the usual two."""
    scale: float | None = None
    zero_point: int = 0
    """The device's own quantization parameters, where it states them."""

    @classmethod
    def of(cls, values: Array, scale: float | None = None, zero_point: int = 0) -> Self:
        """An array in memory."""
        return cls(partial(LazyArray.held, values, "a tensor"), scale=scale, zero_point=zero_point)


@dataclass(frozen=True)
class Dump:
    """For each name, its files in the order of the samples. A file may hold several samples."""

    tensors: Mapping[str, Sequence[TensorFile]]
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of_arrays(cls, arrays: NamedArrays) -> Self:
        """Arrays that hold all the samples, or as `dump` names them, `NAME@N` for each batch."""
        tensors: dict[str, list[TensorFile]] = {}
        for name in arrays:
            whole = re.sub(r"@\d+$", "", str(name))
            tensors.setdefault(whole, []).append(TensorFile(partial(arrays.__getitem__, name)))
        return cls(tensors, arrays.files, arrays.notes)

    @classmethod
    def of_runs(
        cls,
        runs: Mapping[str, Mapping[str, TensorFile]],
        files: Sequence[Path] = (),
        notes: Sequence[str] = (),
    ) -> Self:
        """`runs` has the tensors of each run, under a title for error messages."""
        names = dict.fromkeys(name for run in runs.values() for name in run)
        for title, run in runs.items():
            if lacking := [name for name in names if name not in run]:
                raise DataError(
                    f"{title} lacks {lacking[0]!r}, which the other runs have. Copy it from the "
                    "device again, or remove that run."
                )
        tensors = {name: [run[name] for run in runs.values()] for name in names}
        return cls(tensors, tuple(files), tuple(notes))


class DumpReader:
    """Hands out each tensor of a dump, one run of the model after another."""

    def __init__(self, dump: Dump) -> None:
        self._tensors = dump.tensors
        self._places = dict.fromkeys(dump.tensors, (0, 0))
        """For each name, the file that is being read and the next row in it."""

    def peek(self, name: str) -> TensorFile | None:
        """The file that holds the next run's values. None after the last."""
        index, files = self._places[name][0], self._tensors[name]
        return files[index] if index < len(files) else None

    def take(self, name: str, size: int) -> tuple[TensorFile, Array] | None:
        """The next run's values, of which the model expects `size`.

        An array that holds a whole number of runs is divided along axis 0. Any other comes whole.
        """
        if (stored := self.peek(name)) is None:
            return None
        (index, start), array = self._places[name], stored.open()
        rows, rest = divmod(size, math.prod(array.shape[1:]) or 1)
        is_divisible = stored.form == "shaped" and array.shape and rows and not rest
        if not is_divisible or (array.shape[0] - start) % rows:
            self._places[name] = index + 1, 0
            return stored, array.load()
        stop = start + rows
        self._places[name] = (index, stop) if stop < array.shape[0] else (index + 1, 0)
        with array.slicer() as slice_of:
            return stored, slice_of(start, stop)
