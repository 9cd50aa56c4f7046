"""The result of `tune`."""

from dataclasses import dataclass, field
from typing import Literal

from qanalyze.files import PathLike
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.base import ModelResult
from qanalyze.results.figures import OutputRow
from qanalyze.results.steps import Action, Change, StepRow
from qanalyze.results.verdict import Verdict, unfit_to_ship

Stop = Literal["time limit", "interrupted"]


@dataclass(frozen=True, kw_only=True)
class Quality:
    """A model's figures on one part of the data. QSNR and cosine are the worst output's."""

    samples: int
    output_qsnr: float | None
    cos: float | None
    qsnr_optimized: float | None = None
    cos_optimized: float | None = None
    """With onnxruntime's default optimisations, as is `qsnr_optimized`."""
    drop: float | None = None
    """Of the metric, under `--max-drop`."""
    worst_qsnr: float | None = None
    """Of the outputs and the tensors that decide the answers. A target in dB is for this."""


@dataclass(frozen=True, kw_only=True)
class TuneTrial:
    """One model that the search measured."""

    action: Action
    output_qsnr: float | None
    cost: float
    """As a share of the float model's."""
    weight_bytes: int
    met: bool
    """Whether it met the target on the search samples."""


@dataclass(frozen=True, kw_only=True)
class TradeOff:
    """One model that was built whole and timed."""

    qsnr: float | None
    """On the search samples: the figure that a target in dB is for."""
    bytes: int
    speedup: float
    met: bool
    chosen: bool
    integer_nodes: int
    """The nodes with a weight whose activations are quantized too."""


@dataclass(frozen=True, kw_only=True)
class FormatShare:
    """The multiply-accumulates that run in one pair of formats."""

    formats: str
    """Such as "int8 x int16": the weights', or the second operand's, and then the activations'."""
    nodes: int
    macs: int
    """For one sample."""
    share: float


@dataclass(frozen=True, kw_only=True, repr=False)
class TuneResult(ModelResult):
    """The fastest, cheapest or smallest model found that meets the target, or else the best."""

    kind: str = "tune"
    verdict: Verdict | None = None
    target_met: bool
    stopped: Stop | None
    output_qsnr: float | None
    """On the held-out samples if there are any, as are `outputs`."""
    search: Quality
    held_out: Quality | None
    cost: float
    """Σ multiply-accumulates × weight bits × activation bits, for one sample."""
    cost_start: float
    cost_float: float
    bytes_before: int
    bytes_after: int
    outputs: list[OutputRow]
    mix: list[FormatShare]
    steps: list[StepRow]
    changes: list[Change]
    trials: list[TuneTrial]
    """In the order of the search."""
    curve: list[TradeOff] = field(default_factory=list)
    """Fastest first."""
    float_is_fastest: bool = False
    """Whether no model that met the target was faster than float."""
    recipe: Recipe
    _table = "changes"

    def _refusal(self, path: PathLike) -> str | None:
        return unfit_to_ship(self.verdict, self.recipe) or self._missed(path, self.target_met)
