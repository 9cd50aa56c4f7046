"""Trying the fixes of the leading findings, each as the whole model that it would give."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from operator import or_
from typing import Protocol

from qanalyze.findings.account import SENSITIVE, SPREAD
from qanalyze.findings.causes import HIDDEN, SLOW, Diagnosis, diagnose, untried
from qanalyze.findings.fixes import KEEP_IN_FLOAT, joined, may_be_float, patterns, suitable
from qanalyze.findings.profile import ErrorProfile, Remedy
from qanalyze.greedy import Upgrade, best_upgrades
from qanalyze.results.findings import NO_EDIT, CombinedFix, Finding, FixOption, RecipeEdit

_TRIALS = (5, 2, 1)
"""For each of the leading findings."""
_LEAST_GAIN, _LEAST_SPEEDUP, _SAME_SPEED = 0.3, 1.1, 0.02
_FIXED_SHARE, _MOST_WORK, _LEAST_HARM = 0.9, 0.24, 0.005
"""A fix takes nodes until it has that share of the harm, or would pass that of the matrix work."""
_OVERHEAD = 0.005
"""What mending any node costs besides its own work, as a share of the matrix work."""
_FREE = 0.1
"""Options rank by their dB over this, plus the shares that they add to the size and the time."""
_ENOUGH = 30.0
"""More dB than this count for no more, or the float model would always be the best fix."""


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
        start: FixOption,
        trials: Trials,
        work: Mapping[str, float],
        most: int,
    ) -> None:
        """`start` is the model as it is, and `work` each node's share. `most` limits the trials."""
        self._profile, self._start, self._trials, self._work = profile, start, trials, work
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

    def combined(self) -> CombinedFix | None:
        """Each finding's best option together, if that beats the best one alone."""
        options = [f.options[0] for f in self.findings if f.options and f.cause != SLOW]
        if not options:
            return None
        best = max(options, key=self._gain)
        together = reduce(or_, (option._edit for option in options))
        is_more = together != best._edit
        whole = self._trials.attempt(together) if is_more else None
        if whole is not None and self._gain(whole) >= self._gain(best) + _LEAST_GAIN:
            best = whole
        return CombinedFix(**vars(replace(best, advice=self._figures(best))))

    def _tried(self, diagnosis: Diagnosis, count: int) -> Finding:
        profile, names = self._profile, self._nodes(diagnosis)
        finding, options = untried(profile, diagnosis, names), []
        candidates = self._candidates(diagnosis, names, finding)
        remedies = [r for r in candidates if self._trials.is_affordable(r.edit)][:count]
        for remedy in remedies:
            self._left -= 1
            option = self._trials.attempt(remedy.edit)
            if option is not None and self._helps(option, diagnosis):
                options.append(replace(option, advice=remedy.advice))
        if not remedies:
            return finding
        options.sort(key=lambda o: -(o.speedup or 0 if diagnosis.cause == SLOW else self._worth(o)))
        finding = replace(finding, options=options, tried=True)
        if not profile.is_ours:
            told = [
                f"In a simulation of that model, keeping them in float gave {self._figures(o)}."
                for o in options
            ]
            return replace(
                finding,
                fix="\n".join([finding.fix, *told]),
                tried=bool(options) or not diagnosis.fault,
            )
        lines = [f"{o.advice} ({self._figures(o)}): {shlex.join(o.flags)}" for o in options]
        lines += [
            f"{r.advice} (untried): {shlex.join(r.edit.flags)}"
            for r in candidates
            if not self._trials.is_affordable(r.edit)
        ]
        if diagnosis.fault:  # a setting of the runtime, say
            lines += [
                r.advice for r in suitable(profile, diagnosis.symptoms[0].remedies) if not r.edit
            ]
        fix = joined(lines) or "No fix that was tried helps. `qanalyze tune` searches further."
        edit = options[0]._edit if options else NO_EDIT
        return replace(finding, fix=fix, flags=edit.flags, _edit=edit)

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
                Remedy("quantize only the weights", RecipeEdit(float_activations=globs))
            )
        if any((row.format or "").startswith("int") for row in rows) and not diagnosis.fault:
            remedies.append(Remedy("give them more bits", RecipeEdit(widen=globs)))
        if may_be_float(profile) and rows:
            remedies.append(Remedy(KEEP_IN_FLOAT, RecipeEdit(exclude=globs)))
        return remedies

    def _gain(self, option: FixOption) -> float:
        before, after = (-math.inf if x.qsnr is None else x.qsnr for x in (self._start, option))
        return 0.0 if before == after else after - before

    def _slowdown(self, option: FixOption) -> float | None:
        before, after = self._start.speedup, option.speedup
        return before / after - 1 if before and after else None

    def _helps(self, option: FixOption, diagnosis: Diagnosis) -> bool:
        if diagnosis.cause == SLOW:
            return 1 + (self._slowdown(option) or 0) < 1 / _LEAST_SPEEDUP
        return self._gain(option) >= _LEAST_GAIN

    def _worth(self, option: FixOption) -> float:
        growth = (option.bytes_after or 0) / (self._start.bytes_after or 1) - 1
        cost = _FREE + max(growth, 0) + max(self._slowdown(option) or 0, 0)
        return min(self._gain(option), _ENOUGH) / cost

    def _figures(self, option: FixOption) -> str:
        """Such as "+6.2 dB, +0.1 MB, 3% slower"."""
        gain, added = self._gain(option), (option.bytes_after or 0) - (self._start.bytes_after or 0)
        unit, size = ("MB", 1e6) if (self._start.bytes_after or 0) >= 1e6 else ("kB", 1e3)
        quality = (
            f"{gain:+z.1f} dB"
            if math.isfinite(gain)
            else "exact"
            if option.qsnr == math.inf
            else f"to {option.qsnr or 0:.1f} dB"
        )
        parts = [quality, f"{added / size:+z.1f} {unit}"]
        if (slowdown := self._slowdown(option)) is not None:
            change = slowdown if slowdown >= 0 else -slowdown / (1 + slowdown)
            way = "slower" if slowdown >= 0 else "faster"
            parts.append(f"{change:.0%} {way}" if change >= _SAME_SPEED else "as fast")
        return ", ".join(parts)
