"""Data that comes one feed at a time: the files of a folder, or the items of an iterable."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from qanalyze.data.arrays import LazyArray, bytes_of, is_archive, open_arrays
from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.fit import UNNAMED, check_type, match_names, misfit, unused_notes
from qanalyze.data.folders import digest_files, inside, probes, short_name
from qanalyze.data.inputs import Input, leading, required
from qanalyze.data.options import DataOptions
from qanalyze.data.sampling import draw, draw_notes
from qanalyze.data.scratch import Scratch
from qanalyze.errors import DataError, OptionError
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

LazyFeed = dict[str, list[LazyArray]]
"""A feed whose values are not yet read. Each input is a list: a sequence, or just one tensor."""
_FEEDS_GIVEN = "the feeds given"
_FIRST = (
    "The data can only be read in order, so --samples took its first samples. If it is sorted, "
    "shuffle it or pass a list."
)


def file_arrays(path: Path) -> Mapping[str, LazyArray]:
    """The arrays of a .npz file, or a .npy file's one array without a name."""
    arrays = open_arrays(path)
    return arrays if is_archive(path) else {UNNAMED: arrays[path.stem]}


class _Checked(NamedTuple):
    feed: LazyFeed
    size: int
    notes: list[str]


class _FeedChecker:
    """Checks feeds one by one, and remembers what those that are used hold."""

    def __init__(self, specs: Sequence[Input], options: DataOptions, origin: str) -> None:
        if options.batch_size not in (None, 1):
            raise OptionError(
                f"--batch-size is {options.batch_size}, but each feed of {origin} runs as it is. "
                "Leave it out, or stack the samples in one array for each input."
            )
        self.specs, self.origin = specs, origin
        self.sizes: list[int] = []
        self.notes: dict[str, None] = {}
        self.given: set[str] = set()

    def check(self, item: Any, subject: str) -> _Checked:
        """Check a feed, which may or may not be used."""
        feed, notes = _check(self.specs, item, subject, self.origin)
        return _Checked(feed, _size(self.specs, feed, subject), notes)

    def use(self, checked: _Checked) -> LazyFeed:
        """Count a feed as the next batch."""
        self.sizes.append(checked.size)
        self.notes |= dict.fromkeys(checked.notes)
        self.given |= checked.feed.keys()
        return checked.feed

    def load(self, feed: LazyFeed) -> Feed:
        """A feed's values, with the default of any input that only other feeds give."""
        values: Feed = {}
        for spec in self.specs:
            if spec.name in feed:
                arrays = [array.load() for array in feed[spec.name]]
                values[spec.name] = arrays if spec.sequence else arrays[0]
            elif spec.default is not None and spec.name in self.given:
                values[spec.name] = spec.default.numpy()
        return values


def _check(
    specs: Sequence[Input], item: Any, subject: str, origin: str
) -> tuple[LazyFeed, list[str]]:
    if isinstance(item, tuple) and not all(np.isscalar(value) for value in item):
        needed = required(specs)
        if len(item) != len(needed):
            raise DataError(
                f"{subject} is a tuple of {len(item)} values, but the model has {len(needed)} "
                "inputs. Yield a dict from input names to arrays, without the labels."
            )
        item = {spec.name: value for spec, value in zip(needed, item, strict=True)}
    values = item if isinstance(item, Mapping) else {UNNAMED: item}
    keys = match_names(specs, values, subject)
    feed: LazyFeed = {}
    notes = unused_notes(values, keys.values(), origin)
    for spec in (spec for spec in specs if spec.name in keys):
        if (spec.optional or spec.default is not None) and values[keys[spec.name]] is None:
            continue
        value, about = values[keys[spec.name]], f"the value of {spec.name!r} in {subject}"
        if spec.sequence and not isinstance(value, list | tuple):
            stack = LazyArray.held(value, about).load()
            value = list(stack) if stack.ndim and spec.fits(stack.shape[1:]) else [stack]
        feed[spec.name] = [LazyArray.held(v, about) for v in (value if spec.sequence else [value])]
        for array in feed[spec.name]:
            if spec.completed(array.shape) is None:
                raise misfit(spec, array.dtype, array.shape, subject)
            notes += check_type(spec, array.dtype, array.shape, subject)
    return feed, notes


def _size(specs: Sequence[Input], feed: LazyFeed, subject: str) -> int:
    shapes = [
        spec.completed(feed[spec.name][0].shape) for spec in leading(specs) if spec.name in feed
    ]
    sizes = {shape[0] for shape in shapes if shape}
    if sizes == {0}:
        raise DataError(f"{subject} holds no samples. Remove it.")
    return sizes.pop() if len(sizes) == 1 else 1


@dataclass(frozen=True)
class _DrawnFeeds:
    """The feeds that `--samples` takes from a known number of them."""

    indices: list[int]
    positions: Array
    """The positions of their samples, among the samples of all the feeds."""
    available: int
    notes: list[str]


