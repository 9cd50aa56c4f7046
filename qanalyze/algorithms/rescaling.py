"""SmoothQuant (Xiao et al., 2023) and cross-layer equalization (Nagel et al., 2019).

Both divide each input channel of a layer by a scale, and multiply its weights by the same. That
moves an activation's outliers into the weight. In equalization, the layer before does the dividing
for free. In SmoothQuant a Mul does, or a normalisation if that feeds nothing else.

1. Take each channel's largest activation a and its largest weight w from the training samples.
2. Try scales a^α / w^β for a few pairs of powers, and those that make two weights' ranges equal.
3. Work out the layer's error under each, from example vectors of the validation samples: the
   activations' rounding error in each channel times the energy of the weights that it meets, plus
   the weights' step² / 12 times the variance of the channels.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import onnx_ir as ir

from qanalyze.algorithms.layers import WIDEST_REPAIRED, Layer, few_digits
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.calibration.calibration import Statistic
from qanalyze.calibration.ranges import ChannelSample
from qanalyze.graph.traverse import all_nodes, name_of, values_by_name
from qanalyze.metrics.figures import Array
from qanalyze.parallel import in_parallel
from qanalyze.quant import adjust
from qanalyze.quant.grid import Grid
from qanalyze.recipes.recipe import Adjustment, Recipe

_WEIGHT_FLOOR, _ACTIVATION_FLOOR = 0.01, 1.0
"""A channel counts as at least this share of the median one. A small activation channel is never
scaled up, as it may be larger on other data."""
_PAIRED_STEP = 1.3
"""How much wider a weight's step is where its pairs are bounded."""


@dataclass(frozen=True)
class _Site:
    """The layers that read one tensor, and so share its scales."""

    layers: Sequence[Layer]
    path: Sequence[str]
    """The tensors that are divided with it, if a node upstream can do that for free."""
    upstream: Layer | None
    """That node, if its weight is quantized too."""


@dataclass(frozen=True, kw_only=True)
class _Rescaling(Step):
    action: ClassVar[Literal["smooth", "equalize"]]

    min_gain: float = 0.7
    """Other data may exceed a channel's new range, so a small gain is not worth the risk."""
    powers: tuple[tuple[float, float], ...] = (
        *((0.3, 0), (0.5, 0), (0.7, 0), (0.85, 0), (1, 0)),
        *((0.5, 0.5), (0.65, 0.35), (0.8, 0.2)),
    )
    """The pairs α and β to try."""
    headroom: float = 2.0
    """A quiet channel may grow by this factor on other data before it is clipped."""
    min_layer_gain: float = 0.3
    """The dB that free scales must gain at their layer."""
    min_layer_gain_with_mul: float = 1.0
    """The same for scales that cost a Mul."""
    enough: float = 40.0
    """A layer that has more dB than this is not worth a Mul."""
    weight_noise: float = 0.5
    """The share of the weights' noise that later steps will leave. It is 1 without GPTQ."""

    def statistics(self, state: ModelState) -> Iterable[Statistic[Any]]:
        quantized = {quantizer.tensor for quantizer in state.plan.quantizers}
        for site in self._sites(state):
            first = site.layers[0]
            for name in dict.fromkeys([first.source, *filter(quantized.__contains__, site.path)]):
                yield _channel_sample(state, first, name)

    def propose(self, state: ModelState) -> Proposal | None:
        train, validation = state.gather(self.statistics(state))

        def choose(site: _Site, worker: int) -> Adjustment | None:
            statistic = _channel_sample(state, site.layers[0], site.layers[0].source)
            return self._best_scales(site, train[statistic].extremes, validation[statistic].rows)

        sites = list(self._sites(state))
        chosen = zip(sites, in_parallel(choose, sites, state.context.weight_workers), strict=True)
        found = [(site, adjustment) for site, adjustment in chosen if adjustment is not None]
        layers = (x for site, _ in found for x in (*site.layers, site.upstream) if x is not None)
        recipe = _without_refinements(state.recipe, {layer.name for layer in layers})
        gone = {name for site, _ in found for name in site.path}
        recipe = replace(
            recipe,
            adjustments=[*recipe.adjustments, *(adjustment for _, adjustment in found)],
            ranges={name: bounds for name, bounds in recipe.ranges.items() if name not in gone},
        )
        return Proposal(recipe, [adjustment.node for _, adjustment in found], "by its own error")

    def _sites(self, state: ModelState) -> Iterator[_Site]:
        placement, plan = state.simulator.placement, state.plan
        nodes = {name_of(node): node for node in all_nodes(state.simulator.model.graph)}
        layers = {
            layer.name: layer
            for layer in state.layers
            # Rescaling a shared weight would store it twice.
            if layer.bits <= WIDEST_REPAIRED
            and not (layer.is_shared or layer.name in placement.holder)
        }
        unit_of = {name_of(node): unit.name for unit in placement.units for node in unit.nodes}
        unscalable = {unit.name for unit in plan.units if unit.weights} - layers.keys()
        rounded = {quantizer.tensor for unit in plan.units for quantizer in unit.outputs}
        judged = set(state.objective.tensors)
        taken = {name for adjustment in state.recipe.adjustments for name in adjustment.nodes}
        readers: dict[Any, list[Layer]] = defaultdict(list)
        for layer in (layer for layer in layers.values() if layer.name not in taken):
            if (quantizer := layer.config.inputs.get(0)) and quantizer.format.type == "int":
                key = layer.source, layer.layout.activation_axis, nodes[layer.name].graph
                readers[key].append(layer)
        for group in readers.values():
            first, *others = (nodes[layer.name] for layer in group)
            path, quantizer = adjust.folding_path(first, others), group[0].config.inputs[0]
            owner = unit_of.get(name_of(path[0]), "") if path else ""
            divided = [name_of(node.outputs[0]) for node in path]
            # A Mul after a quantizer would only have the same values rounded twice.
            is_rounded = quantizer.source != quantizer.tensor or quantizer.tensor in rounded
            is_barred = owner in unscalable or not judged.isdisjoint(divided)
            if adjust.kind_of(path) == self.action and not is_barred and (path or not is_rounded):
                yield _Site(group, divided, layers.get(owner))

    def _best_scales(
        self, site: _Site, extremes: Array | None, rows: Array | None
    ) -> Adjustment | None:
        if extremes is None or rows is None or not np.isfinite(rows).all():
            return None
        noise = _NoiseModel(site, extremes, rows, self.weight_noise)
        before = noise(np.ones(rows.shape[1]))
        if not site.path and before <= 10 ** (-self.enough / 10):
            return None
        activations = _floored(extremes.max(axis=0), _ACTIVATION_FLOOR)
        weights = _floored(noise.input_peaks)
        options = [activations**alpha / weights**beta for alpha, beta in self.powers]
        if noise.upstream_peaks is not None:
            options.append(np.sqrt(noise.upstream_peaks / weights))
        best = min((self._with_headroom(scales, activations) for scales in options), key=noise)
        least = self.min_layer_gain if site.path else self.min_layer_gain_with_mul
        if not noise(best) < before * 10 ** (-least / 10):
            return None
        first, *others = (layer.name for layer in site.layers)
        return Adjustment(self.action, first, few_digits(best), others)

    def _with_headroom(self, scales: Array, peaks: Array) -> Array:
        """No channel is stretched so far that other data would clip it.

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
    action: ClassVar[Literal["smooth", "equalize"]] = "smooth"


@dataclass(frozen=True, kw_only=True)
class Equalization(_Rescaling):
    """Moves scale between two layers that only Relu, pooling and the like lie between."""

    name: ClassVar[str] = "equalization"
    action: ClassVar[Literal["smooth", "equalize"]] = "equalize"

    min_gain: float = 0.3
    """It adds no node, so it needs less gain than SmoothQuant."""


def _channel_sample(state: ModelState, layer: Layer, tensor: str) -> ChannelSample:
    """The statistic of a tensor that has the channels of a layer's input."""
    return ChannelSample(tensor, layer.layout.activation_axis, len(state.samples.validation))


