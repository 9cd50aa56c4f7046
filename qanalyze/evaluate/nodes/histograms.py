"""The histograms of a row in the report, taken in the run that gives the row its figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qanalyze.execute.frame import Frame
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.execute.program import Reference
from qanalyze.graph.masks import find_sentinels
from qanalyze.matching.candidate import Candidate
from qanalyze.metrics.figures import Array
from qanalyze.metrics.histogram import Histogram
from qanalyze.metrics.moments import coarse_bins
from qanalyze.metrics.sentinels import NO_SENTINELS, Sentinels
from qanalyze.results.ranges import HistogramBins
from qanalyze.results.stats import StatsResult

_STORED_BINS = 48
_COUNTED_BINS = 512
"""Far fewer than calibration needs, as every thread keeps a histogram of every quantized tensor."""


@dataclass(frozen=True, eq=False)
class _HistogramObserver(Observer[Histogram]):
    """Counts the values of a reference tensor, without its padding and a mask's sentinels."""

    tensor: str
    sentinels: Sentinels
    change: Callable[[Array], Array] = lambda values: values

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, self.tensor)]

    def start(self) -> Histogram:
        return Histogram(_COUNTED_BINS)

    def add(self, sums: Histogram, values: Sequence[Any], frame: Frame) -> None:
        if values[0].size:
            kept = frame.region(self.tensor, values[0].shape).select(self.change(values[0]))
            sums.add(kept[~self.sentinels.held(kept)] if self.sentinels else kept)


class RowHistograms:
    """Observes what each quantizer rounds, and the output of each quantized node."""

    def __init__(self, reference: Reference, candidate: Candidate) -> None:
        masks = find_sentinels(reference.model.graph)
        self._of_quantizers = {
            at: _HistogramObserver(q.tensor, masks.get(q.tensor, NO_SENTINELS), q.values)
            for at, q in enumerate(candidate.quantizers)
            if q.divisor is not None or q.read is not None
        }
        quantizers = candidate.quantizers
        names = [q.tensor for at, q in enumerate(quantizers) if at not in self._of_quantizers]
        for spec in candidate.rows:
            if spec.format and all(quantizers[at].tensor != spec.tensor for at in spec.quantizers):
                names.append(spec.tensor)
        self._of_tensors = {
            name: _HistogramObserver(name, masks.get(name, NO_SENTINELS)) for name in names
        }
        self.observers = [*self._of_tensors.values(), *self._of_quantizers.values()]

    def added_to(self, result: StatsResult, sums: Mapping[Observer[Any], Any]) -> StatsResult:
        """`result` with the histograms, given the sums of `observers`."""
        of_tensors = {name: _stored(sums[each]) for name, each in self._of_tensors.items()}
        of_quantizers = {at: _stored(sums[each]) for at, each in self._of_quantizers.items()}
        return replace(
            result,
            histograms={name: bins for name, bins in of_tensors.items() if bins is not None},
            histogram_samples=result.samples,
            quantizers=[
                replace(row, histogram=of_quantizers.get(at))
                for at, row in enumerate(result.quantizers)
            ],
        )


def _stored(histogram: Histogram) -> HistogramBins | None:
    if not histogram.total:
        return None
    start, width, counts = coarse_bins(histogram, _STORED_BINS)
    return HistogramBins(start=start, width=width, counts=counts, zeros=histogram.zeros)
