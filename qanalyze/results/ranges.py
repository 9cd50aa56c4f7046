"""The result of `ranges`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from qanalyze.results.base import Result, Skipped

OUTLIER_SIGMAS = 6
TensorRole = Literal["input", "activation", "weight"]


@dataclass(frozen=True, kw_only=True)
class HistogramBins:
    """A histogram: bin i starts at `start + i * width`. Exact zeros are counted apart."""

    start: float
    width: float
    counts: list[int]
    zeros: int


@dataclass(frozen=True, kw_only=True)
class RangeRow:
    """One tensor, over all samples. Figures are None when it has no finite element."""

    name: str
    role: TensorRole
    node: str | None
    op: str | None
    """The node that makes an activation, or the first that reads a weight."""
    shape: list[int]
    """In the first batch."""
    elements: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    zeros: float | None = None
    """The share of exact zeros."""
    outliers: int | None = None
    """Elements over `OUTLIER_SIGMAS` standard deviations from the mean."""
    max_sigmas: float | None = None
    """How many standard deviations the farthest element lies from the mean."""
    int_bits: int | None = None
    chan_spread: float | None = None
    """The widest channel's largest magnitude over the median channel's."""
    quantized: bool = False
    """Whether the scheme's default placement quantizes it."""
    quant_min: float | None = None
    quant_max: float | None = None
    """What a quantizer of the scheme would cover, were one put on this tensor."""
    clipped: float | None = None
    """The share of elements outside that."""
    nonfinite: int = 0
    sentinels: int = 0
    masked: bool = False
    chan_axis: int | None = None
    chan_min: list[float | None] | None = None
    chan_max: list[float | None] | None = None
    histogram: HistogramBins | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class RangesResult(Result):
    """Activations and weights, each in graph order."""

    kind: str = "ranges"
    samples: int
    activations: list[RangeRow]
    weights: list[RangeRow]
    skipped: list[Skipped]

    def _rows(self) -> Sequence[RangeRow]:
        return [*self.activations, *self.weights]

    def __getitem__(self, name: str) -> Any:
        """The row of a tensor, or of a node's first output."""
        made = [row for row in self.activations if row.node == name]
        named = any(row.name == name for row in self._rows())
        return made[0] if made and not named else super().__getitem__(name)
