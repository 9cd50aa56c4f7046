"""The paired executor: it runs several graphs side by side, and shows each tensor to observers.

A tensor is dropped as soon as nothing needs it, so memory does not grow with the samples.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from qanalyze.data import Batch
from qanalyze.errors import DataError
from qanalyze.execute.frame import Frame, Padding, linked_frames
from qanalyze.execute.layout import Layout
from qanalyze.execute.observer import REFERENCE, Key, Observer, PairedGraph
from qanalyze.execute.padding import (
    can_ignore_padding,
    real_checksums,
    treats_tokens_alike,
    trimmed,
    trimmed_length,
)
from qanalyze.execute.program import Reference
from qanalyze.execute.schedule import Schedule, Visitor
from qanalyze.graph.operators import multiplies
from qanalyze.graph.traverse import ancestors, name_of, reads, values_by_name
from qanalyze.graph.weights import is_large
from qanalyze.parallel import in_parallel


@dataclass(frozen=True)
class _Trimming:
    """How batches of one shape may run without their trailing padding, as a check has found."""

    signature: Hashable
    layouts: Mapping[str, Layout]
    """The layouts of the tensors at their full length."""
    apart: Sequence[int]
    """The observers whose tensors change when padding is cut. `schedule` computes those in full."""
    schedule: Schedule | None


class PairedExecutor:
    """Streams batches through the reference and any other graphs."""

    def __init__(
        self,
        reference: Reference,
        observers: Sequence[Observer[Any]],
        graphs: Mapping[str, PairedGraph] | None = None,
        padding: Padding | None = None,
    ) -> None:
        self._reference, self._observers = reference, observers
        self._graphs, self._padding = graphs or {}, padding
        self._schedule = Schedule(reference, [o.keys for o in observers], self._graphs)
        self._trimming: _Trimming | None = None
        models = [reference.model, *(graph.model for graph in self._graphs.values())]
        self._may_trim = (
            padding is not None
            and not self._schedule.enters_bodies
            and not any(observer.needs_padding for observer in observers)
            and all(map(can_ignore_padding, models))
        )

    def run(self, batches: Iterable[Batch]) -> dict[Observer[Any], Any]:
        """Run the batches, and return the sums of each observer."""
        in_order = any(observer.in_order for observer in self._observers)
        workers = 1 if in_order else self._schedule.workers
        by_worker: dict[int, list[Any]] = {}

        def visitor(worker: int) -> Visitor:
            if worker not in by_worker:
                by_worker[worker] = [observer.start() for observer in self._observers]
            sums = by_worker[worker]
            return lambda at, values, frame: self._observers[at].add(sums[at], values, frame)

        def pending() -> Iterator[Frame]:
            for frame in linked_frames(batches, self._padding):
                if (
                    self._may_trim
                    and frame.batch.step is None
                    and trimmed_length(frame) is not None
                ):
                    self._may_trim = False
                    self._trimming = self._check_trimming(frame, visitor(-1 if workers > 1 else 0))
                else:
                    yield frame

        done = in_parallel(
            lambda frame, worker: self._run(frame, visitor(worker)),
            pending(),
            workers,
            room=self._schedule.room,
            cost=self._tokens,
            follows=lambda frame: frame.follows,
        )
        deque(done, maxlen=0)
        visitor(0)
        first, *others = (by_worker[worker] for worker in sorted(by_worker))
        for sums in others:
            for total, part in zip(first, sums, strict=True):
                total.merge(part)
        return dict(zip(self._observers, first, strict=True))

    def _length(self, frame: Frame) -> int | None:
        checked = self._trimming is not None and self._trimming.signature == frame.signature
        return trimmed_length(frame) if checked else None

    def _tokens(self, frame: Frame) -> int:
        return 1 if frame.real is None else self._length(frame) or frame.real.shape[1]

    def _run(self, frame: Frame, visit: Visitor) -> None:
        trimming, length = self._trimming, self._length(frame)
        if trimming is None or length is None:
            self._schedule.run(frame, visit)
            return
        apart = trimming.apart
        self._schedule.run(
            Frame(trimmed(frame, length), self._padding, trimming.layouts),
            lambda at, values, short: None if at in apart else visit(at, values, short),
        )
        if trimming.schedule is not None:
            trimming.schedule.run(frame, lambda at, values, _: visit(apart[at], values, frame))

    def _check_trimming(self, frame: Frame, visit: Visitor) -> _Trimming | None:
        """Run one batch for the observers, and again without its padding to compare the two."""
        whole: dict[int, Any] = {}
        short: dict[int, Any] = {}

        def checksums(found: dict[int, Any], at: int, values: Sequence[Any], of: Frame) -> None:
            found[at] = real_checksums(self._observers[at].keys, values, of)

        def observe(at: int, values: Sequence[Any], of: Frame) -> None:
            checksums(whole, at, values, of)
            visit(at, values, of)

        def run_trimmed() -> None:
            with suppress(DataError):  # the model needs its full length
                batch = trimmed(frame, trimmed_length(frame))
                self._schedule.run(Frame(batch, self._padding), partial(checksums, short))

        jobs: list[Callable[[], None]] = [partial(self._schedule.run, frame, observe), run_trimmed]
        side_by_side = 1 if is_large(self._reference.model) else min(self._schedule.workers, 2)
        deque(in_parallel(lambda job, _: job(), jobs, side_by_side), maxlen=0)
        if len(short) < len(whole) or not treats_tokens_alike(self._reference.nodes, frame):
            return None
        apart = [at for at in whole if whole[at] is None or whole[at] != short[at]]
        schedule = self._untrimmed([self._observers[at].keys for at in apart]) if apart else None
        if apart and schedule is None:
            return None
        same = (key for at in whole.keys() - apart for key in self._observers[at].keys)
        self._reference.trimmable[frame.signature] |= {n for graph, n in same if graph == REFERENCE}
        return _Trimming(frame.signature, frame.layouts, apart, schedule)

    def _untrimmed(self, groups: Sequence[Sequence[Key]]) -> Schedule | None:
        """A schedule that computes at full length the tensors that trimming changes.

        Position embeddings are such tensors. This is None if computing them needs a MatMul, a Conv
        or a whole model, as trimming would then save nothing.
        """
        keys = [key for keys in groups for key in keys]
        wanted = [name for graph, name in keys if graph == REFERENCE]
        for name in {graph for graph, _ in keys} - {REFERENCE}:
            graph = self._graphs[name]
            values = values_by_name(graph.model.graph)
            nodes = ancestors(values[value] for owner, value in keys if owner == name)
            if graph.whole or any(map(multiplies, nodes)):
                return None
            read = {name_of(value) for node in nodes for value in reads(node)}
            wanted += [source for value, source in graph.borrowed.items() if value in read]
        reference = self._reference
        if any(map(multiplies, ancestors(reference.values[name] for name in wanted))):
            return None
        return Schedule(Reference(reference.model, reference.runtime, wanted), groups, self._graphs)


def without_padding(reference: Reference, frame: Frame, names: Iterable[str]) -> Frame:
    """Cut a frame's trailing padding, if an earlier run has shown that `names` do not need it."""
    same = reference.trimmable.get(frame.signature)
    if not same or not same.issuperset(names) or frame.batch.step is not None:
        return frame
    return Frame(trimmed(frame, trimmed_length(frame)), frame.padding)


