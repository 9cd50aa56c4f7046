"""Activation-aware scaling (AWQ, Lin et al., 2024), for weights whose scales are per block.

The weights of one block share a step, though a rounding error costs far more where the input is
large. So each input channel is divided by a power of its magnitude, and its weights are multiplied
by the same. They then span more of the block's steps. A normalisation node does the dividing where
it can, and otherwise a Mul is added. The kernel's own rounding of its inputs gains too, as their
outliers shrink.

1. Take each channel's mean square from the training samples.
2. For a few powers, estimate the layers' error: each block's step² times its inputs' mean squares.
3. Propose the power with the least error, if it gains enough over no scaling.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from qanalyze.algorithms.layers import Layer, few_digits
from qanalyze.algorithms.sites import Kind, Site, find_sites, with_adjustments
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.calibration.calibration import Statistic
from qanalyze.calibration.ranges import ChannelPower
from qanalyze.metrics.figures import Array
from qanalyze.quant.qparams import QuantParams
from qanalyze.recipes.recipe import Adjustment
from qanalyze.results.steps import Action

_KINDS: tuple[Kind, ...] = ("smooth", "equalize")
_SAMPLED_OUTPUTS = 128
_QUIETEST = 0.1
_LOUDEST = 1e8
"""A channel's mean square is clipped to between these multiples of the median channel's."""


@dataclass(frozen=True, kw_only=True)
class AWQ(Step):
    """Scales up the weights that meet large inputs, so that they are rounded more finely."""

    name: ClassVar[str] = "awq"
    action: ClassVar[Action] = "smooth"

    min_gain: float = 0.2
    widest: int = 5
    """Weights with more bits than this are left alone, as they have too little to gain."""
    powers: tuple[float, ...] = (0.25, 0.5)
    """The powers of each channel's root mean square to try."""
    min_layer_gain: float = 0.3
    """The dB that the scales must gain at their layers."""

    def statistics(self, state: ModelState) -> Iterable[Statistic[Any]]:
        return [_power(site.layers[0]) for _, site in self._sites(state)]

    def propose(self, state: ModelState) -> Proposal:
        sites, found = self._sites(state), []
        train = state.gather([_power(site.layers[0]) for _, site in sites])[0]
        for kind, site in sites:
            power = train[_power(site.layers[0])].mean
            if (scales := self._best_scales(site.layers, power)) is not None:
                first, *others = (layer.name for layer in site.layers)
                found.append((site, Adjustment(kind, first, few_digits(scales), others)))
        names = [adjustment.node for _, adjustment in found]
        return Proposal(with_adjustments(state.recipe, found), names, "by its input's size")

    def _sites(self, state: ModelState) -> list[tuple[Kind, Site]]:
        return [(kind, site) for kind in _KINDS for site in find_sites(state, kind, self._suits)]

    def _suits(self, layer: Layer) -> bool:
        format = layer.config.weights[1]
        is_narrow = format.per == "block" and format.bits <= self.widest
        return is_narrow and not (layer.layout.convolves or layer.config.inputs)

    def _best_scales(self, layers: Iterable[Layer], power: Array | None) -> Array | None:
        if power is None or not np.median(power) > 0:
            return None
        sizes = np.sqrt(np.clip(power / np.median(power), _QUIETEST, _LOUDEST))
        options = [sizes**exponent for exponent in (0, *self.powers)]
        noises = np.sum([[_noise(x, power, scales) for scales in options] for x in layers], axis=0)
        is_worth_it = noises.min() < noises[0] * 10 ** (-self.min_layer_gain / 10)
        return options[noises.argmin()] if is_worth_it else None


def _power(layer: Layer) -> ChannelPower:
    return ChannelPower(layer.source, layer.layout.activation_axis)


def _noise(layer: Layer, power: Array, scales: Array) -> float:
    """Estimate the squared error of all the layer's outputs (times 12) from a sample of them."""
    (matrix,), format = layer.matrices(layer.weight), layer.config.weights[1]
    stride = max(matrix.shape[1] // _SAMPLED_OUTPUTS, 1)
    steps = QuantParams.of_weight(format, matrix[:, ::stride] * scales[:, None], 0).scale
    by_block = np.add.reduceat(power / scales**2, range(0, len(power), format.block_size or 1))
    return float(by_block @ np.square(steps, dtype=np.float64).sum(axis=1)) * stride
