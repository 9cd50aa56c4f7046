"""The "What to do" of `stats` and `compare`.

The whole alternatives are tried, and ranked together with the fixes of the findings.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from qanalyze.commands.common.command_words import arguments, free_output
from qanalyze.commands.common.fix_trials import (
    FixTrials,
    edited_arguments,
    edited_options,
    needs_samples,
)
from qanalyze.commands.common.shortfalls import about_the_data, falls_short
from qanalyze.context.model import ModelContext
from qanalyze.evaluate.evaluator import decision_of
from qanalyze.findings.alternatives import whole_alternatives
from qanalyze.findings.fixes import capitalized
from qanalyze.findings.profile import Remedy
from qanalyze.findings.ranking import OptionRanking
from qanalyze.findings.wording import figures
from qanalyze.results.findings import NO_EDIT, CombinedFix, Finding, FixOption, Suggestion
from qanalyze.results.stats import StatsResult
from qanalyze.results.verdict import Verdict
from qanalyze.shell import command_line


def ranking_for(result: StatsResult) -> OptionRanking:
    """Compares options with the model of this result."""
    verdict = result.verdict or Verdict()
    start = FixOption(
        flags=[],
        qsnr=verdict.qsnr,
        bytes_after=result.bytes_after,
        speedup=verdict.speedup,
        verdict=verdict,
    )
    return OptionRanking(start, is_slow=result.unfused is not None)


def with_commands(context: ModelContext, options: Mapping[str, Any], finding: Finding) -> Finding:
    """The finding with a whole command for each suggestion that is a change of our options."""
    tried = {option._edit: option.args for option in finding.options}
    is_random = not (context.has_data or context.has_stand_ins)

    def completed(suggestion: Suggestion) -> Suggestion:
        if not (edit := suggestion._edit):
            return suggestion
        if is_random and edit.acc_bits is None and needs_samples(context, options, edit):
            # `quantize` would refuse the command, and we cannot name the user's samples.
            return replace(suggestion, text=f"{suggestion.text}, and pass samples with --data")
        args = tried.get(edit) or edited_arguments(context, options, edit)
        return replace(suggestion, args=_with_output(context, args))

    return replace(finding, suggestions=list(map(completed, finding.suggestions)))


def _with_output(context: ModelContext, args: list[str] | None) -> list[str] | None:
    if args is None or args[0] == "stats":
        return args
    return [*args, "-o", free_output(context.sources[0])]


@dataclass
class NextSteps:
    """The advice on one result, whose findings have been tried."""

    context: ModelContext
    options: Mapping[str, Any]
    result: StatsResult
    trials: FixTrials
    may_start_over: bool
    """Whether a model may be calibrated and repaired anew, as every alternative is."""

    def added_to_result(self, together: FixOption | None) -> StatsResult:
        """The result with its advice. `together` is the best fixes of its findings."""
        ranking, result = self._ranking, self.result
        wanted = self._worth_trying()
        # One more run of all the steps is all that a very large model is worth.
        count = 1 if self.context.runtime.low_memory else len(wanted)
        made = list(self._attempts(wanted[:count]))
        helpful = list(filter(ranking.helps, made))
        for_nodes = [option for finding in result.findings for option in finding.options]
        for_nodes += [together] if together else []
        # The fixes of another tool's model are made with that tool, and stay in their findings.
        is_ours = result.coverage is None
        choices = ranking.ranked([*helpful, *(for_nodes if is_ours else ())], helpful)
        useless = [option for option in ranking.ranked(made) if option not in helpful]
        best = choices[0] if choices else together
        alternatives = [*(option for option in choices if option in helpful), *useless]
        if choices:
            leading = [self._offer(choices[0], "best_fix")]
        else:
            leading = self._no_gain(has_untried=len(wanted) > count)
        return replace(
            result,
            findings=[self._shortened(finding, choices) for finding in result.findings],
            best_fix=None if best is None else self._applicable(best),
            alternatives=list(map(self._applicable, alternatives)),
            suggestions=[*leading, *about_the_data(self.context, self._verdict)],
            other_suggestions=[
                *self._others(alternatives, choices),
                *self._untried(wanted[count:]),
            ],
        )

    def _attempts(self, remedies: Sequence[Remedy]) -> Iterator[FixOption]:
        """Two alternatives may give one model, as where the default quantizes only the weights."""
        seen = set()
        for remedy in remedies:
            option = self.trials.attempt(remedy.edit)
            if option is not None and (option.qsnr, option.bytes_after) not in seen:
                seen.add((option.qsnr, option.bytes_after))
                yield replace(option, advice=remedy.advice)

    def _shortened(self, finding: Finding, choices: Sequence[FixOption]) -> Finding:
        """The finding shows its first fix, and of the others those that the best choice leaves."""
        outdone = {o._edit for o in finding.options[1:] if self._is_outdone(o, choices)}
        return replace(
            finding, suggestions=[s for s in finding.suggestions if s._edit not in outdone]
        )

    def _is_outdone(self, option: FixOption, choices: Sequence[FixOption]) -> bool:
        return bool(choices) and option != choices[0] and self._ranking.outdoes(choices[0], option)

    def _others(
        self, alternatives: Sequence[FixOption], choices: Sequence[FixOption]
    ) -> Iterator[Suggestion]:
        """The other alternatives: first those with an advantage, each with its command."""
        rejected = []
        for at, option in enumerate(alternatives):
            told = f"{option.advice} ({figures(option, self._ranking)})"
            if option not in choices:
                rejected.append(Suggestion(text=f"It does not help to {told}"))
            elif self._is_outdone(option, choices):
                rejected.append(
                    Suggestion(text=f"This has no advantage over the first choice: {told}")
                )
            elif option != choices[0]:
                yield self._offer(option, f"alternatives[{at}]")
        yield from rejected

    @cached_property
    def _ranking(self) -> OptionRanking:
        return ranking_for(self.result)

    @property
    def _verdict(self) -> Verdict:
        return self.result.verdict or Verdict()

    @cached_property
    def _may_try(self) -> bool:
        """Whether other models can be made and judged beside this one."""
        coverage = self.result.coverage
        is_whole = self.options.get("limit") is None
        is_quantized = coverage is None or coverage.form != "float"
        can_judge = bool(decision_of(self.context, self.options["output"]).tensors)
        return self.may_start_over and is_whole and is_quantized and can_judge

    def _worth_trying(self) -> list[Remedy]:
        """Every alternative for a model that looks bad, and fewer as it lacks less."""
        result, verdict, context = self.result, self._verdict, self.context
        if not self._may_try:
            return []
        scheme = result.recipe.default if result.recipe and result.coverage is None else None
        found = whole_alternatives(self.options, scheme, context.target)
        if not verdict.looks_good:
            return found
        if self._ranking.is_slow:
            return [remedy for remedy in found if remedy.edit.scheme != "w8a16"]
        if falls_short(verdict):
            return [remedy for remedy in found if remedy.edit.scheme in (None, "w8")]
        # A good model keeps its scheme, but may have been kept from the default's repairs.
        return [r for r in found if result.findings and r.keeps_scheme]

    def _applicable(self, option: FixOption) -> CombinedFix:
        words = _with_output(self.context, option.args)
        command = None if words is None else command_line(["qanalyze", *words])
        return CombinedFix(**vars(option), command=command)

    def _offer(self, option: FixOption, attribute: str) -> Suggestion:
        """`attribute` is where the result holds the option, for a user in Python."""
        advice = option.advice
        for rank, finding in enumerate(self.result.findings, start=1):
            if any(option is listed for listed in finding.options):
                advice = f"as for finding {rank}, {advice}"
        text = f"{capitalized(advice)} ({figures(option, self._ranking)})"
        if option.args is None:
            return Suggestion(text=f"{text}. `result.{attribute}.apply()` makes that model")
        return Suggestion(text=text, args=_with_output(self.context, option.args))

    def _no_gain(self, *, has_untried: bool) -> list[Suggestion]:
        if not self._may_try or not (falls_short(self._verdict) or self._ranking.is_slow):
            return []
        subject = "Nothing that was tried" if has_untried else "No other way to quantize this model"
        text = f"{subject} gains more than the noise of the measurement."
        if not self.context.has_data:
            return [Suggestion(text=f"{text} With --data, `qanalyze tune` searches further")]
        options = edited_options(self.options, NO_EDIT)
        if self.result.coverage is not None:
            options["recipe"] = None
        args = _with_output(self.context, arguments("tune", self.context.sources, options))
        return [Suggestion(text=f"{text} `tune` searches further", args=args)]

    def _untried(self, remedies: Sequence[Remedy]) -> Iterator[Suggestion]:
        for remedy in remedies:
            args = edited_arguments(self.context, self.options, remedy.edit)
            yield Suggestion(
                text=f"{capitalized(remedy.advice)} (untried, as the model is large)",
                flags=remedy.edit.flags,
                args=_with_output(self.context, args),
            )
