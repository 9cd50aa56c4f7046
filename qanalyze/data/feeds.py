"""Data that comes one feed at a time: the files of a folder, or the items of an iterable."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.data.arrays import LazyArray, NamedArrays, bytes_of, is_archive, open_arrays
from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.fit import UNNAMED, check_type, match_names, misfit, unused_notes
from qanalyze.data.folders import digest_files, inside, probes, short_name
from qanalyze.data.npy import storable
from qanalyze.data.options import DataOptions
from qanalyze.data.scratch import Scratch
from qanalyze.data.slots import Slot, leading
from qanalyze.errors import DataError, OptionError
from qanalyze.graph.inputs import Feed

Unread = dict[str, list[LazyArray]]
"""A feed whose values are not yet read. A tensor is a list of one."""


def file_arrays(path: Path) -> Mapping[str, LazyArray]:
    """The arrays of a .npz file, or a .npy file's one array without a name."""
    arrays = open_arrays(path)
    return arrays if is_archive(path) else {UNNAMED: arrays[path.stem]}


class _FeedChecker:
    """Checks feeds one by one, and counts their samples up to the cap."""

    def __init__(self, slots: Sequence[Slot], options: DataOptions, origin: str) -> None:
        if options.batch_size not in (None, 1):
            raise OptionError(
                f"--batch-size is {options.batch_size}, but each feed of {origin} runs as it is. "
                "Leave it out, or stack the samples in one array for each input."
            )
        self.slots, self.origin, self.cap = slots, origin, options.samples
        self.sizes: list[int] = []
        self.notes: dict[str, None] = {}
        self.total = 0
        self.full = False

    def admit(self, item: Any, subject: str) -> Unread | None:
        """Check one more feed. None when it does not fit under the cap."""
        feed, notes = _unread(self.slots, item, subject, self.origin)
        size = _size(self.slots, feed, subject)
        if self.cap is not None and self.total + size > self.cap:
            used = self.total or size
            notes.append(f"Feeds run whole, so {used} samples were used, not {self.cap}.")
            self.full = True
        self.notes |= dict.fromkeys(notes)
        if self.full and self.sizes:
            return None
        self.sizes.append(size)
        self.total += size
        self.full = self.full or self.total == self.cap
        return feed


def _unread(slots: Sequence[Slot], item: Any, subject: str, whole: str) -> tuple[Unread, list[str]]:
    if isinstance(item, tuple) and not all(np.isscalar(value) for value in item):
        if len(item) != len(slots):
            raise DataError(
                f"{subject} is a tuple of {len(item)} values, but the model has {len(slots)} "
                "inputs. Yield a dict from input names to arrays, without the labels."
            )
        item = {slot.name: value for slot, value in zip(slots, item, strict=True)}
    values = item if isinstance(item, Mapping) else {UNNAMED: item}
    keys = match_names(slots, values, subject)
    feed: Unread = {}
    notes = unused_notes(values, keys.values(), whole)
    for slot in (slot for slot in slots if slot.name in keys):
        if slot.optional and values[keys[slot.name]] is None:
            continue
        value, about = values[keys[slot.name]], f"the value of {slot.name!r} in {subject}"
        if slot.sequence and not isinstance(value, list | tuple):
            stack = LazyArray.held(value, about).load()
            value = list(stack) if stack.ndim and slot.fits(stack.shape[1:]) else [stack]
        feed[slot.name] = [LazyArray.held(v, about) for v in (value if slot.sequence else [value])]
        for array in feed[slot.name]:
            if slot.completed(array.shape) is None:
                raise misfit(slot, array.dtype, array.shape, subject)
            notes += check_type(slot, array.dtype, array.shape, subject)
    return feed, notes


def _size(slots: Sequence[Slot], feed: Unread, subject: str) -> int:
    shapes = [
        slot.completed(feed[slot.name][0].shape) for slot in leading(slots) if slot.name in feed
    ]
    sizes = {shape[0] for shape in shapes if shape}
    if sizes == {0}:
        raise DataError(f"{subject} holds no samples. Remove it.")
    return sizes.pop() if len(sizes) == 1 else 1