def collect(
    reference: Reference,
    keys: Sequence[Key],
    batches: Iterable[Batch],
    graphs: Mapping[str, PairedGraph] | None = None,
    padding: Padding | None = None,
    *,
    ahead: bool = False,
    trim: bool = False,
) -> Iterator[tuple[dict[Key, Any], Frame]]:
    """For each batch in order, the values of `keys`, with their padding, and the frame.

    With `ahead`, later batches run while the caller works on this one. With `trim`, the
    values may lack their trailing padding.
    """
    schedule = Schedule(reference, [[key] for key in keys], graphs or {})

    def fetch(frame: Frame, worker: int) -> tuple[dict[Key, Any], Frame]:
        found: dict[Key, Any] = {}
        frame = without_padding(reference, frame, (name for _, name in keys)) if trim else frame
        schedule.run(frame, lambda at, values, _: found.update({keys[at]: values[0]}))
        return found, frame

    return in_parallel(
        fetch,
        linked_frames(batches, padding),
        schedule.workers if ahead else 1,
        room=schedule.room,
        follows=lambda frame: frame.follows,
    )


def frames(
    reference: Reference, batches: Iterable[Batch], padding: Padding | None, *, ahead: bool = False
) -> Iterator[Frame]:
    """Run each batch, and yield its frame, which then has the layout of every tensor.

    `ahead` is as for `collect`.
    """
    last = [(REFERENCE, name) for name in sorted(reference.stage, key=reference.stage.__getitem__)]
    done = collect(reference, last[-1:], batches, padding=padding, ahead=ahead)
    return (frame for _, frame in done)
