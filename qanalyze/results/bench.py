"""The result of `bench`."""

from dataclasses import dataclass

from qanalyze.results.base import Result

NOT_QUANTIZED = "it is not quantized"
FLOAT_ACTIVATIONS = "it multiplies two float activations"
DECODED_AT_LOAD = "only its weight is quantized, and it is decoded at load"
"""The reasons for which a node runs just as it does in the float model."""


@dataclass(frozen=True, kw_only=True)
class FloatNode:
    """A product, convolution or recurrent node that does not run in integers."""

    name: str
    op: str
    share: float | None
    """Of the model's multiply-accumulates."""
    reason: str


@dataclass(frozen=True, kw_only=True)
class BenchRow:
    """One model."""

    name: str
    ms: float | None = None
    """The median time of a run. None for a target whose runtime cannot be timed here."""
    ms_low: float | None = None
    ms_high: float | None = None
    """The quartiles."""
    runs: int = 0
    speedup: float | None = None
    """The first model's time over this one's."""
    bytes: int
    integer_share: float | None
    """Of the multiply-accumulates, those that run in integer kernels. None if there are none."""
    float_nodes: list[FloatNode]
    """Most work first."""


@dataclass(frozen=True, kw_only=True, repr=False)
class BenchResult(Result):
    """How fast models run in plain onnxruntime."""

    kind: str = "bench"
    models: list[BenchRow]
    """In the order given."""
    _table = "models"
