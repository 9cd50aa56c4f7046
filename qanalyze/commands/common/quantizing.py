"""Making the model that the options ask for: choosing a recipe, and running its steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qanalyze.algorithms.headroom import with_room_for_peaks
from qanalyze.algorithms.pipeline import Pipeline
from qanalyze.algorithms.rescaling import GatedEqualization
from qanalyze.algorithms.step import Step
from qanalyze.commands.common.recipe import choose_recipe, exceptions, sealed
from qanalyze.commands.common.steps import choose_steps, fits_layers, with_wide_head
from qanalyze.commands.common.target import check_target
from qanalyze.commands.options import is_default
from qanalyze.context.cache import snapshot
from qanalyze.context.model import ModelContext
from qanalyze.data.image_labels import image_size
from qanalyze.errors import listing
from qanalyze.evaluate.objectives import Objective
from qanalyze.graph.names import comma_separated
from qanalyze.quant.protect import protected
from qanalyze.quant.simulate import Simulation, Simulator
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import Override, Recipe
from qanalyze.results.steps import StepRow

_UNFITTED = (
    "These figures are without the steps gated-equalization and layer-fit, after which no node "
    "can be judged alone. The model that `quantize` writes is usually better."
)


@dataclass(frozen=True)
class Repaired:
    """A recipe whose steps have run, with what they have to tell the user."""

    recipe: Recipe
    notes: list[str]
    steps: list[StepRow] = field(default_factory=list)
    is_fitted: bool = False
    """Its steps have seen the overrides, and each layer may make up the error of those before."""

    def simulate(self, context: ModelContext, only: Collection[str] | None = None) -> Simulation:
        """The quantized model, or just its units in `only`."""
        simulation = Simulator(context, self.recipe).simulate(self.recipe, only)
        if only is None:
            check_target(context, simulation.model)
        recipe = sealed(simulation.recipe, simulation.model)
        return replace(simulation, recipe=recipe, notes=[*self.notes, *simulation.notes])

    def with_overrides(self, overrides: Mapping[str, Override]) -> "Repaired":
        """With the user's overrides. A node that a step moved to float does not get 16 bits."""
        made = self.recipe.node_overrides
        kept = {
            n: o for n, o in overrides.items() if o.activations in (None, FLOAT) or n not in made
        }
        return replace(self, recipe=replace(self.recipe, node_overrides=made | kept))


def repaired_recipe(
    context: ModelContext, options: Mapping[str, Any], *, fit: bool = True
) -> Repaired:
    """The recipe that the options choose for a float model, after its steps.

    `fit` is as for `choose_steps`.
    """
    context.require_float()
    chosen, notes = choose_recipe(context, options), []
    check_target(context)
    if (recipe := with_wide_head(context, chosen, options)) is not chosen:
        notes.append("The head has 8 bits, as 4 cost much perplexity. --weight-bits 4 gives it 4.")
    scheme = recipe.default
    needs_no_data = scheme.weights != FLOAT and not scheme.activations.needs_range
    if is_default(options) and needs_no_data and not context.has_samples:
        recipe, more = protected(context.nested, recipe)
        notes += more
    steps = choose_steps(context, recipe, options)
    is_fitted = fits_layers(context, recipe, steps)
    if is_fitted and not fit:
        steps, is_fitted = choose_steps(context, recipe, options, fit=False), False
        # It adds nodes, which no flag could name.
        steps = [step for step in steps if not isinstance(step, GatedEqualization)]
        notes.append(_UNFITTED)
    if not steps:
        return Repaired(recipe, notes)
    if is_default(options) and not is_fitted:
        # The steps do not see what is excluded, so that `sensitivity` can foretell its gain.
        recipe = with_wide_head(context, replace(recipe, node_overrides={}), options)
    made = _improved(context, recipe, steps, comma_separated(options.get("repair")))
    made = Repaired(snapshot(made.recipe), [*notes, *made.notes], list(made.steps), is_fitted)
    if is_default(options) and not is_fitted and _has_stand_in_pictures(context):
        adjusted = Simulator(context, made.recipe).model
        made = replace(made, recipe=with_room_for_peaks(made.recipe, adjusted))
    context.release_memory()
    return made.with_overrides(exceptions(context, options, scheme))


def _has_stand_in_pictures(context: ModelContext) -> bool:
    if context.has_data or not context.data.stand_in:
        return False
    return image_size(next(iter(context.data)).feed) is not None


def _improved(
    context: ModelContext, start: Recipe, steps: Sequence[Step], repairs: Collection[str]
) -> Repaired:
    """`repairs` names the steps that the user is told about, and that `--output` judges."""

    def make() -> Repaired:
        recipe = replace(start, branches=None) if repairs else start
        pipeline = Pipeline(Objective(context, automatic=not repairs), recipe, context.fit)
        pipeline.run(steps)
        notes = list(pipeline.notes)
        for name, action in {r.name: r.action for r in pipeline.rows if r.name in repairs}.items():
            changed = [change.name for change in pipeline.changes if change.action == action]
            notes.append(
                f"--repair {name} changed {listing(dict.fromkeys(changed), 2)}."
                if changed
                else f"--repair {name} did not help on the calibration data, so it changed nothing."
            )
        return Repaired(pipeline.recipe, notes, pipeline.rows)

    if context.given.get("steps"):  # nothing tells whether a user's step is still the same
        return make()
    judged = [context.given.get(key) for key in ("output", "task", "decode") if repairs]
    key = snapshot(start), steps, bool(repairs), judged
    source = context.reference, context.fit, context.padding
    return context.cache.recent("steps", source, key, make)
