"""Data of any form, seen as one sequence of checked batches."""

import copy
import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from qanalyze.data.fit import conform
from qanalyze.data.health import DataChecker
from qanalyze.data.inputs import Input
from qanalyze.data.normalisation import Inferred
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

Feeds = Generator[Feed, None, None]


@dataclass(frozen=True)
class StreamStep:
    """A batch's place in a stream. Its feed has the state that the float model had there."""

    index: int
    next_token: int | None = None
    """For a decoder: the token that the next step starts with."""


@dataclass(frozen=True)
class Batch:
    """One run's worth of data."""

    feed: Feed
    """C-contiguous arrays of the model's types; None for an optional input that is left out."""
    positions: Array
    """The index of each sample among all those that --samples took. A subset keeps these
    indices."""
    step: StreamStep | None = None

    @property
    def size(self) -> int:
        """The number of samples in this feed. They lie along axis 0 when there are several."""
        return len(self.positions)

    @property
    def first(self) -> int:
        """The position of its first sample, which identifies the batch."""
        return int(self.positions[0])


@dataclass(frozen=True)
class OwnLabels:
    """The labels that a table or records hold beside their texts."""

    file: Path | None
    values: Array | None = None
    """One for each sample, before --samples draws any."""
    column: str = ""
    problem: str = ""
    """The reason why `values` is None."""
    is_guess: bool = False
    """Whether the column lacks a usual name for labels. It is then used only with `--labels`."""


@dataclass(frozen=True)
class Source:
    """What a reader knows of its data before any value is read."""

    description: str
    sizes: Array
    """The number of samples in each batch."""
    read: Callable[[Sequence[int]], Feeds]
    """Yields the feeds of the batches asked for, not yet checked."""
    digest: Callable[[], bytes]
    available: int | None = None
    """The number of samples before --samples caps them, where that is known."""
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    names: Sequence[str] | None = None
    """The file of each sample."""
    positions: Array | None = None
    """The index of each sample in the data before --samples. None stands for the first ones."""
    labels: Array | None = None
    classes: tuple[str, ...] | None = None
    random: bool = False
    stand_in: bool = False
    """Whether the samples are pictures or text that were generated to look like real ones."""
    steps: Sequence[StreamStep] | None = None
    """Each batch's place in its stream, if the data is streams. Each batch is then one sample."""
    states: tuple[str, ...] = ()
    """The inputs that carry a stream's state."""
    inferred: Inferred | None = None
    """The normalisation that was inferred from the model, for images that came without flags."""
    own_labels: OwnLabels | None = None
    """The labels that came with texts. Unlike class folders, they do not put samples in groups."""


