"""What to do when several models, taken as a whole, fall short."""

from dataclasses import replace
from typing import Any

from qanalyze.commands.common.command_words import arguments, free_output
from qanalyze.commands.common.shortfalls import falls_short, pointing_to_stats
from qanalyze.commands.several.parts import WEIGHTS_ONLY, Call
from qanalyze.findings.alternatives import whole_alternatives
from qanalyze.findings.fixes import capitalized
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES
from qanalyze.recipes.targets import load_target
from qanalyze.results.findings import Suggestion
from qanalyze.results.parts import PartsResult


def with_advice(call: Call, result: Any, *, parts_are_tried: bool) -> Any:
    """`quantize` ends with the `stats` command, as it does for one model.

    With `parts_are_tried`, `stats` tries alternatives for each model. Otherwise it lists those for
    the whole folder, untried.
    """
    if not isinstance(result, PartsResult) or not result.verdict or not falls_short(result.verdict):
        return result
    if call.command == "quantize":
        goal = "more accurate" if parts_are_tried else None
        suggestion = pointing_to_stats((call.model, call.data), call.options, goal)
        return replace(result, suggestions=[suggestion])
    if call.command == "stats" and not parts_are_tried and not result.verdict.looks_good:
        return replace(result, suggestions=_untried(call))
    return result


def _untried(call: Call) -> list[Suggestion]:
    """The two alternatives that suit a decoder: the default's repairs, and only the weights."""
    target, suggestions = load_target(call.get("target")), list[Suggestion]()
    # The parts may differ in their schemes, so each is named as if it had the default.
    usual = target.nearest(SCHEMES[DEFAULT_SCHEME])
    present = arguments("quantize", (call.model, call.data), call.options)
    for remedy in whole_alternatives(call.options, usual, target):
        args = arguments("quantize", (call.model, call.data), remedy.edit.applied_to(call.options))
        if remedy.edit.scheme not in (None, WEIGHTS_ONLY) or (args and args == present):
            continue
        advice = f"Or {remedy.advice}" if suggestions else capitalized(remedy.advice)
        suggestions.append(
            Suggestion(
                text=f"{advice} (untried)",
                flags=remedy.edit.flags,
                args=args and [*args, "-o", free_output(call.model)],
            )
        )
    return suggestions
