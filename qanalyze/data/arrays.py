"""Named arrays from files or memory, whose values are read only when asked for."""

import hashlib
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from qanalyze.data import npy
from qanalyze.data.folders import inside, list_files, probes, reading, stray_notes
from qanalyze.errors import DataError, UnknownNameError, suggest
from qanalyze.files import PathLike
from qanalyze.metrics.figures import Array

ARRAY_SUFFIXES = (".npy", ".npz")
Tensors = PathLike | Mapping[str, Any] | Array
"""Named arrays in any form that `open_arrays` takes."""
_BLOCK_BYTES = 1 << 24
_SCAN_BYTES = 1 << 18

Slicer = Callable[[int, int], Array]
"""Gives positions `start` to `stop` along one axis, with every other axis whole."""


@dataclass(frozen=True)
class LazyArray:
    """An array of known shape and type. What it returns must not be written to."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    _stored: tuple[npy.Location, npy.NpyHeader] | None = None
    _held: Any = None

    @classmethod
    def stored(cls, where: npy.Location) -> Self:
        """The array in a file."""
        header = npy.read_header(where)
        return cls(header.dtype.newbyteorder("="), header.shape, (where, header))

    @classmethod
    def held(cls, value: Any, subject: str) -> Self:
        """An array in memory. One that slices itself, as HDF5 and Zarr arrays do, stays lazy."""
        if isinstance(value, cls):
            return value
        if not hasattr(value, "chunks") or not isinstance(getattr(value, "dtype", 0), np.dtype):
            value = as_array(value, subject)
        return cls(value.dtype, tuple(value.shape), None, value)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_compressed(self) -> bool:
        """Whether it is compressed, so that reading a part means inflating all that precedes it."""
        member = None if self._stored is None else self._stored[0].member
        return member is not None and member.compress_type != zipfile.ZIP_STORED

    def load(self) -> Array:
        """The whole array."""
        if self._stored is None:
            return np.asarray(self._held)
        where, header = self._stored
        with npy.Cursor(where, header) as cursor:
            values = cursor.read(0, self.size)
        return values.reshape(self.shape, order="F" if header.fortran else "C")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the array's values, rather than the file that they come from."""
        return type(self), (self.dtype, self.shape, None, self.load())

    @contextmanager
    def slicer(self, axis: int = 0) -> Iterator[Slicer]:
        """Open the array for reading slices along `axis`. Ascending order is the fastest."""
        if self._stored is None:
            before = (slice(None),) * axis
            yield lambda start, stop: np.asarray(self._held[(*before, slice(start, stop))])
            return
        where, header = self._stored
        with npy.Cursor(where, header) as cursor:
            if header.fortran:  # stored as its own transpose
                turned = _slicer(cursor, self.dtype, self.shape[::-1], len(self.shape) - 1 - axis)
                yield lambda start, stop: turned(start, stop).T
            else:
                yield _slicer(cursor, self.dtype, self.shape, axis)

    def blocks(self, rows: int) -> Iterator[Array]:
        """Yield the array in parts of `rows` along axis 0. A scalar is one part."""
        if not self.shape:
            yield self.load()
            return
        with self.slicer() as take:
            for start in range(0, self.shape[0], rows):
                yield take(start, min(start + rows, self.shape[0]))

    def digest(self) -> bytes:
        """Identify the array from a bounded part of it."""
        digest = hashlib.sha256(f"{self.dtype}{self.shape}".encode())
        if self._stored is not None and self._stored[0].member is not None:
            digest.update(str(self._stored[0].member.CRC).encode())
        elif self._stored is not None:
            with npy.Cursor(*self._stored) as cursor:
                for start in probes(self.size, 4096):
                    digest.update(cursor.read(start, min(4096, self.size - start)).tobytes())
        elif isinstance(self._held, np.ndarray):
            for start in probes(self.size, 4096):
                digest.update(bytes_of(self._held.flat[start : start + 4096]))
        else:
            for start in probes(self.shape[0], 1):
                digest.update(bytes_of(np.asarray(self._held[start])))
        return digest.digest()


def bytes_of(values: Array) -> bytes:
    """Bytes that stand for the values, for strings too."""
    return repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()


