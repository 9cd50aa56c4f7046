"""The result of `inspect`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qanalyze.errors import DataError
from qanalyze.results.base import Result
from qanalyze.results.figures import Figures
from qanalyze.results.ranges import RangeRow


@dataclass(frozen=True, kw_only=True)
class InspectedTensor(RangeRow, Figures):
    """One tensor that the node reads or writes: its float values' spread, and its error."""

    side: str
    """"input" or "output"."""
    format: str | None = None
    """That of the node's quantizer on it."""
    points: list[tuple[float, float]] = field(default_factory=list)
    """Some elements as (float, quantized): from all of the range, and the worst."""


@dataclass(frozen=True, kw_only=True, repr=False)
class InspectResult(Result):
    """One node. A result loaded from JSON has its figures and plots, but no arrays."""

    kind: str = "inspect"
    name: str
    op: str
    fused: list[str]
    tensor: str
    """The output that `reference` and `quantized` hold."""
    samples: int
    qsnr: float | None
    tensors: list[InspectedTensor]
    """The float inputs that vary with the data, then the output."""
    _arrays: Mapping[str, tuple[Any, Any]] | None = field(default=None, compare=False)
    _table = "tensors"

    def __getitem__(self, name: str) -> Any:
        """The row of a tensor. The node's own name gives its output's."""
        known = any(row.name == name for row in self.tensors)
        names_node = not known and name in (self.name, *self.fused)
        return super().__getitem__(self.tensor if names_node else name)

    def arrays(self, name: str | None = None) -> tuple[Any, Any]:
        """The float and the quantized values of a tensor, by default the output, padding included.

        Batches are joined along axis 0. If their shapes differ, each side is a list of arrays.
        """
        row = self[self.tensor if name is None else name]
        if self._arrays is None:
            raise DataError("this result holds figures, but no arrays. Run inspect again.")
        return self._arrays[row.name]

    @property
    def reference(self) -> Any:
        """The node's output in the float model."""
        return self.arrays()[0]

    @property
    def quantized(self) -> Any:
        """The node's output in the quantized model, as floats."""
        return self.arrays()[1]
