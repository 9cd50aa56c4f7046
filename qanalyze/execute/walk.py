"""The paired executor: graphs advance side by side, and observers see each tensor once.

The reference runs in short segments. After each, every other path runs just the nodes that the
taps now due need; the observers read the taps; and values that nothing later reads are dropped.
Memory follows the live tensors, never the number of samples.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import onnx_ir as ir

from qanalyze.data import Batch
from qanalyze.execute.frame import Frame
from qanalyze.execute.layout import Layout
from qanalyze.execute.program import Program, Reference
from qanalyze.execute.segment import Segment
from qanalyze.graph.traverse import name_of, reads, writes
from qanalyze.progress import track

REFERENCE = "reference"
Key = tuple[str, str]
"""A path's name and the name of a value in it."""

_PARALLEL_BYTES = 1 << 30
"""Batches run side by side only as far as their live tensors fit in this."""
_MOST_LAYOUTS = 16


@dataclass(frozen=True)
class Path:
    """A graph that runs beside the reference, on the same inputs."""

    model: ir.Model
    borrowed: Mapping[str, str] = field(default_factory=dict)
    """Further inputs of the graph, each with the reference value that feeds it."""
    whole: bool = False
    """Run it in one session with nothing else tapped, as its user would."""
    optimized: bool = False
    """With `whole`: use onnxruntime's default optimisations."""


class Observer(Protocol):
    """Reads tensors as they pass, and keeps only sums."""

    @property
    def taps(self) -> Sequence[Sequence[Key]]:
        """The groups of values that it wants to see together."""

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        """Take the values of `taps[tap]` for one batch, without changing them."""

    def fork(self) -> Self:
        """An empty twin for another thread. Not called in a serial walk."""

    def merge(self, other: Self) -> None:
        """Add what a twin has seen. Not called in a serial walk."""


@dataclass
class _Stage:
    segments: list[tuple[str, Segment]] = field(default_factory=list)
    taps: list[tuple[int, int, Sequence[Key]]] = field(default_factory=list)
    drops: list[Key] = field(default_factory=list)


