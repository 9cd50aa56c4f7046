"""SmoothQuant (Xiao et al., 2023) and cross-layer equalization (Nagel et al., 2019).

Both divide each input channel of a layer by a scale, and multiply its weights by the same. That
moves an activation's outliers into the weight. In equalization, the previous layer does the
dividing for free. In SmoothQuant a Mul does it, or a normalisation that feeds nothing else. Gated
equalization carries the division through a HardSwish or a SiLU (`quant/gates.py`).

1. Take each channel's largest activation a and its largest weight w from the training samples.
2. Try scales a^α / w^β for a few pairs of powers, and those that make two weights' ranges equal.
3. Work out the layer's error under each, from example vectors of the validation samples: the
   activations' rounding error in each channel times the energy of the weights that it meets, plus
   the weights' step² / 12 times the variance of the channels.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from qanalyze.algorithms.layers import Layer, few_digits
from qanalyze.algorithms.sites import Choice, Kind, Site, find_sites, with_adjustments
from qanalyze.algorithms.state import ModelState, Sums
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.calibration.calibration import Statistic
from qanalyze.calibration.ranges import ChannelSample
from qanalyze.data.split import at_most
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.parallel import in_parallel
from qanalyze.quant import adjust
from qanalyze.quant.calibrators import reaching
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.recipe import Adjustment, Range, Recipe
from qanalyze.results.steps import Action

_WEIGHT_FLOOR = 0.01
"""A channel of a weight counts as at least this share of the median one."""
_WEIGHED_SAMPLES = 3
_GATE_STEPS = 64
"""A gate's scales are multiples of 1/64, so that its Mul can store them in any 8-bit format."""
_PAIRED_STEP = 1.3
"""The factor by which a weight's step grows where pairs of weights must not saturate the kernel."""


@dataclass(frozen=True, kw_only=True)
class _Rescaling(Step):
    kind: ClassVar[Kind]

    min_gain: float = 0.7
    """Other data may exceed a channel's new range, so a small gain is not worth the risk."""
    powers: tuple[tuple[float, float], ...] = (
        *((0.3, 0), (0.5, 0), (0.7, 0), (0.85, 0), (1, 0)),
        *((0.5, 0.5), (0.65, 0.35), (0.8, 0.2)),
    )
    """The pairs α and β to try."""
    quietest: float = 1.0
    """A channel counts as at least this share of the median one, as it may be larger on other data.
    """
    headroom: float = 2.0
    """A quiet channel may grow by this factor on other data before it is clipped."""
    min_layer_gain: float = 0.3
    """The dB that a layer must gain from scales that add no node."""
    min_layer_gain_with_mul: float = 1.0
    """The dB that a layer must gain from scales that add a Mul."""
    enough: float = 40.0
    """A layer whose own QSNR is already above this many dB is not worth a Mul."""
    weight_noise: float = 0.5
    """The share of the weights' noise that later steps will leave. It is 1 without GPTQ."""

    def statistics(self, state: ModelState) -> Iterable[Statistic[Any]]:
        quantized = {quantizer.tensor for quantizer in state.plan.quantizers}
        for site in self._sites(state):
            first = site.layers[0]
            names = [first.source, *(n for n in site.path if site.gated or n in quantized)]
            for name in dict.fromkeys(names):
                yield _channel_sample(state, first, name)

    def propose(self, state: ModelState) -> Proposal | None:
        train, validation = state.gather(self.statistics(state))

        def choose(site: Site, worker: int) -> Adjustment | None:
            statistic = _channel_sample(state, site.layers[0], site.layers[0].source)
            return self._best_scales(
                site, _extremes(state, site, train), validation[statistic].rows
            )

        sites = list(self._sites(state))
        chosen = zip(sites, in_parallel(choose, sites, state.context.weight_workers), strict=True)
        found = [(site, adjustment) for site, adjustment in chosen if adjustment is not None]
        found = self._worth_it(state, found)
        recipe = with_adjustments(state.recipe, found)
        for site, adjustment in (pair for pair in found if pair[0].gated):
            recipe = _with_gate_range(recipe, state, site, adjustment)
        return Proposal(recipe, [adjustment.node for _, adjustment in found], "by its own error")

    def _worth_it(self, state: ModelState, found: list[Choice]) -> list[Choice]:
        """Filter the choices that help their own layer.

        A subclass may drop those that cost too much.
        """
        return found

    def _sites(self, state: ModelState) -> Iterator[Site]:
        return find_sites(state, self.kind, _has_integer_input)

    def _best_scales(
        self, site: Site, extremes: Array | None, rows: Array | None
    ) -> Adjustment | None:
        if extremes is None or rows is None or not np.isfinite(rows).all():
            return None
        noise = _NoiseModel(site, extremes, rows, self.weight_noise)
        before = noise(np.ones(rows.shape[1]))
        is_free = bool(site.path) and site.gated is None
        if not is_free and before <= 10 ** (-self.enough / 10):
            return None
        activations = _floored(extremes.max(axis=0), self.quietest)
        weights = _floored(noise.input_peaks)
        options = [activations**alpha / weights**beta for alpha, beta in self.powers]
        if noise.upstream_peaks is not None:
            options.append(np.sqrt(noise.upstream_peaks / weights))
        options = [self._with_headroom(scales, activations) for scales in options]
        best = min(map(_storable, options) if site.gated else options, key=noise)
        least = self.min_layer_gain if is_free else self.min_layer_gain_with_mul
        if not noise(best) < before * 10 ** (-least / 10):
            return None
        first, *others = (layer.name for layer in site.layers)
        return Adjustment(self.kind, first, few_digits(best), others)

    def _with_headroom(self, scales: Array, peaks: Array) -> Array:
        """Raise the scales so that no channel is stretched far enough for other data to clip it.

        A quiet channel had room to spare. Fitted to its own peak, it would clip as soon as the
        inputs differ a little from the samples, and so would every other.
        """
        needed = np.minimum(self.headroom * peaks, peaks.max())
        scales = np.maximum(scales, needed / (peaks / scales)[needed == peaks.max()].max())
        return np.asarray(np.clip(scales / np.median(scales), 1e-4, 1e4))  # safe in float16


