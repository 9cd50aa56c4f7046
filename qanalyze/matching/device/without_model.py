"""A device's dump as plain arrays, where only the other side of `diff` can give their shapes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from qanalyze.data.arrays import LazyArray, NamedArrays
from qanalyze.data.dumps.dump import Dump
from qanalyze.data.dumps.spelling import partners
from qanalyze.errors import DataError
from qanalyze.matching.device.readings import Convention, UnreadableError, read_tensor
from qanalyze.metrics.figures import Array


class JoinedRuns(Mapping[str, Array]):
    """Each tensor with all its samples. It is read when it is asked for."""

    def __init__(self, dump: Dump, like: Mapping[str, LazyArray]) -> None:
        """A tensor gets the shape and layout of its partner in `like`, if it fits that."""
        self._dump, self._like = dump, like
        self._partners = partners(dump.tensors, like)
        self.layouts: dict[str, str | None] = {}
        """Of the tensors that were read so far."""

    def arrays(self) -> NamedArrays:
        """The same, as `open_arrays` would give it."""
        return NamedArrays(self, self._dump.files, self._dump.notes)

    def __getitem__(self, name: str) -> Array:
        stored, *_ = files = self._dump.tensors[name]
        parts = [file.open().load() for file in files]
        if stored.form == "bytes":
            if stored.is_native or any(part.size % 4 for part in parts):
                raise DataError(
                    f"the raw file of {name!r} does not say its type, shape or scale. Give the "
                    "model that the device runs, with --model."
                )
            parts, stored = [part.view(np.float32) for part in parts], replace(stored, form="flat")
        if len({part.shape[1:] for part in parts}) > 1:
            parts = [part.ravel() for part in parts]
        joined = np.concatenate([np.atleast_1d(part) for part in parts]) if parts[1:] else parts[0]
        if stored.scale is not None:
            joined = (joined.astype(np.float32) - stored.zero_point) * np.float32(stored.scale)
        if name not in self._partners:
            return joined
        like = self._like[self._partners[name]].load()
        try:
            found = read_tensor(stored, joined, like, None, Convention())
        except UnreadableError:
            return joined
        self.layouts[name] = found.layout
        return np.ascontiguousarray(found.values) if found.values.ndim else found.values

    def __contains__(self, name: object) -> bool:
        return name in self._dump.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._dump.tensors)

    def __len__(self) -> int:
        return len(self._dump.tensors)