class Walk:
    """The sessions and the schedule for some observers. It can run on any batches, repeatedly."""

    def __init__(
        self,
        reference: Reference,
        observers: Sequence[Observer],
        paths: Mapping[str, Path] | None = None,
        mask: str | None = None,
    ) -> None:
        self._reference = reference
        self._observers = observers
        self._paths = dict(paths or {})
        self._mask = mask
        self._layouts: dict[tuple[Any, ...], dict[str, Layout]] = {}
        self._constants = {REFERENCE: dict(reference.constants)}
        self._stages = [_Stage() for _ in range(len(reference.segments) + 1)]
        for stage, segment in zip(self._stages, reference.segments, strict=False):
            stage.segments.append((REFERENCE, segment))
        self._place_taps()
        while self._stages and not self._stages[-1].taps:
            self._stages.pop()
        for name, path in self._paths.items():
            self._place_segments(name, path)
        self._add_initializers()
        self._place_drops()
        self._random = [s for stage in self._stages for _, s in stage.segments if s.random]

    def _place_taps(self) -> None:
        """A tap is due once the reference has computed all that it reads or borrows."""
        due = {name: self._borrowing(path) for name, path in self._paths.items()}
        due[REFERENCE] = self._reference.stage
        for position, observer in enumerate(self._observers):
            for index, keys in enumerate(observer.taps):
                stage = max(due[path].get(name, 0) for path, name in keys)
                self._stages[stage].taps.append((position, index, keys))

    def _borrowing(self, path: Path) -> dict[str, int]:
        """The earliest stage of each value of a path."""
        reference = self._reference.stage
        due = {name: reference.get(source, 0) for name, source in path.borrowed.items()}
        for node in path.model.graph if due else ():
            stage = max((due.get(name_of(value), 0) for value in reads(node)), default=0)
            due.update((name_of(value), stage) for value in writes(node))
        return due

    def _place_segments(self, name: str, path: Path) -> None:
        wanted = [
            [value for _, _, keys in stage.taps for owner, value in keys if owner == name]
            for stage in self._stages
        ]
        tapped = dict.fromkeys(value for values in wanted for value in values)
        self._constants[name] = {}
        if not tapped:
            return
        runtime = self._reference.runtime
        if path.whole:
            first = next(
                stage for stage, values in zip(self._stages, wanted, strict=True) if values
            )
            whole = Segment.of_model(path.model, runtime, tapped, optimized=path.optimized)
            first.segments.append((name, whole))
            return
        program = Program(path.model, runtime)
        program.types.update(
            {own: self._reference.types[its] for own, its in path.borrowed.items()}
        )
        program.fold(tapped)
        self._constants[name] = program.constants
        for stage, values in zip(self._stages, wanted, strict=True):
            stage.segments += [(name, segment) for segment in program.reach(values, tapped)]

    def _add_initializers(self) -> None:
        """A tap may name a stored tensor, as when a model returns one."""
        models = {name: path.model for name, path in self._paths.items()}
        models[REFERENCE] = self._reference.model
        for path, name in (key for s in self._stages for _, _, keys in s.taps for key in keys):
            value = models[path].graph.initializers.get(name)
            if value is not None and value.const_value is not None:
                self._constants[path][name] = value.const_value.numpy()

    def _place_drops(self) -> None:
        last: dict[Key, _Stage] = {}
        for stage in self._stages:
            for path, segment in stage.segments:
                last.update({(path, name): stage for name in (*segment.inputs, *segment.outputs)})
                if path != REFERENCE:
                    borrowed = self._paths[path].borrowed
                    sources = [borrowed[name] for name in segment.inputs if name in borrowed]
                    last.update({(REFERENCE, name): stage for name in sources})
            last.update({key: stage for _, _, keys in stage.taps for key in keys})
        for key, stage in last.items():
            stage.drops.append(key)

    def rewind(self) -> None:
        """Start the draws of random operators again, so that all paths see the same ones."""
        for segment in self._random:
            segment.rewind()

    def step(self, batch: Batch, observers: Sequence[Observer] | None = None) -> int:
        """Walk one batch. Returns the most bytes that one stage gave."""
        observers = observers or self._observers
        signature = Frame.signature(batch)
        frame = Frame(batch, self._mask, self._layouts.get(signature))
        live = {path: {**fixed, **batch.feed} for path, fixed in self._constants.items()}
        reference = live[REFERENCE]
        most = 0
        for stage in self._stages:
            size = 0
            for path, segment in stage.segments:
                values = live[path]
                if path != REFERENCE and (borrowed := self._paths[path].borrowed):
                    values.update(
                        {n: reference[borrowed[n]] for n in segment.inputs if n in borrowed}
                    )
                made = segment.run(values)
                values.update(made)
                size += sum(getattr(value, "nbytes", 0) for value in made.values())
                if path == REFERENCE:
                    frame.advance(segment.nodes, made)
                del made
            most = max(most, size)
            for position, index, keys in stage.taps:
                observers[position].observe(index, [live[p].get(n) for p, n in keys], frame)
            for path, name in stage.drops:
                live[path].pop(name, None)
        if len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[signature] = frame.layouts
        return most

    def run(self, batches: Iterable[Batch], label: str, *, serial: bool = False) -> None:
        """Walk every batch. With `serial`, the observers see them in order, on this thread."""
        self.rewind()
        pending = track(batches, label)
        first = next(pending, None)
        size = 0 if first is None else self.step(first)
        workers = min(self._reference.runtime.workers, _PARALLEL_BYTES // max(size, 1))
        if serial or workers < 2 or self._random:
            for batch in pending:
                self.step(batch)
        else:
            self._run_parallel(pending, workers)

    def _run_parallel(self, batches: Iterator[Batch], workers: int) -> None:
        # Each worker takes every n-th batch, so that sums repeat exactly from run to run.
        twins = [[observer.fork() for observer in self._observers] for _ in range(workers)]
        running: deque[Future[int]] = deque()
        with ExitStack() as stack:
            pools = [ThreadPoolExecutor(1) for _ in range(workers)]
            for pool in pools:
                stack.callback(pool.shutdown, cancel_futures=True)
            for index, batch in enumerate(batches):
                turn = index % workers
                running.append(pools[turn].submit(self.step, batch, twins[turn]))
                if len(running) > 2 * workers:
                    running.popleft().result()
            for future in running:
                future.result()
        for twin in twins:
            for observer, other in zip(self._observers, twin, strict=True):
                observer.merge(other)