class _NoiseModel:
    """Gives a site's noise, as a share of its signal, under any scales."""

    def __init__(self, site: _Site, extremes: Array, rows: Array, weight_noise: float) -> None:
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
        error = Grid.fit(self._format, -low, high).round_trip(divided) - divided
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
        """Each channel's error from the weight that computes it, if one scale serves them all."""
        upstream, peaks = self._upstream, self.upstream_peaks
        if upstream is None or peaks is None or upstream.config.weights[1].per != "tensor":
            return 0.0
        step = (peaks / scales).max() / upstream.config.weights[1].limits[1]
        usual = peaks / scales / 3  # a channel's usual weight, from its largest
        return np.asarray(self._variance * self._weight_noise * (step / usual) ** 2 / 12)


def _floored(sizes: Array, floor: float = _WEIGHT_FLOOR) -> Array:
    """Sizes of channels, none under a share of the median one."""
    live = sizes[sizes > 0].astype(np.float64)
    return np.maximum(sizes, floor * np.median(live)) if live.size else np.ones(sizes.shape)


def _without_refinements(recipe: Recipe, nodes: Collection[str]) -> Recipe:
    """`recipe` without the weight scales and bias corrections of nodes whose weights change."""
    scales = {node: kept for node, kept in recipe.weight_scales.items() if node not in nodes}
    biases = {node: kept for node, kept in recipe.bias_corrections.items() if node not in nodes}
    return replace(recipe, weight_scales=scales, bias_corrections=biases)


def without_rescaling(model: ir.Model, recipe: Recipe, nodes: Collection[str]) -> Recipe:
    """A recipe for `model`, less the rescaling of these nodes and the ranges that it needed."""
    adjustments = [kept for kept in recipe.adjustments if not set(kept.nodes) <= set(nodes)]
    if len(adjustments) == len(recipe.adjustments):
        return recipe
    known = values_by_name(adjust.apply_adjustments(model, adjustments).model.graph)
    ranges = {name: bounds for name, bounds in recipe.ranges.items() if name in known}
    return replace(recipe, adjustments=adjustments, ranges=ranges)
