"""All the running sums of one measurement. Those of several shards add up exactly."""

from __future__ import annotations

from dataclasses import dataclass, field

from qanalyze.evaluate.evaluation import OutputSums
from qanalyze.metrics.accumulator import AccumulatorSums
from qanalyze.metrics.sums import ErrorSums
from qanalyze.quant.losses import Losses


@dataclass(eq=False)
class Totals:
    """Each list is in the order of the result's rows of that kind."""

    samples: int
    outputs: list[OutputSums]
    nodes: list[ErrorSums]
    local: list[ErrorSums | None]
    """None where the local path did not run."""
    quantizers: list[Losses]
    accumulators: list[AccumulatorSums | None] = field(default_factory=list)
    """Empty without `--acc-bits`. None for a node that is not a product."""

    def merge(self, other: Totals) -> None:
        """Add the sums of other samples."""
        self.samples += other.samples
        for key in ("outputs", "nodes", "local", "quantizers", "accumulators"):
            for own, its in zip(getattr(self, key), getattr(other, key), strict=True):
                if own is not None and its is not None:
                    own.merge(its)