@dataclass(frozen=True, kw_only=True)
class SmoothQuant(_Rescaling):
    """Moves scale from a layer's input into its weight, with a Mul or in a normalisation."""

    name: ClassVar[str] = "smoothquant"
    action: ClassVar[Action] = "smooth"
    kind = "smooth"


@dataclass(frozen=True, kw_only=True)
class Equalization(_Rescaling):
    """Moves scale between two layers that have only Relu, pooling and the like between them."""

    name: ClassVar[str] = "equalization"
    action: ClassVar[Action] = "equalize"
    kind = "equalize"

    min_gain: float = 0.3
    """It adds no node, so it needs less gain than SmoothQuant."""


@dataclass(frozen=True, kw_only=True)
class GatedEqualization(_Rescaling):
    """Moves scale between two layers that have a HardSwish or a SiLU between them.

    It adds two or three elementwise nodes. So it is for the noisiest layers of a model that cannot
    leave them in float.
    """

    name: ClassVar[str] = "gated-equalization"
    action: ClassVar[Action] = "equalize"
    kind = "gate"

    min_gain: float = -1.0
    """Each chosen layer has already gained much. The whole model may not show that until its
    weights are rounded well, so only a clear loss rejects the step."""
    min_layer_gain_with_mul: float = 4.0
    enough: float = 28.0
    quietest: float = 0.1
    enough_alone: float = 27.0
    """A site is skipped if quantizing its input alone leaves the output above this QSNR, in dB."""

    def _sites(self, state: ModelState) -> Iterator[Site]:
        return super()._sites(state) if state.recipe.is_hard else iter(())

    def _worth_it(self, state: ModelState, found: list[Choice]) -> list[Choice]:
        if not found:
            return found
        trials = state.trials(at_most(state.samples.validation, _WEIGHED_SAMPLES))
        configs = (site.layers[0].config for site, _ in found)
        inputs = [replace(config, weights={}, outputs=[]) for config in configs]
        noises = trials.each_alone(inputs, state.recipe, "Weighing each gate")
        least = 10 ** (-self.enough_alone / 10)
        return [choice for choice in found if noises[choice[1].node] >= least]


def _storable(scales: Array) -> Array:
    return np.asarray(np.maximum(np.ceil(scales / scales.max() * _GATE_STEPS), 2) / _GATE_STEPS)


def _extremes(state: ModelState, site: Site, sums: Sums) -> Array | None:
    """The extremes of each channel that the range must hold, as in `Channels.extremes`.

    At a gated site they are those of the gate's input, which reaches further below zero.
    """
    first = site.layers[0]
    found: Array | None = sums[_channel_sample(state, first, first.source)].extremes
    if site.gated is None or found is None:
        return found
    before = sums[_channel_sample(state, first, name_of(site.gated.source))].extremes
    if before is None:
        return None
    return np.array([np.minimum(before[0], site.gated.reach), before[1]])


