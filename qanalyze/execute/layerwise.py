"""Gathering statistics a few layers at a time, for those that would not all fit in memory.

Every batch advances through some layers, and then waits. Their statistics are used and dropped,
and the batches go on. So the model runs only once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from qanalyze.data import Dataset
from qanalyze.data.split import thinned
from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import Observer
from qanalyze.execute.program import Reference
from qanalyze.execute.schedule import Schedule
from qanalyze.parallel import in_parallel

_WAITING_BYTES, _LEAST_BATCHES = 1 << 26, 4
"""The memory for the activations of all waiting batches, and the fewest batches to use."""
_LOOK_AHEAD = 8
"""Of this many next stages, the batches wait after the one whose activations are smallest."""


def by_layer(
    reference: Reference,
    data: Dataset,
    frames: Callable[[Dataset], Iterator[Frame]],
    groups: Sequence[Sequence[Observer[Any]]],
    check: Callable[[], None],
) -> Iterator[None]:
    """Run the data for one group of observers after another, and yield after each group.

    With several groups, the batches wait in memory between them, so the data is thinned to what
    fits. The observers keep their own sums, and see the batches in order. `check` is called after
    each batch, and may raise to stop the work.
    """
    observers = [observer for group in groups for observer in group]
    schedule = Schedule(reference, [s.keys for s in observers], {})
    positions = iter(range(len(observers)))
    stops = [max(map(schedule.due, islice(positions, len(group))), default=0) for group in groups]
    waiting: list[_Run] = []
    if len(groups) > 1:
        first = _Run(schedule, next(frames(data)))
        sizes = [0, *map(first.waiting_bytes, first.stages)]
        ahead = (range(stop, min(stop + _LOOK_AHEAD, len(sizes))) for stop in stops)
        stops = [min(stages, key=sizes.__getitem__) for stages in ahead]
        most = _WAITING_BYTES // max(*(sizes[stop] for stop in stops), 1)
        data = thinned(data, max(most, _LEAST_BATCHES))
        waiting = [_Run(schedule, frame) for frame in frames(data)]
    for stop in stops:
        runs = waiting or (_Run(schedule, frame) for frame in frames(data))
        advance = partial(_Run.advance, stop=stop)
        for frame, seen in in_parallel(advance, runs, schedule.workers, room=lambda: 2):
            check()
            for at, values in seen:
                observers[at].add(observers[at].start(), values, frame)
        yield


class _Run:
    """One batch, which can be advanced through the stages of a schedule and paused."""

    def __init__(self, schedule: Schedule, frame: Frame) -> None:
        self.frame, self._done = frame, 0
        self._seen: list[tuple[int, Sequence[Any]]] = []
        self.stages = schedule.stages(frame, lambda at, values, _: self._seen.append((at, values)))

    def advance(self, worker: int, stop: int) -> tuple[Frame, list[tuple[int, Sequence[Any]]]]:
        for _ in islice(self.stages, max(stop - self._done, 0)):
            self._done += 1
        seen, self._seen = self._seen, []
        return self.frame, seen

    def waiting_bytes(self, values: Mapping[str, Any]) -> int:
        self._seen.clear()
        computed = (x for name, x in values.items() if name in self.frame.layouts)
        return sum(getattr(x, "nbytes", 0) for x in computed)