class Dataset:
    """Batches for one model. Every pass gives the same ones, and holds only one at a time."""

    def __init__(self, source: Source, specs: Sequence[Input]) -> None:
        self.source = source
        self.inputs = tuple(specs)
        self._kept: Array | None = None
        self._whole: Self | None = None
        self._firsts = np.concatenate([[0], np.cumsum(source.sizes)])
        self._indices: Sequence[int] = range(len(source.sizes))
        self._checker = DataChecker(specs, len(source.sizes))
        self.random, self.steps, self.states = source.random, source.steps, source.states
        self.stand_in = source.stand_in
        self.description = source.description
        self.files = source.files
        self.labels = source.labels
        """From class folders: an index into `classes` for each sample of the whole source."""
        self.classes = source.classes
        self.original_positions: Array = (
            np.arange(self._firsts[-1]) if source.positions is None else source.positions
        )
        """For each index in `Batch.positions`, where that sample lay before --samples drew it."""
        self.available = source.available
        """The samples in the source before any cap. None when a cap cut an iterator short."""

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Batch]:
        with closing(self.source.read(self._indices)) as feeds:
            for index, raw in zip(self._indices, feeds, strict=True):
                first = int(self._firsts[index])
                place = f"sample {self.original_positions[first]} of {self.description}"
                origin = self.sample_name(first) or place
                feed: Feed = {s.name: conform(s, raw.get(s.name), origin) for s in self.inputs}
                if not self.random:
                    self._checker.observe(index, feed, origin)
                step = None if self.steps is None else self.steps[index]
                batch = Batch(feed, np.arange(first, self._firsts[index + 1]), step)
                yield batch if self._kept is None else self.part(batch, self._kept[batch.positions])

    def __repr__(self) -> str:
        return f"<Dataset {self.description}: {self.samples} samples in {len(self)} batches>"

    @property
    def sizes(self) -> Array:
        """The number of samples in each batch."""
        indices = np.asarray(self._indices, np.intp)
        if self._kept is None:
            return self.source.sizes[indices]
        return np.add.reduceat(self._kept, self._firsts[:-1], dtype=np.int64)[indices]

    @property
    def has_whole_batches(self) -> bool:
        """Whether no batch was cut down to some of its samples."""
        return bool(self.samples == self.source.sizes[np.asarray(self._indices, np.intp)].sum())

    @property
    def whole(self) -> Self:
        """The dataset that this is a part of, or else itself."""
        return self if self._whole is None else self._whole

    @property
    def sample_positions(self) -> Array:
        """Where its samples are in the whole source, ascending."""
        used = np.zeros(len(self.source.sizes), bool)
        used[np.asarray(self._indices, np.intp)] = True
        used = np.repeat(used, self.source.sizes)
        return np.flatnonzero(used if self._kept is None else used & self._kept)

    @property
    def stream_starts(self) -> list[int]:
        """The indices of the batches that do not continue an earlier one."""
        steps = self.steps
        return [at for at, i in enumerate(self._indices) if steps is None or not steps[i].index]

    def from_the_start(self) -> Self:
        """Extend the dataset with all the earlier steps of the streams that its batches are in."""
        if self.steps is None:
            return self
        needed: set[int] = set()
        for index in reversed(self._indices):
            if index not in needed:
                needed.update(range(index - self.steps[index].index, index + 1))
        return self if len(needed) <= len(self) else self.whole.select(np.array(sorted(needed)))

    @property
    def is_blank(self) -> bool:
        """Whether every value read so far is zero."""
        return self._checker.is_blank

    @property
    def samples(self) -> int:
        """The number of samples in one pass."""
        return int(self.sizes.sum())

    @property
    def source_samples(self) -> int:
        """The number of samples in the dataset that this is a subset of."""
        return int(self._firsts[-1])

    @property
    def is_drawn(self) -> bool:
        """Whether --samples took other samples than the first ones of the data."""
        return bool(self.original_positions[-1] >= self.source_samples)

    @property
    def notes(self) -> list[str]:
        """What the user should be told. Complete after one pass."""
        return [*self.source.notes, *self._checker.notes()]

    def subset(self, batch_indices: Sequence[int]) -> Self:
        """Some of the batches, in the order given. Ascending order is the fastest to read."""
        part = copy.copy(self)
        part._whole = self.whole
        part._indices = [self._indices[index] for index in batch_indices]
        return part

    def select(self, positions: Array) -> Self:
        """Some of its samples. A batch that holds others too is cut down to them."""
        kept = np.zeros(self.source_samples, bool)
        kept[positions] = True
        used = np.logical_or.reduceat(kept, self._firsts[:-1])
        part = copy.copy(self)
        part._whole = self.whole
        part._indices, part._kept = [index for index in self._indices if used[index]], kept
        return part

    def part(self, batch: Batch, rows: Array | slice) -> Batch:
        """Take some samples of a batch. An input without a batch axis is kept as it is."""
        picked = np.arange(batch.size)[rows]
        feed = dict(batch.feed)
        if len(picked) < batch.size:
            for spec in self.inputs:
                value, axis = feed[spec.name], spec.batch_axis
                shape = getattr(value, "shape", ())
                if axis is not None and shape[axis : axis + 1] == (batch.size,):
                    feed[spec.name] = value.take(picked, axis)
        return Batch(feed, batch.positions[picked], batch.step)

    def sample_name(self, index: int) -> str | None:
        """The path inside the data's folder of the sample with this index in `Batch.positions`.

        None if samples have no files of their own.
        """
        return None if self.source.names is None else self.source.names[index]

    def fingerprint(self) -> str:
        """Identify the source and its batching, from a bounded part of it. Subsets share it."""
        sizes = self.source.sizes.astype("<i8").tobytes()
        drawn = self.original_positions.astype("<i8").tobytes() if self.is_drawn else b""
        return hashlib.sha256(self.source.digest() + sizes + drawn).hexdigest()[:16]
