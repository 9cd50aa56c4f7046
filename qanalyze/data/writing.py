"""Writing a .npz whose arrays arrive in parts, in any order, without holding them."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from qanalyze.data.npy import storable
from qanalyze.data.scratch import Scratch
from qanalyze.files import PathLike, atomic_write
from qanalyze.metrics.figures import Array
from qanalyze.results.dump import BatchJoining, Member

_COPY_BYTES = 1 << 22


class _Part(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    first: int | None
    samples: int


class ArchiveWriter:
    """Writes a .npz. Parts wait in a temporary file beside it, and are all written at the end."""

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)
        self._scratch = Scratch(str(self._path.parent))
        self._parts: dict[str, list[_Part]] = {}

    def add(self, name: str, values: Array, first: int | None = None, samples: int = 1) -> None:
        """Add the value for the batch that starts at sample `first`; None for a constant."""
        values = storable(values)
        offset = self._scratch.append(np.ravel(values).view(np.uint8).data if values.size else b"")
        part = _Part(offset, values.dtype, values.shape, first, samples)
        self._parts.setdefault(name, []).append(part)

    def finish(self, order: list[str]) -> list[Member]:
        """Write the arrays in this order, whole or not at all."""
        members = []
        with atomic_write(self._path) as file, zipfile.ZipFile(file, "w") as archive:
            for name in order:
                for member, parts in _joined(name, self._parts.get(name, [])):
                    header = {
                        "descr": npy_format.dtype_to_descr(parts[0].dtype),
                        "fortran_order": False,
                        "shape": tuple(member.shape),
                    }
                    # with a fixed date, so that the file is reproducible
                    entry = zipfile.ZipInfo(f"{member.name}.npy")
                    with archive.open(entry, "w", force_zip64=True) as stream:
                        npy_format.write_array_header_1_0(stream, header)
                        stream.writelines(chunk for part in parts for chunk in self._chunks(part))
                    members.append(member)
        return members

    def _chunks(self, part: _Part) -> Iterator[memoryview]:
        length = math.prod(part.shape) * part.dtype.itemsize
        for start in range(0, length, _COPY_BYTES):
            yield self._scratch.read(part.offset + start, min(_COPY_BYTES, length - start))


def _joined(name: str, parts: list[_Part]) -> list[tuple[Member, list[_Part]]]:
    def member(key: str, shape: tuple[int, ...], group: list[_Part], how: BatchJoining) -> Any:
        dtype = group[0].dtype
        size = math.prod(shape) * dtype.itemsize
        return Member(name=key, dtype=dtype.name, shape=list(shape), bytes=size, joined=how), group

    if not parts:
        return []
    shape = parts[0].shape
    alike = len({(part.dtype, part.shape[1:]) for part in parts}) == 1
    if parts[0].first is None:
        return [member(name, shape, parts, "once")]
    if alike and all(part.shape[:1] == (part.samples,) for part in parts):
        return [member(name, (sum(part.samples for part in parts), *shape[1:]), parts, "samples")]
    if alike and all(part.shape == shape for part in parts):
        return [member(name, (len(parts), *shape), parts, "stacked")]
    return [member(f"{name}@{part.first}", part.shape, [part], "apart") for part in parts]
