"""How many of a layer's integer sums overflow an accumulator."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.metrics.merging import Mergeable


def signed_bits(*arrays: Array) -> int:
    """The width of the narrowest signed register that holds all these integers."""
    ends = [int(end) for array in arrays if array.size for end in (array.min(), array.max())]
    return max(((~end if end < 0 else end).bit_length() + 1 for end in ends), default=1)


@dataclass(eq=False)
class AccumulatorSums(Mergeable):
    """For one product: "dot" is its sum alone, and "acc" that sum with the bias."""

    elements: int = 0
    dot: int = 0
    acc: int = 0
    needed: int = 0
    """The bits that every dot and every acc so far fit in."""
    worst: int = 0
    """The bits that they would fit in whatever the input."""
    problem: str | None = None
    """Why the node has no integer accumulator, if so."""
    merge_rules: ClassVar = {"needed": max, "worst": max}

    def add(self, dots: Array, accs: Array, bits: int) -> None:
        """Count the sums that do not fit `bits`."""
        self.elements += dots.size
        self.dot += self._beyond(dots, bits)
        self.acc += self._beyond(accs, bits)

    def _beyond(self, sums: Array, bits: int) -> int:
        needed = signed_bits(sums)
        self.needed = max(self.needed, needed)
        if needed <= bits:
            return 0
        limit = 1 << bits - 1  # a power of two, and so exact in every float type
        return int(np.count_nonzero((sums >= limit) | (sums < -limit)))
