"""Scaling the input channels of a decoder's head, whose weights have a scale per block.

The last hidden state often has a few channels that are a hundred times as large as the rest. The
kernel rounds each block of its input to 8 bits, so those channels take the precision of all their
neighbours, and a weight's error costs most there too. That can be most of a decoder's error.

AWQ cannot help, as the head is often tied to the embedding table, or appears in both branches of an
If. Here every node that stores the weight gets the same scales, so it is still stored once.

1. Take each channel's root mean square, in the head's input and in its weight.
2. Move scale from the input to the weight, until both are about equally uneven.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from qanalyze.algorithms.layers import few_digits
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.algorithms.widening import head_nodes
from qanalyze.calibration.calibration import Statistic
from qanalyze.calibration.ranges import ChannelPower
from qanalyze.graph.operators import is_op
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.graph.weights import float_constant
from qanalyze.quant.adjust import head_width
from qanalyze.recipes.recipe import Adjustment
from qanalyze.results.steps import Action

_SAMPLED_OUTPUTS = 2048
_MOST_SCALE = 100.0


@dataclass(frozen=True, kw_only=True)
class HeadScaling(Step):
    """Evens out the channels that a decoder's head reads."""

    name: ClassVar[str] = "head-scaling"
    action: ClassVar[Action] = "smooth"

    min_gain: float = 0.5
    power: float = 0.5
    """A channel's scale is (its size in the input / its size in the weight) to this power."""
    outlier: float = 16.0
    """The step runs only if some input channel is this many times as large as the median one."""

    def statistics(self, state: ModelState) -> Iterable[Statistic[Any]]:
        return _powers(state, _head(state))

    def propose(self, state: ModelState) -> Proposal | None:
        nodes = _head(state)
        wanted = _powers(state, nodes)
        train = state.gather(wanted)[0]
        if not (powers := [x for power in wanted if (x := train[power].mean) is not None]):
            return None
        sizes = np.sqrt(np.mean(powers, axis=0))
        if not sizes.max() > self.outlier * np.median(sizes) > 0:
            return None
        weight = np.asarray(float_constant(nodes[0].inputs[1]))
        some = weight[:, :: max(weight.shape[1] // _SAMPLED_OUTPUTS, 1)].astype(np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.nan_to_num(sizes / np.sqrt(np.mean(some**2, axis=1)), posinf=0)
            scales = np.nan_to_num((ratios / np.median(ratios)) ** self.power, nan=1)
        first, *others = names = list(map(name_of, nodes))
        scales = np.clip(scales, 1 / _MOST_SCALE, _MOST_SCALE)
        adjustments = [
            *state.recipe.adjustments,
            Adjustment("head", first, few_digits(scales), others),
        ]
        return Proposal(
            replace(state.recipe, adjustments=adjustments), names, "by its input's size"
        )


def _head(state: ModelState) -> list[ir.Node]:
    """The nodes that store the head's weight, a MatMul first. Empty if the step does not apply."""
    model, recipe = state.simulator.model, state.recipe
    units = {unit.name: unit for unit in (*state.plan.units, *state.plan.unmeasured)}
    names = set(head_nodes(model, "logits"))
    planned = [units[name] for name in names if name in units]
    taken = {name for adjustment in recipe.adjustments for name in adjustment.nodes}
    if not planned or names & (taken | recipe.weight_scales.keys()):
        return []
    if any(unit.inputs or [f.per for f in unit.weights.values()] != ["block"] for unit in planned):
        return []
    nodes = [node for node in all_nodes(model.graph) if node.name in names]
    nodes.sort(key=lambda node: not is_op(node, "MatMul"))
    widths = set(map(head_width, nodes))
    return nodes if len(widths) == 1 and None not in widths and is_op(nodes[0], "MatMul") else []


def _powers(state: ModelState, nodes: Iterable[ir.Node]) -> list[ChannelPower]:
    measured = {unit.name for unit in state.plan.units}
    heads = (node for node in nodes if is_op(node, "MatMul") and node.name in measured)
    return [ChannelPower(name_of(node.inputs[0]), -1) for node in heads]
