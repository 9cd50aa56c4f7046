"""From the user's options to the list of steps that improve a recipe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qanalyze.algorithms.awq import AWQ
from qanalyze.algorithms.bias_correction import BiasCorrection
from qanalyze.algorithms.clipping import Clipping
from qanalyze.algorithms.default import DEFAULT_STEPS, FORCED_GPTQ, REPAIRS
from qanalyze.algorithms.fallback import Fallback, FreeFallback, FullFallback
from qanalyze.algorithms.fit import LayerFit
from qanalyze.algorithms.reader_ranges import ReaderRanges
from qanalyze.algorithms.rounding import GPTQ
from qanalyze.algorithms.step import Step
from qanalyze.algorithms.widening import WIDE, Widening, head_nodes
from qanalyze.commands.options import is_default
from qanalyze.context.model import ModelContext
from qanalyze.data.synthetic import is_cache
from qanalyze.errors import OptionError, listing
from qanalyze.evaluate.evaluator import decision_of
from qanalyze.graph.names import comma_separated
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import Recipe
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES
from qanalyze.recipes.targets import CPU

_IN_A_PROGRAM = FullFallback(min_speedup=2.0)
"""The errors of a program's models add up, and one wrong character changes a whole line. So the
activations of a recorded model are quantized only where that should gain much speed."""
_WIDENING_IN_A_PROGRAM = Widening(bits=16, max_growth=1 / 3, min_worth=0)
"""For the same reason, its most sensitive weights get 16 bits. It then has about a third of its
float size, and not a quarter."""


def choose_steps(
    context: ModelContext,
    recipe: Recipe,
    options: Mapping[str, Any],
    *,
    fallback: bool = True,
    fit: bool = True,
) -> list[Step]:
    """Those of the default model or of `--repair`, as the other options change them.

    Without `fallback`, every activation keeps its format. Without `fit`, no layer makes up the
    error of another, so that each can be changed alone.
    """
    repairs, added = _repairs(context, options), _user_steps(context, options.get("steps"))
    is_forced = _forces_gptq(context, recipe, options)
    if is_default(options) and recipe.default.weights.type == "int" and context.has_samples:
        unwanted = _unwanted(context, recipe, options, fallback=fallback)
        steps = [step for step in DEFAULT_STEPS if not isinstance(step, unwanted)]
        if context.recorded is not None and not options.get("scheme"):
            steps = [_IN_A_PROGRAM if step == FullFallback() else step for step in steps]
        if _may_widen_in_a_program(context, recipe, options):
            steps.insert(steps.index(AWQ()) + 1, _WIDENING_IN_A_PROGRAM)
    else:
        steps = repairs
    if is_forced:
        steps = [step for step in steps if not isinstance(step, GPTQ)]
        later = (at for at, step in enumerate(steps) if isinstance(step, BiasCorrection))
        steps.insert(next(later, len(steps)), FORCED_GPTQ)
    taken: set[int] = set()
    for step in added:
        alike = (at for at, old in enumerate(steps) if isinstance(step, type(old)))
        at = next((at for at in alike if at not in taken), len(steps))
        steps[at : at + 1] = [step]
        taken.add(at)
    steps = [step for step in steps if step.min_gain < math.inf]
    steps = [step for step in steps if fit or not isinstance(step, LayerFit)]
    # Without a float tensor to judge by, a step that the user has asked for says so when it runs.
    return steps if repairs or added or (steps and decision_of(context).tensors) else []


def fits_layers(context: ModelContext, recipe: Recipe, steps: Sequence[Step]) -> bool:
    """Whether these steps would fit each layer to the error of those before it."""
    return any(isinstance(step, LayerFit) and step.runs_on(context, recipe) for step in steps)


def with_wide_head(context: ModelContext, recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    """`recipe` with 8 bits for the head of a 4-bit language model, and any other as it is."""
    if not _may_widen(context, recipe, options) or context.language is None:
        return recipe
    wide = dict.fromkeys(head_nodes(context.nested, context.language.logits), WIDE)
    return replace(recipe, node_overrides=wide | recipe.node_overrides)


def _repairs(context: ModelContext, options: Mapping[str, Any]) -> list[Step]:
    names = comma_separated(options.get("repair"))
    for name in set(names) - REPAIRS.keys():
        raise OptionError(f"there is no repair {name!r}. Choose from {listing(REPAIRS)}.")
    if names and not context.has_samples:
        raise OptionError("--repair measures what helps, so it needs samples. Pass --data.")
    return [step for name in REPAIRS if name in names for step in REPAIRS[name]]


def _user_steps(context: ModelContext, given: Any) -> list[Step]:
    steps: list[Step] = (
        [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    )
    if wrong := [step for step in steps if not isinstance(step, Step)]:
        raise OptionError(
            f"steps holds {wrong[0]!r:.60}, which is not an instance of qanalyze.steps.Step. Pass "
            "a list such as steps=[qanalyze.steps.Clipping(min_gain=0.1)]."
        )
    if steps and not context.has_samples:
        raise OptionError("a step is kept only if it helps, so steps needs samples. Pass data.")
    return steps


def _forces_gptq(context: ModelContext, recipe: Recipe, options: Mapping[str, Any]) -> bool:
    rounding, scheme = options.get("rounding"), recipe.default
    if rounding not in (None, "nearest", "gptq"):
        raise OptionError(f"--rounding is {rounding!r}. Choose nearest or gptq.")
    if rounding == "gptq" and not context.has_samples:
        raise OptionError(
            "--rounding gptq learns from the inputs, so it needs samples. Pass --data."
        )
    if rounding == "gptq" and scheme.weights.type != "int":
        raise OptionError(
            f"--rounding gptq is for integer weights, not {scheme.name}. Leave it out."
        )
    return bool(rounding == "gptq")


def _unwanted(
    context: ModelContext, recipe: Recipe, options: Mapping[str, Any], *, fallback: bool
) -> tuple[type[Step], ...]:
    """The kinds of step that would overrule an option, or that the target has no use for."""
    kinds: list[type[Step]] = []
    sets_ranges = options.get("calibrator") is not None or options.get("percentile") is not None
    if sets_ranges:
        kinds += [ReaderRanges, Clipping]
    target = context.target
    is_usual = recipe.default == target.nearest(SCHEMES[DEFAULT_SCHEME]) and not options.get("ops")
    if sets_ranges or not (fallback and is_usual and target.fallback):
        kinds += [Fallback, FreeFallback, FullFallback]
    if options.get("activation_bits") is not None:
        kinds.append(FullFallback)
    if not _may_widen(context, recipe, options):
        kinds.append(Widening)
    if options.get("rounding") == "nearest":
        kinds += [LayerFit, GPTQ]
    return tuple(kinds)


def _may_widen(context: ModelContext, recipe: Recipe, options: Mapping[str, Any]) -> bool:
    """Whether some weights may get more bits than their scheme has."""
    scheme, is_free = recipe.default, is_default(options) and options.get("weight_bits") is None
    is_narrow = scheme.activations == FLOAT and scheme.weights.bits <= 4
    return is_free and is_narrow and context.target.runs(SCHEMES["w8"])


def _may_widen_in_a_program(
    context: ModelContext, recipe: Recipe, options: Mapping[str, Any]
) -> bool:
    """Not in a decoder, whose speed depends on the size of its weights."""
    if context.recorded is None or any(map(is_cache, context.data.inputs)):
        return False
    has_8_bits = recipe.default in (SCHEMES[DEFAULT_SCHEME], SCHEMES["w8"])
    return has_8_bits and options.get("weight_bits") is None and context.target == CPU
