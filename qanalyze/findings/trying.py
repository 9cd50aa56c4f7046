"""Trying the fixes of the leading findings, each as the whole model that it would give."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_
from typing import Protocol

from qanalyze.findings.account import SENSITIVE, SPREAD
from qanalyze.findings.causes import HIDDEN, SLOW, Diagnosis, diagnose, untried
from qanalyze.findings.fixes import KEEP_IN_FLOAT, fix_fields, may_be_float, patterns, suitable
from qanalyze.findings.profile import ErrorProfile, Remedy
from qanalyze.findings.ranking import OptionRanking
from qanalyze.findings.wording import figures
from qanalyze.greedy import Upgrade, best_upgrades
from qanalyze.results.findings import NO_EDIT, Finding, FixOption, RecipeEdit

_TRIALS = (5, 2, 1)
"""For each of the leading findings."""
_LEAST_EXTRA = 0.3
"""In dB. Several fixes together must gain this much more than the best one alone."""
_FIXED_SHARE, _MOST_WORK, _LEAST_HARM = 0.9, 0.24, 0.005
"""A fix takes nodes until it has that share of the harm, or would pass that of the matrix work."""
_OVERHEAD = 0.005
"""What mending any node costs besides its own work, as a share of the matrix work."""


class Trials(Protocol):
    """Makes and judges the models that edits give."""

    def is_affordable(self, edit: RecipeEdit) -> bool:
        """Whether an edit may be tried."""

    def attempt(self, edit: RecipeEdit) -> FixOption | None:
        """The figures of the edited model, or None if it cannot be made."""


class FixSearch:
    """The findings of one result whose nodes have a measured harm."""

    def __init__(
        self,
        profile: ErrorProfile,
        ranking: OptionRanking,
        trials: Trials,
        work: Mapping[str, float],
        most: int,
    ) -> None:
        """`work` has each node's share of the multiply-accumulates. `most` limits the trials."""
        self._profile, self._ranking, self._trials, self._work = profile, ranking, trials, work
        self._left = most

    @cached_property
    def findings(self) -> list[Finding]:
        """Without those whose every fix failed, unless they are faults or the only account."""
        found: list[Finding] = []
        trials = iter(_TRIALS)
        for diagnosis in diagnose(self._profile):
            count = 0 if diagnosis.cause in HIDDEN else min(next(trials, 0), self._left)
            finding = self._tried(diagnosis, count) if count else untried(self._profile, diagnosis)
            stays = diagnosis.fault or diagnosis.cause in (SENSITIVE, SPREAD)
            is_needed = (
                not found and (verdict := self._profile.result.verdict) and not verdict.looks_good
            )
            if finding.options or not finding.tried or stays or is_needed:
                found.append(finding)
        return found

    def combined(self) -> FixOption | None:
        """Each finding's best option together, if that beats the best one alone."""
        options = [f.options[0] for f in self.findings if f.options and f.cause != SLOW]
        if not options:
            return None
        gain = self._ranking.gain
        best = max(options, key=gain)
        together = reduce(or_, (option._edit for option in options))
        whole = self._trials.attempt(together) if together != best._edit else None
        if whole is not None and gain(whole) >= gain(best) + _LEAST_EXTRA:
            return replace(whole, advice="apply the first fix of each finding")
        return best

    def _tried(self, diagnosis: Diagnosis, count: int) -> Finding:
        profile, ranking, names = self._profile, self._ranking, self._nodes(diagnosis)
        finding, options = untried(profile, diagnosis, names), []
        candidates = self._candidates(diagnosis, names, finding)
        remedies = [r for r in candidates if self._trials.is_affordable(r.edit)][:count]
        helps = ranking.is_faster if diagnosis.cause == SLOW else ranking.is_more_accurate
        for remedy in remedies:
            self._left -= 1
            option = self._trials.attempt(remedy.edit)
            if option is not None and helps(option):
                options.append(replace(option, advice=remedy.advice))
        if not remedies:
            return finding
        options = ranking.ranked(options)
        if not profile.is_ours:
            # The speed of our copy says little of the other tool's model.
            told = figures(replace(options[0], speedup=None), ranking) if options else None
            is_tried = bool(options) or not diagnosis.fault
            return replace(
                untried(profile, diagnosis, names, told), options=options, tried=is_tried
            )
        lines = [(f"{o.advice} ({figures(o, ranking)})", o._edit) for o in options]
        lines += [
            (f"{remedy.advice} (untried)", remedy.edit)
            for remedy in candidates
            if not self._trials.is_affordable(remedy.edit)
        ]
        if diagnosis.fault:  # a setting of the runtime, say
            others = suitable(profile, diagnosis.symptoms[0].remedies)
            lines += [(remedy.advice, NO_EDIT) for remedy in others if not remedy.edit]
        lines = lines or [("no fix that was tried here gains more than the noise", NO_EDIT)]
        edit = options[0]._edit if options else NO_EDIT
        return replace(
            finding, **fix_fields(lines), options=options, tried=True, flags=edit.flags, _edit=edit
        )

    def _nodes(self, diagnosis: Diagnosis) -> list[str]:
        """The nodes to mend: the most harmful, and then those that do most harm for their work."""
        harm, ranked = self._profile.harm, self._profile.by_harm(diagnosis.sources)
        if diagnosis.fault or not ranked:
            return ranked
        chosen, total = ranked[:1], sum(map(harm, ranked))
        most_work = math.inf if len(ranked) < 1 / _MOST_WORK else _MOST_WORK

        def offers(name: str) -> Iterator[Upgrade[str]]:
            fits = sum(self._work.get(node, 0) for node in (*chosen, name)) <= most_work
            if fits and name not in chosen and harm(name) > _LEAST_HARM * total:
                yield Upgrade(name, harm(name), self._work.get(name, 0) + _OVERHEAD)

        for upgrade in best_upgrades(ranked, offers):
            if sum(map(harm, chosen)) >= _FIXED_SHARE * total:
                break
            chosen.append(upgrade.choice)
        return chosen

    def _candidates(
        self, diagnosis: Diagnosis, names: Sequence[str], finding: Finding
    ) -> list[Remedy]:
        """The fixes to try, the likeliest first."""
        profile = self._profile
        if not profile.is_ours:
            return [Remedy(KEEP_IN_FLOAT, finding._edit)] if finding._edit else []
        weighted = {name for weight in profile.result.weights for name in weight.nodes}
        local = self._overrides(diagnosis, set(names), weighted)
        remedies = [r for r in suitable(profile, diagnosis.symptoms[0].remedies) if r.edit]
        if local and diagnosis.cause != SPREAD:  # more bits for every node are no fix for a few
            remedies = [r for r in remedies if not (r.edit.weight_bits or r.edit.activation_bits)]
        if diagnosis.cause == SENSITIVE and len(weighted) > 1 / _MOST_WORK:
            remedies = []
        first, later = [r for r in remedies if r.first], [r for r in remedies if not r.first]
        return [*first, *local[:1], *later, *local[1:]]

    def _overrides(self, diagnosis: Diagnosis, names: set[str], weighted: set[str]) -> list[Remedy]:
        """The fixes that change only these nodes. Those in `weighted` have a weight."""
        profile, remedies = self._profile, []
        in_order = dict.fromkeys(row.name for row in profile.result.nodes if row.name in names)
        rows, globs = [profile.rows[name] for name in in_order], patterns(profile, list(in_order))
        weights_share = profile.result.weights_share or 0
        by_weights = weights_share > 0.5 or diagnosis.cause == "weight-channel-spread"
        is_rounded = any(row.quantizers and row.name in weighted for row in rows)
        if may_be_float(profile) and is_rounded and not by_weights:
            remedies.append(
                Remedy(
                    "quantize only the weights of these nodes", RecipeEdit(float_activations=globs)
                )
            )
        if any((row.format or "").startswith("int") for row in rows) and not diagnosis.fault:
            remedies.append(Remedy("give these nodes more bits", RecipeEdit(widen=globs)))
        if may_be_float(profile) and rows:
            remedies.append(Remedy(KEEP_IN_FLOAT, RecipeEdit(exclude=globs)))
        return remedies
