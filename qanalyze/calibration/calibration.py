"""The calibration pass: callers declare statistics, and one pass gathers them all."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from qanalyze.data import Batch
from qanalyze.execute.frame import Frame, Padding
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.execute.paired import PairedExecutor
from qanalyze.execute.program import Reference
from qanalyze.metrics.region import Region
from qanalyze.progress import track

S = TypeVar("S")


@dataclass(frozen=True)
class Statistic(Observer[S]):
    """Something to gather about one tensor of the float model. Equal ones are gathered once."""

    tensor: str

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, self.tensor)]

    def add(self, sums: S, values: Sequence[Any], frame: Frame) -> None:
        self.update(sums, values, frame.region(self.tensor, getattr(values[0], "shape", ())), frame)

    @abstractmethod
    def update(self, sums: S, values: Sequence[Any], region: Region, frame: Frame) -> None:
        """Add one batch. `region` tells the tensor's padding."""


class UniqueStatistic(Statistic[S]):
    """A statistic that holds state. It equals no other one, and so is gathered anew each time."""

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


class Calibration:
    """The statistics of one model on one set of batches."""

    def __init__(
        self, reference: Reference, batches: Iterable[Batch], padding: Padding | None
    ) -> None:
        self._reference, self._batches, self._padding = reference, batches, padding
        self.known: dict[Statistic[Any], Any] = {}

    def gather(
        self,
        statistics: Iterable[Statistic[Any]],
        label: str = "Calibrating",
        check: Callable[[], None] = lambda: None,
    ) -> dict[Statistic[Any], Any]:
        """Return each statistic's sums, running one pass if any is new.

        `check` may raise to stop.
        """
        wanted = dict.fromkeys(statistics)
        # All statistics of a tensor must come from one run, as adopted ones differ by float
        # rounding.
        lacking = {s.tensor for s in wanted if s not in self.known}
        found: dict[Any, Any] = {s: self.known[s] for s in wanted if s.tensor not in lacking}
        if new := [statistic for statistic in wanted if statistic not in found]:
            executor = PairedExecutor(self._reference, new, padding=self._padding)
            found |= executor.run(self._checked(check, label))
            self.known |= {s: found[s] for s in new if not isinstance(s, UniqueStatistic)}
        return found

    def adopt(self, known: Mapping[Statistic[Any], Any]) -> None:
        """Reuse the statistics of a model whose tensors of the same names are equal to ours."""
        self.known = {**known, **self.known}

    def join(self, parts: Sequence[Self], statistics: Iterable[Statistic[Any]]) -> None:
        """Merge these statistics from `parts`, whose batches together are this calibration's."""
        for statistic in statistics:
            self.known[statistic] = total = statistic.start()
            for part in parts:
                total.merge(part.known[statistic])

    def _checked(self, check: Callable[[], None], label: str) -> Iterator[Batch]:
        for batch in track(self._batches, label):
            check()
            yield batch
