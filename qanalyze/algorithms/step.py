"""What a step is: one algorithm, which proposes a change to a recipe.

`pipeline.py` runs a list of steps. It gathers the statistics that they declare, asks each for its
proposal, and keeps that only if the whole model then does better on samples that no step has
learned from.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from qanalyze.algorithms.layers import Layer
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.sweep import InputNeeds, LayerInputs, LayerResult
from qanalyze.calibration.calibration import Statistic
from qanalyze.quant.plan import NodeQuantConfig
from qanalyze.recipes.recipe import Recipe
from qanalyze.results.steps import Action


@dataclass(frozen=True)
class Proposal:
    """A changed recipe, and what to tell the user if it is kept."""

    recipe: Recipe
    changed: Sequence[str]
    """The nodes or the tensors that it changes. With none, there is nothing to measure."""
    detail: str = ""
    """What each of them gets, such as "float activations"."""
    note: str | None = None


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    """An algorithm. A subclass is a frozen dataclass, whose fields are its parameters."""

    name: ClassVar[str] = "custom"
    """The step's name in results."""
    action: ClassVar[Action] = "other"
    """The kind of change that it makes."""

    min_gain: float = 0.0
    """The dB by which the whole model must improve for the proposal to be kept."""

    def needed_gain(self, state: ModelState) -> float:
        """The dB that the proposal must gain.

        It is `min_gain`, unless a subclass overrides this.
        """
        return self.min_gain

    def statistics(self, state: ModelState) -> Iterable[Statistic[Any]]:
        """Declare what `propose` will ask `state.gather` for, so that one pass serves all steps."""
        return ()

    @abstractmethod
    def propose(self, state: ModelState) -> Proposal | None:
        """Propose a change to `state.recipe`, or None. Missing ranges are calibrated afterwards."""


@dataclass(frozen=True, kw_only=True)
class LayerStep(Step):
    """A step that improves each layer on its own, from that layer's inputs in the sweep."""

    detail: ClassVar[str] = ""
    """What each changed layer gets, as in `Proposal`."""
    is_local: ClassVar[bool] = True
    """Whether a layer's result depends on no other layer. If so, the step is run again for any
    layer that later gets another format."""

    def needs(self, layer: Layer) -> InputNeeds | None:
        """What `refine` must know of a layer's inputs. None leaves the layer out."""
        return InputNeeds()

    def is_done(self, layer: Layer, recipe: Recipe) -> bool:
        """Whether the recipe already has what this step would give the layer."""
        return False

    @abstractmethod
    def refine(self, layer: Layer, inputs: LayerInputs, recipe: Recipe) -> Iterable[LayerResult]:
        """The layer's new rounding, its bias correction, both or neither.

        Several layers may be refined at once, on different threads.
        """

    def propose(self, state: ModelState) -> Proposal:
        recipe, changed = self.refined(state, state.recipe, state.plan.units)
        return Proposal(recipe, changed, self.detail)

    def refined(
        self, state: ModelState, recipe: Recipe, units: Iterable[NodeQuantConfig]
    ) -> tuple[Recipe, list[str]]:
        """Refine these units in their own formats.

        Return the new recipe and the layers that changed.
        """
        layers = [layer for layer in state.layers_of(units) if not self.is_done(layer, recipe)]
        wanted = {layer: needs for layer in layers if (needs := self.needs(layer)) is not None}
        return state.sweep.refine(wanted, self.refine, recipe, f"Running {self.name}")
