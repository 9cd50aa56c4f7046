"""Cutting from each range the values that the next operators ignore, such as a Relu's negatives.

The quantization steps are then spent only on values that matter. `quant/readers.py` finds them.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from qanalyze.algorithms.layers import WIDEST_REPAIRED
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.quant.calibrators import reaching
from qanalyze.quant.readers import read_range
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import Range
from qanalyze.results.steps import Action


@dataclass(frozen=True, kw_only=True)
class ReaderRanges(Step):
    """Narrows each range to the values that make a difference to the nodes that read it."""

    name: ClassVar[str] = "reader-ranges"
    action: ClassVar[Action] = "calibrate"

    min_gain: float = -3.0
    """The cut loses nothing on any data. But on so few samples, any new scale moves a poor model's
    QSNR by a dB or so either way, so only a clear loss rejects it."""
    min_saving: float = 0.1
    """A range is cut only if that removes this share of its width."""
    always: bool = False
    """Also cut in a model whose noisy layers can fall back to float, though it gains nothing
    there."""

    def propose(self, state: ModelState) -> Proposal:
        recipe, ranges, read_ranges = state.recipe, {}, {}
        if not (recipe.is_hard or self.always):
            return Proposal(recipe, [])
        for tensor, format in _ranged(state).items():
            old = recipe.ranges[tensor]
            low, high = old.bounds(format)
            limits = read_range(state.simulator.reference, tensor, (low, high), format)
            new = reaching((low, high), limits, format)
            if 0 < new[1] - new[0] < (1 - self.min_saving) * (high - low):
                ranges[tensor] = Range(*new, format.bits, old.seen or (old.low, old.high))
                read_ranges[tensor] = limits
        changed = replace(
            recipe, ranges=recipe.ranges | ranges, read_ranges=recipe.read_ranges | read_ranges
        )
        return Proposal(changed, list(ranges), "what its reader ignores")


def _ranged(state: ModelState) -> dict[str, Format]:
    """The tensors whose range sets a scale, each with its widest format, except judged outputs."""
    quantizers = sorted(state.plan.quantizers, key=lambda quantizer: quantizer.format.bits)
    formats = {q.tensor: q.format for q in quantizers if q.format.is_static_int and not q.fixed}
    judged = set(state.objective.tensors)
    return {
        tensor: format
        for tensor, format in formats.items()
        if format.bits <= WIDEST_REPAIRED and tensor in state.recipe.ranges and tensor not in judged
    }
