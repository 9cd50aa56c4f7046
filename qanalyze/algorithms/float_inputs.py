"""Avoiding onnxruntime's MatMulNBits where its rounding of the inputs is most of a model's error.

That operator rounds each block of its input to 8 bits. With 8-bit weights, a model with outliers
in its activations then loses far more to that than to the weights. Its weights are stored in
standard operators instead, which the runtime expands at load.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.recipes.recipe import Override
from qanalyze.results.steps import Action

_NOTE = (
    "MatMulNBits would round its inputs to 8 bits, which this model does not bear. The weights are "
    "expanded at load instead, so it runs as fast as float."
)


@dataclass(frozen=True, kw_only=True)
class FloatInputs(Step):
    """Multiplies 8-bit weights by float inputs."""

    name: ClassVar[str] = "float-inputs"
    action: ClassVar[Action] = "raise"

    min_gain: float = 3.0
    """The model loses its speed, so the inputs must cause at least half of the noise."""
    below: float = 25.0
    """A model whose output QSNR is at least this many dB is left as it is."""
    block_size: int = 16
    """The number of weights that share a scale. Without MatMulNBits, small blocks cost no time."""

    def propose(self, state: ModelState) -> Proposal | None:
        recipe, weights = state.recipe, state.recipe.default.weights
        if weights.bits < 8 or (state.evaluation.worst or 0) >= self.below:
            return None
        fine = replace(weights, per="block", block_size=weights.block_size or self.block_size)
        names = [unit.name for unit in (*state.plan.units, *state.plan.unmeasured) if unit.native]
        overrides = dict.fromkeys(names, Override(weights=fine)) | recipe.node_overrides
        changed = replace(recipe, native=False, node_overrides=overrides)
        return Proposal(changed, names, "float inputs", _NOTE)
