"""Work that is kept from one call to the next, for as long as what it came from is unchanged."""

import copy
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from qanalyze.data.folders import list_files
from qanalyze.errors import DataError
from qanalyze.recipes.recipe import Recipe

T = TypeVar("T")
_MOST_RECENT = 4


class Cache:
    """Each slot holds one value, the latest, so memory does not grow with the calls."""

    def __init__(self, *, watch: bool = True) -> None:
        """Without `watch`, sources are taken to stay as they are, as within a single call."""
        self._watch = watch
        self._slots: dict[str, tuple[Any, Any, Any]] = {}
        self._iterators: list[Any] = []

    def get(
        self,
        slot: str,
        key: Any,
        make: Callable[[], T],
        files: Callable[[T], Iterable[Path]] = lambda value: (),
    ) -> T:
        """The slot's value, made anew unless its `key` is equal and its `files` are unchanged."""
        if slot in self._slots:
            old_key, value, stamps = self._slots.pop(slot)
            if old_key == key and stamps == list(map(_file_stamp, files(value))):
                self._slots[slot] = old_key, value, stamps
                return cast(T, value)
            del old_key, value  # free it before its successor is made
        made = make()
        self._slots[slot] = key, made, list(map(_file_stamp, files(made)))
        return made

    def recent(self, slot: str, source: Any, key: Any, make: Callable[[], T]) -> T:
        """Like `get`, for small values: a few from one `source` are kept, and forks add to them."""
        kept: list[tuple[Any, T]] = self.get(slot, source, list)
        found = next((pair for pair in kept if pair[0] == key), None) or (key, make())
        kept[:] = [*(pair for pair in kept if pair is not found), found][-_MOST_RECENT:]
        return found[1]

    def fork(self) -> Self:
        """A cache that starts with the same values. What `get` makes there leaves these alone."""
        other = copy.copy(self)
        other._slots = dict(self._slots)
        return other

    def stamp(self, source: Any) -> Any:
        """A value that changes when a model's or a dataset's content does."""
        return _stamp(source) if self._watch else id(source)

    def claim(self, source: Any) -> None:
        """Note that `source` is about to be read, and refuse an iterator that was read before."""
        if not is_one_shot(source):
            return
        if any(source is used for used in self._iterators):
            raise DataError(
                "the data is an iterator, which was read under other settings and cannot be read "
                "again. Pass a list of feeds, or give the Analyzer a new iterator."
            )
        self._iterators = [*self._iterators[-3:], source]


def snapshot(value: T) -> T:
    """A deep copy for a key that the user could change in place, as a recipe's dicts."""
    if isinstance(value, Recipe):  # packed scales are large, and cannot change
        packed = {name: s for name, s in value.weight_scales.items() if isinstance(s.scale, str)}
        rest = {name: None if name in packed else s for name, s in value.weight_scales.items()}
        made = pickle.loads(pickle.dumps(replace(value, weight_scales=cast(Any, rest))))
        made.weight_scales.update(packed)
        return cast(T, made)
    return cast(T, pickle.loads(pickle.dumps(value)))  # many times as fast as copy.deepcopy


def is_one_shot(source: Any) -> bool:
    """Whether data can be read only once."""
    reader = hasattr(source, "get_next")
    return not hasattr(source, "rewind") and (reader or isinstance(source, Iterator))


def _stamp(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        return [
            (file, _file_stamp(file)) for file in (list_files(path) if path.is_dir() else [path])
        ]
    if isinstance(source, onnx.ModelProto):
        try:
            return zlib.crc32(source.SerializeToString())
        except (EncodeError, ValueError):  # over 2 GiB
            return object()
    return _content_stamp(source)


def _content_stamp(source: Any) -> Any:
    if source is None or isinstance(source, str | bytes | int | float):
        return repr(source)
    if is_one_shot(source):
        return source
    if isinstance(source, np.ndarray | np.generic):
        if source.dtype.kind in "OT":
            return _content_stamp(source.tolist())
        # A dataset reads its arrays in place, so an equal copy cannot stand in for the original.
        address = source.ctypes.data if isinstance(source, np.ndarray) else None
        checksum = zlib.crc32(np.ravel(source).view(np.uint8).data)
        return source.dtype, source.shape, address, checksum
    if isinstance(source, np.lib.npyio.NpzFile) and source.zip is not None:
        return id(source), [(member.filename, member.CRC) for member in source.zip.infolist()]
    if isinstance(source, Mapping):
        return {key: _content_stamp(value) for key, value in source.items()}
    if isinstance(source, list | tuple):
        return [_content_stamp(item) for item in source]
    return object()  # nothing tells whether it has changed, so it is read for each call


def _file_stamp(file: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        found = file.stat()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return None
