"""The result of `stats` and `compare`."""

from dataclasses import dataclass, field
from typing import Any

from qanalyze.files import PathLike
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.base import ModelResult, Skipped, renderer
from qanalyze.results.bench import FloatNode
from qanalyze.results.figures import Figures, OutputRow, WeightRow
from qanalyze.results.findings import CombinedFix, Finding, Suggestion
from qanalyze.results.ranges import HistogramBins
from qanalyze.results.samples import WorstSample
from qanalyze.results.steps import StepRow
from qanalyze.results.verdict import Verdict, unfit_to_ship


@dataclass(frozen=True, kw_only=True)
class NodeRow(Figures):
    """One output of a node, with the nodes fused into it. The figures are of accumulated error."""

    step: int
    name: str
    op: str
    tensor: str
    fused: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """The nearest rows that feed it."""
    format: str | None = None
    """Such as "int8", or "int4/int8" for weights and activations. None in float."""
    q_format: str | None = None
    quantizers: list[int] = field(default_factory=list)
    """Positions in the result's `quantizers`."""
    match: str | None = None
    local_qsnr: float | None = None
    offset_share: float | None = None
    local_offset_share: float | None = None
    """The share of the squared error that is a constant offset in each channel."""
    clipped: float | None = None
    """The share of values out of range, at the one of its quantizers that clips most."""
    clip_share: float | None = None
    round_share: float | None = None
    """How the relative noise of its quantizers and weights divides. The two add up to 1."""
    overflowed: int | None = None
    flushed: int | None = None
    overflow_dot: int | None = None
    overflow_acc: int | None = None
    """The sums that do not fit `--acc-bits`: without the bias, and with it."""
    acc_bits_needed: int | None = None
    acc_bits_worst: int | None = None
    """The accumulator's width for this data, and for any input."""
    acc_skipped: str | None = None
    """Why a product has none of these figures."""
    harm_qsnr: float | None = None
    """What decides the answers, with only this node quantized. None unless fixes were tried."""
    harm_estimated: bool | None = None
    saturation_qsnr: float | None = None
    """Its sums, as x86 kernels without VNNI would saturate them. None if they cannot."""
    lost_clamp: str | None = None
    """Its Relu or Clip, if the other model left that to a quantizer that does not clamp."""


@dataclass(frozen=True, kw_only=True)
class QuantizerRow:
    """What one activation quantizer does to the reference's values."""

    tensor: str
    nodes: list[str]
    format: str
    scale: float | None = None
    zero_point: int | None = None
    """As for signed storage."""
    low: float | None = None
    high: float | None = None
    q_format: str | None = None
    qsnr: float | None = None
    clipped: float | None = None
    clip_share: float | None = None
    overflowed: int | None = None
    flushed: int | None = None
    flush_share: float | None = None
    """The share of the values other than zero that round to zero."""
    crowded: float | None = None
    """The share of them that lie within the innermost 1/32 of an integer range."""
    sentinels: bool = False
    """The tensor held mask sentinels, on this data or when it was calibrated."""
    min: float | None = None
    max: float | None = None
    rms: float | None = None
    chan_min: list[float | None] | None = None
    chan_max: list[float | None] | None = None
    histogram: HistogramBins | None = None
    """Of what it rounds, if that is not the tensor itself: it may be rescaled or clipped first."""


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """How much of another tool's model was matched."""

    form: str
    products: int
    products_matched: int
    """Of the Conv, ConvTranspose, Gemm and MatMul nodes."""
    nodes: int
    nodes_matched: int
    by: dict[str, int]
    """The nodes for each way of matching."""
    recipe_gaps: list[str] = field(default_factory=list)
    """The nodes whose quantizers the result's recipe does not repeat exactly."""
    float_weights: list[Skipped] = field(default_factory=list)
    """The nodes whose weights its tool did not reach, each with "Constant" or "subgraph"."""


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The part of the data that a result covers, with the sums that `merge` adds up."""

    index: int
    count: int
    data: str
    """The fingerprint of the whole data."""
    totals: dict[str, Any]
    """The running sums, as plain values."""


@dataclass(frozen=True, kw_only=True, repr=False)
class StatsResult(ModelResult):
    """Where a quantized model's error arises."""

    kind: str = "stats"
    verdict: Verdict | None = None
    samples: int
    output_qsnr: float | None = None
    """That of the worst float output; None if one could not be compared."""
    target_met: bool | None = None
    """Whether the outputs and the verdict reach `fail_below`, if one was given."""
    bytes_before: int
    bytes_after: int | None
    outputs: list[OutputRow]
    findings: list[Finding] = field(default_factory=list)
    steps: list[StepRow] = field(default_factory=list)
    best_fix: CombinedFix | None = None
    alternatives: list[CombinedFix] = field(default_factory=list)
    """The other ways to quantize the whole model that were tried, the best first."""
    suggestions: list[Suggestion] = field(default_factory=list)
    """What to do, as it is shown: `best_fix`, or else why there is none."""
    other_suggestions: list[Suggestion] = field(default_factory=list)
    """The other choices that help, and those that did not."""
    weights_share: float | None = None
    """The share of the harm that the weights cause, where that was measured."""
    unfused: list[FloatNode] | None = None
    """If the model is slower than float: the quantized layers that compute in float."""
    worst_samples: list[WorstSample] = field(default_factory=list)
    """The few with the lowest QSNR in an output, of all the samples."""
    changed_samples: list[WorstSample] = field(default_factory=list)
    """With `--show-samples`: the few with the most answers that change."""
    histograms: dict[str, HistogramBins] = field(default_factory=dict)
    """Of the float tensors at quantized nodes. `--quick` and `--shard` take none."""
    histogram_samples: int | None = None
    """How many samples the histograms count."""
    nodes: list[NodeRow]
    weights: list[WeightRow]
    quantizers: list[QuantizerRow]
    skipped: list[Skipped]
    coverage: Coverage | None = None
    recipe: Recipe | None = None
    shard: Shard | None = None
    _table = "nodes"

    @property
    def has_harm(self) -> bool:
        """Whether the nodes' harm was measured."""
        return any(row.harm_qsnr is not None for row in self.nodes)

    def graph(self) -> Any:
        """The model as a graph with its nodes coloured by harm, for a notebook to show."""
        return renderer().graph(self)

    def _refusal(self, path: PathLike) -> str | None:
        return unfit_to_ship(self.verdict, self.recipe) or self._missed(path, self.target_met)
