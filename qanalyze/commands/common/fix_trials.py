"""Making and judging the model that a fix would give.

Every trial leaves its finished recipe behind, so that `apply()` can make the same model again
without calibrating, rounding or searching.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from qanalyze.commands.common.command_words import arguments
from qanalyze.commands.common.quantizing import Repaired, repaired_recipe
from qanalyze.commands.common.recipe import choose_recipe
from qanalyze.commands.declare import declared, resolve
from qanalyze.commands.options import StatsOptions, is_default
from qanalyze.context.model import ModelContext
from qanalyze.context.sources import recorded_models
from qanalyze.errors import INPUT_ERRORS
from qanalyze.evaluate.evaluator import decision_of
from qanalyze.evaluate.grading import conclude
from qanalyze.evaluate.latency import Stopwatch
from qanalyze.evaluate.verdict import Judge, sized
from qanalyze.graph.save import saved_size
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.schemes import DEFAULT_SCHEME
from qanalyze.results.findings import FixOption, RecipeEdit


def edited_options(options: Mapping[str, Any], edit: RecipeEdit) -> dict[str, Any]:
    """The options under which `stats` makes the edited model. Those of `compare` will do too."""
    known = declared(StatsOptions)
    return resolve(StatsOptions, {k: v for k, v in edit.applied_to(options).items() if k in known})


def edited_arguments(
    context: ModelContext, options: Mapping[str, Any], edit: RecipeEdit
) -> list[str] | None:
    """The arguments of `qanalyze` that carry an edit out, as `arguments` gives them."""
    edited = edited_options(options, edit)
    if edit.acc_bits is not None:  # a wider accumulator changes no model
        return arguments("stats", context.sources, edited)
    if context.has_stand_ins:
        edited["stand_in"] = edited["stand_in"] or needs_samples(context, options, edit)
    if recorded_models(context.sources[0]) and is_default(edited) and not edited["scheme"]:
        # Without a scheme, a recorded model may get only its weights quantized.
        edited["scheme"] = DEFAULT_SCHEME
    return arguments("quantize", context.sources, edited)


def needs_samples(context: ModelContext, options: Mapping[str, Any], edit: RecipeEdit) -> bool:
    """Whether the edited model can only be made from samples."""
    edited = edited_options(options, edit)
    if edited["repair"] or edited["rounding"] == "gptq":
        return True
    return ModelContext(*context.sources, edited, context.cache.fork()).needs_ranges


class FixTrials:
    """Tries edits of one model, each beside the float model on the verdict's samples."""

    def __init__(
        self,
        context: ModelContext,
        options: Mapping[str, Any],
        start: Repaired,
        *,
        may_start_over: bool,
    ) -> None:
        """`start` is the finished recipe that `options` gave.

        Without `may_start_over`, an edit that needs a new calibration or new repairs is not tried.
        """
        self._context, self._options, self.start = context, options, start
        self._may_start_over = may_start_over
        self.finished: dict[RecipeEdit, Repaired] = {}
        """The recipe of each edit that was tried."""
        self._options_tried: dict[RecipeEdit, FixOption | None] = {}

    def is_affordable(self, edit: RecipeEdit) -> bool:
        """Whether an edit may be tried."""
        return self._may_start_over or self._keeps_the_rest(edit)

    def attempt(self, edit: RecipeEdit) -> FixOption | None:
        """The figures of the edited model, or None if it cannot be made."""
        if edit not in self._options_tried:
            self._options_tried[edit] = None
            with suppress(*INPUT_ERRORS):
                self._options_tried[edit] = self._judge(edit)
        return self._options_tried[edit]

    def _judge(self, edit: RecipeEdit) -> FixOption:
        options = edited_options(self._options, edit)
        context = self.fork(options)
        if self._keeps_the_rest(edit):
            repaired = self._overridden(context, options)
        else:
            repaired = repaired_recipe(context, options)
        simulation = repaired.simulate(context)
        tensors = decision_of(context, options["output"]).tensors
        model = simulation.with_float_names([tensor.name for tensor in tensors])
        judge = Judge(context, model, None, simulation.recipe)
        verdict = conclude(judge.known, judge.run(context.data)[1])
        if verdict.qsnr is not None:
            speedup = self._stopwatch.speedup(simulation.model, tried=True)
            verdict = replace(verdict, speedup=speedup)
        size = saved_size(simulation.model)
        self.finished[edit] = replace(repaired, recipe=simulation.recipe)
        args = edited_arguments(self._context, self._options, edit)
        if args is not None and args[0] == "quantize" and verdict.grade == "broken":
            args.append("--force")
        context.release_memory()
        return FixOption(
            flags=edit.flags,
            args=args,
            qsnr=verdict.qsnr,
            bytes_after=size,
            speedup=verdict.speedup,
            verdict=sized(verdict, context.loaded.size, size),
            _edit=edit,
        )

    def fork(self, options: Mapping[str, Any]) -> ModelContext:
        """A context that reads the cache of the call, but does not replace what is in it."""
        return ModelContext(*self._context.sources, options, self._context.cache.fork())

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self._context)

    def _keeps_the_rest(self, edit: RecipeEdit) -> bool:
        """Whether `quantize` with this edit would give the finished recipe and a few overrides.

        The default pipeline looks at the user's overrides only if it fits the layers. `--repair`
        and `--rounding` do under `--plain`, and calibration alone gives a 16-bit activation a range
        with more headroom.
        """
        options, recipe = self._options, self.start.recipe
        if not edit.is_for_nodes or self.start.is_fitted:
            return False
        if not is_default(options):
            return not (
                options.get("repair")
                or options.get("rounding")
                or options.get("steps")
                or edit.widen
            )
        is_repaired = bool(recipe.weight_scales or recipe.adjustments or recipe.bias_corrections)
        return is_repaired or not (edit.widen and recipe.ranges)

    def _overridden(self, context: ModelContext, options: Mapping[str, Any]) -> Repaired:
        """The finished recipe with the overrides that `options` ask for."""
        overrides = choose_recipe(context, options).node_overrides
        recipe = self.start.with_overrides(overrides).recipe
        quantizers = Simulator(context, recipe).plan(recipe).quantizers
        is_ranged = any(quantizer.format.needs_range for quantizer in quantizers)
        if options.get("plain") and options.get("recipe") is None and not is_ranged:
            recipe = replace(recipe, ranges={}, seen="")  # no sample has shaped this model
        return replace(self.start, recipe=recipe)