def _load(slots: Sequence[Slot], feed: Unread) -> Feed:
    return {
        s.name: [item.load() for item in feed[s.name]] if s.sequence else feed[s.name][0].load()
        for s in slots
        if s.name in feed
    }


def folder_source(
    folder: Path,
    entries: Sequence[Path],
    fetch: Callable[[Path], Mapping[str, Any]],
    slots: Sequence[Slot],
    options: DataOptions,
) -> Source:
    """One feed from each entry of a folder."""
    origin = short_name(folder)
    survey = _FeedChecker(slots, options, origin)
    names: list[str] = []
    for entry in entries:
        name = inside(folder, entry) if entry != folder else origin
        if survey.admit(fetch(entry), name) is not None:
            size = survey.sizes[-1]
            names += [name] if size == 1 else [f"{name}[{row}]" for row in range(size)]
        if survey.full:
            break

    def read(indices: Sequence[int]) -> Feeds:
        for index in indices:
            entry = entries[index]
            yield _load(slots, _unread(slots, fetch(entry), entry.name, origin)[0])

    used = entries[: len(survey.sizes)]
    available = survey.total if len(used) == len(entries) else None
    sizes, notes = np.array(survey.sizes), tuple(survey.notes)
    return Source(origin, sizes, read, lambda: digest_files(used), available, notes, names=names)


def reader_items(reader: Any) -> Iterator[Any]:
    """The feeds of an onnxruntime CalibrationDataReader, from its start if it can rewind."""
    if callable(getattr(reader, "rewind", None)):
        reader.rewind()
    while (item := reader.get_next()) is not None:
        yield item


def iterable_source(items: Iterable[Any], slots: Sequence[Slot], options: DataOptions) -> Source:
    """One feed from each item. A list stays where it is; anything else is read once, to disk."""
    origin = "the feeds given"
    survey = _FeedChecker(slots, options, origin)
    listed = isinstance(items, list | tuple)
    kept: list[Unread] | _Spool = [] if listed else _Spool()
    for number, item in enumerate(items):
        if isinstance(item, np.lib.npyio.NpzFile):
            item = NamedArrays(item)
        if (feed := survey.admit(item, f"feed {number}")) is not None:
            kept.append(feed)
        if survey.full:
            break
    if not survey.sizes:
        raise DataError(
            "the data gave no feeds. An iterator or reader can be used only once: make a new one."
        )

    def read(indices: Sequence[int]) -> Feeds:
        for index in indices:
            yield _load(slots, kept[index])

    def digest() -> bytes:
        hashed = hashlib.sha256()
        for index in probes(len(survey.sizes), 1):
            for arrays in kept[index].values():
                hashed.update(b"".join(bytes_of(array.load()) for array in arrays))
        return hashed.digest()

    whole = not survey.full or (isinstance(items, list | tuple) and len(items) == len(survey.sizes))
    available = survey.total if whole else None
    return Source(origin, np.array(survey.sizes), read, digest, available, tuple(survey.notes))


class _Spool:
    """Feeds kept on disk."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._records: list[tuple[int, dict[str, int]]] = []

    def append(self, feed: Unread) -> None:
        counts = {name: len(arrays) for name, arrays in feed.items()}
        self._records.append((self._scratch.size, counts))
        for arrays in feed.values():
            for array in arrays:
                content = io.BytesIO()
                np.save(content, storable(array.load()), allow_pickle=False)
                self._scratch.append(content.getbuffer())

    def __getitem__(self, index: int) -> Unread:
        offset, counts = self._records[index]
        with self._scratch.at(offset) as file:
            return {
                name: [LazyArray.held(np.load(file), name) for _ in range(count)]
                for name, count in counts.items()
            }