def _with_gate_range(
    recipe: Recipe, state: ModelState, site: Site, adjustment: Adjustment
) -> Recipe:
    """Add a range for the gate's divided input, without the values that it turns to zero."""
    assert site.gated is not None
    first, source = site.layers[0], name_of(site.gated.source)
    parts = state.gather(_channel_sample(state, first, name) for name in (first.source, source))
    known = [ends for part in parts if (ends := _extremes(state, site, part)) is not None]
    low, high = (np.max(known, axis=0) / adjustment.scales).max(axis=1).tolist()
    if (name := source + adjust.SCALED) in state.simulator.reference.values:
        # The name is taken, so the divided tensor gets another one and keeps its whole range.
        return recipe
    bounds = reaching((-low, high), (-low, None), first.config.inputs[0].format)
    ranges, read_ranges = {name: Range(*bounds)}, {name: (-low, None)}
    return replace(
        recipe, ranges=recipe.ranges | ranges, read_ranges=recipe.read_ranges | read_ranges
    )


def _has_integer_input(layer: Layer) -> bool:
    return 0 in layer.config.inputs and layer.config.inputs[0].format.type == "int"


def _channel_sample(state: ModelState, layer: Layer, tensor: str) -> ChannelSample:
    """The statistic of a tensor that has the channels of a layer's input."""
    return ChannelSample(tensor, layer.layout.activation_axis, len(state.samples.validation))


class _NoiseModel:
    """Estimates a site's noise, as a share of its signal, for any channel scales."""

    def __init__(self, site: Site, extremes: Array, rows: Array, weight_noise: float) -> None:
        self._weight_noise = weight_noise
        self._upstream, self._extremes, self._rows = site.upstream, extremes, rows
        self._variance = rows.var(axis=0, dtype=np.float64)
        self._format = site.layers[0].config.inputs[0].format
        self._layers = []
        for layer in site.layers:
            layout = layer.layout
            grouped = layer.weight.reshape(layout.groups, -1, *layer.weight.shape[1:])
            taps = np.moveaxis(grouped, (layout.output_axis + 1, layout.input_axis + 1), (1, 2))
            taps = taps.reshape(*taps.shape[:3], -1)  # groups, outputs, inputs, kernel
            energy = np.einsum("goik,goik->gi", taps, taps).reshape(-1).astype(np.float64)
            signal = float(energy @ self._variance) or 1.0
            peaks = np.abs(taps[..., 0])
            for tap in range(1, taps.shape[3]):  # numpy is slow to reduce a short last axis
                np.maximum(peaks, np.abs(taps[..., tap]), out=peaks)
            self._layers.append((layer, peaks, taps.shape[3], energy, signal))
        self.input_peaks = np.max([x[1].max(axis=1).reshape(-1) for x in self._layers], axis=0)
        """The largest weight that each channel meets."""
        self.upstream_peaks: Array | None = None
        """The largest weight that computes each channel."""
        if (upstream := site.upstream) and upstream.layout.outputs == len(self.input_peaks):
            self.upstream_peaks = _floored(upstream.layout.output_peaks(upstream.weight))

    def __call__(self, scales: Array) -> float:
        narrow = scales.astype(np.float32)
        low, high = (self._extremes / scales).max(axis=1)
        divided = self._rows / narrow
        error = QuantParams.fit(self._format, -low, high).round_trip(divided) - divided
        errors = np.einsum("rc,rc->c", error, error) / len(error) * scales**2
        errors, total = errors + self._from_upstream(scales), 0.0
        for layer, peaks, taps, energy, signal in self._layers:
            groups, format = len(peaks), layer.config.weights[1]
            largest = (peaks * narrow.reshape(groups, 1, -1)).max(axis=2).astype(np.float64)
            largest = np.full_like(largest, largest.max()) if format.per == "tensor" else largest
            step = largest / format.limits[1] * (_PAIRED_STEP if layer.config.paired else 1)
            inputs = (self._variance / scales**2).reshape(groups, -1).sum(axis=1) * taps
            of_weights = self._weight_noise * float((step**2).sum(axis=1) @ inputs) / 12
            total += (float(errors @ energy) + of_weights) / signal
        return total / len(self._layers)

    def _from_upstream(self, scales: Array) -> Array | float:
        """The error that the upstream weight adds to each channel, if it has a single scale."""
        upstream, peaks = self._upstream, self.upstream_peaks
        if upstream is None or peaks is None or upstream.config.weights[1].per != "tensor":
            return 0.0
        step = (peaks / scales).max() / upstream.config.weights[1].limits[1]
        usual = peaks / scales / 3  # a typical weight is taken as a third of the largest
        return np.asarray(self._variance * self._weight_noise * (step / usual) ** 2 / 12)


def _floored(sizes: Array, floor: float = _WEIGHT_FLOOR) -> Array:
    """Raise each channel's size to at least `floor` times the median of the nonzero sizes."""
    live = sizes[sizes > 0].astype(np.float64)
    return np.maximum(sizes, floor * np.median(live)) if live.size else np.ones(sizes.shape)