def _slicer(cursor: npy.Cursor, dtype: np.dtype[Any], shape: tuple[int, ...], axis: int) -> Slicer:
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    first, block = 0, np.empty((outer, 0, inner), dtype)

    def gather(start: int, stop: int) -> Array:
        part = npy.allocate(outer * (stop - start) * inner, dtype, "one slice of the data")
        part = part.reshape(outer, stop - start, inner)
        rows = _SCAN_BYTES // max(1, length * inner * dtype.itemsize)
        for row in range(0, outer, max(rows, 1)):
            if rows:  # short rows: many in one read
                count = min(rows, outer - row)
                whole = cursor.read(row * length * inner, count * length * inner)
                part[row : row + count] = whole.reshape(count, length, inner)[:, start:stop]
            else:
                run = cursor.read((row * length + start) * inner, (stop - start) * inner)
                part[row] = run.reshape(stop - start, inner)
        return part

    def take(start: int, stop: int) -> Array:
        nonlocal first, block
        wanted = (*shape[:axis], stop - start, *shape[axis + 1 :])
        if outer == 1:
            return cursor.read(start * inner, (stop - start) * inner).reshape(wanted)
        if not first <= start <= stop <= first + block.shape[1]:
            # A slice is scattered over the whole file, so each scan fetches a block of them.
            ahead = _BLOCK_BYTES // max(1, outer * inner * dtype.itemsize)
            first, block = start, gather(start, min(length, max(stop, start + ahead)))
        return block[:, start - first : stop - first].reshape(wanted).copy()

    return take


def as_array(value: Any, subject: str) -> Array:
    """Take anything that numpy can see as an array of numbers, booleans or text."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"{subject} is not one array ({error}). Where samples differ in shape, pass a list of "
            "feeds, one for each."
        ) from error
    if array.dtype.hasobject and not all(isinstance(item, str | bytes) for item in array.flat):
        raise DataError(
            f"{subject} holds Python objects ({type(value).__name__}), not numbers or text. "
            "Pass a numpy array."
        )
    return array


class NamedArrays(Mapping[str, LazyArray]):
    """Arrays by name. An array's header is read and checked when it is first asked for."""

    def __init__(
        self, entries: Mapping[str, Any], files: tuple[Path, ...] = (), notes: tuple[str, ...] = ()
    ) -> None:
        self._entries = entries
        self.files = files
        self.notes = notes

    def __getitem__(self, name: str) -> LazyArray:
        if name not in self._entries:
            raise UnknownNameError(f"there is no array {name!r}. {suggest(name, map(str, self))}")
        entry = self._entries[name]
        if isinstance(entry, npy.Location):
            return LazyArray.stored(entry)
        return LazyArray.held(entry, f"the value of {name!r}")

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def is_archive(path: Path) -> bool:
    """Whether a file is a .npz, by its content: numpy ignores the extension too."""
    with reading(path):
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is not a regular file. Save the data to a file first.")
        with open(path, "rb") as file:
            return file.read(2) == b"PK"


def open_arrays(source: Tensors) -> NamedArrays:
    """Open a .npz, a .npy, a folder of .npy, a mapping of arrays or one array.

    A file's array is named by the file's path inside the folder, without the extension.
    """
    if isinstance(source, Mapping):
        return source if isinstance(source, NamedArrays) else NamedArrays(source)
    if not isinstance(source, str | os.PathLike):
        return NamedArrays({"array": source})
    path = Path(source)
    if path.is_dir():
        files = list_files(path)
        used = [file for file in files if file.suffix.lower() == ".npy"]
        if not used:
            raise DataError(f"the folder {path} holds no .npy file. Name a .npz file itself.")
        entries = {inside(path, file)[:-4]: npy.Location(file) for file in used}
        return NamedArrays(entries, tuple(used), tuple(stray_notes(path, files, used)))
    if not is_archive(path):
        npy.read_header(npy.Location(path))
        return NamedArrays({path.stem: npy.Location(path)}, (path,))
    members = npy.list_members(path)
    if not members:
        raise DataError(f"{path} holds no arrays. Save it with numpy.savez(path, name=array).")
    return NamedArrays(members, (path,))