def _draw_feeds(
    count: int, size_of: Callable[[int], int], options: DataOptions, origin: str
) -> _DrawnFeeds:
    """Draw whole feeds, with as many samples as fit under the cap, and at least one feed.

    If each feed drawn is one sample, the others are taken to be so too, and are never opened.
    """
    cap, size_of = options.samples, cache(size_of)
    indices = draw(count, cap or count, options)
    sizes = np.ones(count, np.int64)
    if any(size_of(index) > 1 for index in indices):
        sizes = np.array([size_of(index) for index in range(count)])
    available = int(sizes.sum())
    if cap is not None and cap < available:
        if options.keep_first:
            wanted = int((np.cumsum(sizes) <= cap).sum())
        else:
            wanted = cap * count // available
        while sizes[indices := draw(count, max(wanted, 1), options)].sum() > cap and wanted > 1:
            wanted -= 1
    positions = np.flatnonzero(np.repeat(np.isin(np.arange(count), indices), sizes))
    notes = draw_notes(len(positions), available, origin, options)
    if cap is not None and cap < available:
        notes += _whole_feed_notes(len(positions), cap)
    return _DrawnFeeds(indices, positions, available, notes)


def _whole_feed_notes(used: int, cap: int) -> list[str]:
    return [] if used == cap else [f"Feeds run whole, so {used} samples were used, not {cap}."]


def folder_source(
    folder: Path,
    entries: Sequence[Path],
    fetch: Callable[[Path], Mapping[str, Any]],
    specs: Sequence[Input],
    options: DataOptions,
) -> Source:
    """One feed from each entry of a folder."""
    origin = short_name(folder)
    checker = _FeedChecker(specs, options, origin)

    def name_of(index: int) -> str:
        return inside(folder, entries[index]) if entries[index] != folder else origin

    def checked(index: int) -> _Checked:
        return checker.check(fetch(entries[index]), name_of(index))

    drawn = _draw_feeds(len(entries), lambda index: checked(index).size, options, origin)
    names: list[str] = []
    for index in drawn.indices:
        checker.use(checked(index))
        name, size = name_of(index), checker.sizes[-1]
        names += [name] if size == 1 else [f"{name}[{row}]" for row in range(size)]

    def read(indices: Sequence[int]) -> Feeds:
        return (checker.load(checked(drawn.indices[index]).feed) for index in indices)

    def digest() -> bytes:
        return digest_files([entries[index] for index in drawn.indices])

    notes = (*checker.notes, *drawn.notes)
    source = Source(origin, np.array(checker.sizes), read, digest, drawn.available, notes)
    return replace(source, names=names, positions=drawn.positions)


def reader_items(reader: Any) -> Iterator[Any]:
    """The feeds of an onnxruntime CalibrationDataReader, from its start if it can rewind."""
    if callable(getattr(reader, "rewind", None)):
        reader.rewind()
    while (item := reader.get_next()) is not None:
        yield item


def indexed_source(items: Any, specs: Sequence[Input], options: DataOptions) -> Source:
    """One feed from each item of something with a length and indices, such as a list.

    A list stays where it is. The items of anything else are copied to disk.
    """
    checker = _FeedChecker(specs, options, _FEEDS_GIVEN)

    def checked(index: int) -> _Checked:
        return checker.check(items[index], f"feed {index}")

    drawn = _draw_feeds(len(items), lambda index: checked(index).size, options, _FEEDS_GIVEN)
    kept: list[LazyFeed] | FeedFile = [] if isinstance(items, list | tuple) else FeedFile()
    for index in drawn.indices:
        kept.append(checker.use(checked(index)))
    source = _kept_source(kept, checker, drawn.notes)
    return replace(source, available=drawn.available, positions=drawn.positions)


def iterable_source(items: Iterable[Any], specs: Sequence[Input], options: DataOptions) -> Source:
    """One feed from each item, read once, to disk. `--samples` can only take the first ones."""
    checker, kept = _FeedChecker(specs, options, _FEEDS_GIVEN), FeedFile()
    cap, total = options.samples, 0
    for number, item in enumerate(items):
        checked = checker.check(item, f"feed {number}")
        total += checked.size
        if cap is None or total <= cap or number == 0:
            kept.append(checker.use(checked))
        if cap is not None and total >= cap:
            notes = _whole_feed_notes(sum(checker.sizes), cap)
            return _kept_source(kept, checker, notes if options.keep_first else [_FIRST, *notes])
    return replace(_kept_source(kept, checker, []), available=total)


def _kept_source(
    kept: "list[LazyFeed] | FeedFile", checker: _FeedChecker, notes: Sequence[str]
) -> Source:
    if not checker.sizes:
        raise DataError(
            "the data gave no feeds. An iterator or reader can be used only once: make a new one."
        )

    def read(indices: Sequence[int]) -> Feeds:
        return (checker.load(kept[index]) for index in indices)

    def digest() -> bytes:
        hashed = hashlib.sha256()
        for index in probes(len(checker.sizes), 1):
            for arrays in kept[index].values():
                hashed.update(b"".join(bytes_of(array.load()) for array in arrays))
        return hashed.digest()

    return Source(
        _FEEDS_GIVEN, np.array(checker.sizes), read, digest, notes=(*checker.notes, *notes)
    )


class FeedFile:
    """Feeds kept on disk. They are pickled, which is safe as no other process has the file."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._places: list[tuple[int, int]] = []

    def append(self, feed: Feed) -> None:
        content = pickle.dumps(feed, pickle.HIGHEST_PROTOCOL)
        self._places.append((self._scratch.append(content), len(content)))

    def read(self, indices: Sequence[int]) -> Feeds:
        return (self[index] for index in indices)

    def __getitem__(self, index: int) -> Feed:
        return cast(Feed, pickle.loads(self._scratch.read(*self._places[index])))
