"""Spending a budget: allocate, code, check against the real file or output, and confirm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.compress.budget.ledger import Ledger
from qanalyze.analysis.compress.budget.menu import method_of
from qanalyze.analysis.compress.budget.moments import Moments
from qanalyze.analysis.compress.budget.probe import Probe
from qanalyze.analysis.compress.budget.roles import Roles
from qanalyze.analysis.compress.budget.sites import site_of
from qanalyze.analysis.compress.build import Build
from qanalyze.analysis.compress.choice import NO_SHRINK, Choice
from qanalyze.analysis.compress.plan import Plan
from qanalyze.analysis.compress.request import Request
from qanalyze.analysis.compress.result import CurvePoint
from qanalyze.analysis.compress.weights import Weight
from qanalyze.analysis.outputs import OutputRow, worst_qsnr
from qanalyze.analysis.sizes import parse_size
from qanalyze.analysis.subject import Subject
from qanalyze.codecs.fitting import Fit
from qanalyze.errors import listing
from qanalyze.metrics.figures import qsnr_of

_ROUNDS = 6
_CLOSE_SIZE = 0.998  # of the budget
_CLOSE_DECIBELS = 0.25
_MARGIN_DECIBELS = (0.1, 1.0)  # two standard errors of the trial samples, within these bounds
_CURVE_POINTS = 48
_SURVEY_BITS = (2.5, 6.0)  # styles are compared within this range, where noise is still additive
_USUAL_BITS = 4.5
_NO_DATA = (
    "Without --data the bits were allocated by each weight's own error, which says little about "
    "the output. Pass samples with --data."
)


@dataclass(frozen=True)
class _Attempt:
    picks: Sequence[int]
    fits: dict[int, Fit]
    build: Build


def plan_budget(
    subject: Subject,
    source: ir.Model,
    weights: Sequence[Weight],
    request: Request,
    outputs: Sequence[str],
) -> Plan:
    """Meet `request.max_size` or `request.min_output_qsnr`, or come as near as possible."""
    search = _Search(subject, source, weights, request, outputs)
    if request.max_size is not None:
        return search.to_size(parse_size(request.max_size, subject.loaded.size))
    assert request.min_output_qsnr is not None
    return search.to_quality(request.min_output_qsnr)


class _Search:
    def __init__(
        self,
        subject: Subject,
        source: ir.Model,
        weights: Sequence[Weight],
        request: Request,
        outputs: Sequence[str],
    ) -> None:
        self._subject, self._source, self._weights = subject, source, weights
        self._request, self._outputs = request, outputs
        self._roles = Roles.of(subject.data) if outputs else None
        self._notes = [_NO_DATA] if self._roles is None else list(self._roles.notes)

    @cached_property
    def _probe(self) -> Probe | None:
        if self._roles is None:
            return None
        names = [weight.name for weight in self._weights]
        return Probe(self._subject, self._source, names, self._outputs, self._roles.trial)

    @cached_property
    def _ledger(self) -> Ledger:
        observable = () if self._roles is None else self._subject.reference.stage
        sites = [site_of(weight, observable) for weight in self._weights]
        moments = Moments(self._subject, self._roles)
        return Ledger(sites, moments, self._probe, self._request, self._subject.runtime.workers)

    def to_size(self, budget: int) -> Plan:
        """The least noise in a file of at most `budget` bytes."""
        ledger = self._ledger
        fixed = max(self._subject.loaded.size - sum(w.array.nbytes for w in self._weights), 0)
        bits = 8 * (budget - fixed) / max(sum(w.array.size for w in self._weights), 1)
        ledger.survey(float(np.clip(bits, *_SURVEY_BITS)))
        attempt = self._attempt(ledger.allocator().within(budget - fixed), remeasure=True)
        best, room = attempt, math.inf
        for turn in range(4 * _ROUNDS):
            allocator = ledger.allocator()
            wish = budget - self._fixed(attempt)
            over = attempt.build.size - budget
            # While nothing has fitted, aim ever lower: the bytes that tensors share vary a little.
            room = min(wish, room - over * 2**turn / 64) if best.build.size > budget else wish
            picks = allocator.within(room)
            if picks != attempt.picks:
                attempt = self._attempt(picks)
                best = min(best, attempt, key=lambda own: self._rank(own, budget))
            elif over <= 0 or picks == allocator.smallest:
                break
            close = _CLOSE_SIZE * budget <= attempt.build.size <= budget
            if best.build.size <= budget and (close or turn >= _ROUNDS):
                break
        missed = None
        if best.build.size > budget:
            missed = (
                f"the smallest file has {best.build.size:,} bytes, and --max-size allows "
                f"{budget:,}. Allow more{'' if self._request.archive else ', or write a .qnz'}."
            )
        return replace(self._plan(best, self._confirm(best)), max_size=budget, missed=missed)

    def _rank(self, attempt: _Attempt, budget: int) -> tuple[int, float]:
        return max(attempt.build.size - budget, 0), self._estimate(attempt)

    def to_quality(self, target: float) -> Plan:
        """The smallest file whose worst output reaches `target` dB."""
        ledger = self._ledger
        ledger.survey(_USUAL_BITS)
        self._attempt(ledger.allocator().reaching(10 ** (-target / 10)), remeasure=True)
        aim = target
        for retry in range(_ROUNDS):
            attempt = self._reach(aim)
            if attempt.build.size >= self._subject.loaded.size:  # decoders outweigh tiny tensors
                attempt = min(
                    attempt,
                    self._attempt(ledger.allocator().reaching(0)),
                    key=lambda own: own.build.size,
                )
            rows = self._confirm(attempt)
            reached = worst_qsnr(rows)
            if reached is None or reached >= target or not attempt.fits:
                break
            aim += target - reached + _CLOSE_DECIBELS * 2**retry if reached > 0 else 10
        if retry:
            self._notes.append(
                "The first choice fell short on the confirming samples, so the aim was raised "
                f"to {aim:.1f} dB. They have had that much influence on the search."
            )
        missed = None
        if reached is None:
            missed = "an output cannot be compared. Name a tensor ahead of it with --output."
        elif reached < target:
            missed = f"the output has {reached:.1f} dB, not {target:g} dB. Lower the target."
        elif not attempt.fits:
            missed = f"no smaller file still has {target:g} dB. Lower the target."
        return replace(self._plan(attempt, rows), missed=missed)

    def _reach(self, target: float) -> _Attempt:
        """The smallest attempt that passes on the trial samples, with a margin for other ones."""
        assert self._probe is not None
        allowed, tried = 10 ** (-target / 10), []
        passed: list[_Attempt] = []
        for turn in range(4 * _ROUNDS):
            picks = self._ledger.allocator().reaching(allowed)
            if passed and (picks in tried or turn >= _ROUNDS):
                break
            tried.append(picks)
            attempt = self._attempt(picks)
            coded = attempt.build.coded
            noise = self._probe.measure({name: own.decode() for name, own in coded.items()})
            margin = float(np.clip(20 * math.log10(1 + noise.doubt), *_MARGIN_DECIBELS))
            spare = qsnr_of(1, noise.worst) - target - margin
            if spare >= 0:
                passed.append(attempt)
                if spare < _CLOSE_DECIBELS or math.isinf(spare):
                    break
            push = _CLOSE_DECIBELS / 2 * (1 if passed else 2**turn)
            allowed = self._estimate(attempt) * 10 ** ((spare - push) / 10)
        return min(passed or [attempt], key=lambda own: own.build.size)

    def _attempt(self, picks: Sequence[int], *, remeasure: bool = False) -> _Attempt:
        fits = self._ledger.code(picks, remeasure=remeasure)
        coded = {self._weights[index].name: fit.coded for index, fit in fits.items()}
        return _Attempt(picks, fits, Build(self._source, coded, self._request.archive))

    def _estimate(self, attempt: _Attempt) -> float:
        return self._ledger.allocator().total(attempt.picks)[1]

    def _fixed(self, attempt: _Attempt) -> float:
        """The bytes of the file that are in no tensor's option."""
        return attempt.build.size - self._ledger.allocator().total(attempt.picks)[0]

    def _confirm(self, attempt: _Attempt) -> list[OutputRow]:
        if self._roles is None:
            return []
        rows, notes = attempt.build.measure(self._subject, self._outputs, self._roles.check)
        self._notes += notes
        return rows

    def _plan(self, attempt: _Attempt, rows: list[OutputRow]) -> Plan:
        ledger, roles, choices = self._ledger, self._roles, {}
        for index, (menu, pick) in enumerate(zip(ledger.menus, attempt.picks, strict=True)):
            option, fit = menu[pick], attempt.fits.get(index)
            if fit is None or option.recipe is None:
                shrinks = any(other.nbytes < option.nbytes for other in menu)
                choice = Choice(skipped="worth its bytes in float" if shrinks else NO_SHRINK)
            else:
                heard = roles is not None and index not in ledger.unreached
                alone = qsnr_of(1, option.noise) if heard else None
                choice = Choice(fit, method=method_of(option.recipe, fit.coded), output_qsnr=alone)
            choices[self._weights[index].name] = choice
        if ledger.unreached:
            names = listing((self._weights[index].name for index in sorted(ledger.unreached)), 3)
            self._notes.append(
                f"On this data the outputs do not depend on {names}. They got about as many "
                "bits as the other tensors."
            )
        return Plan(
            choices=choices,
            build=attempt.build,
            outputs=rows,
            samples=roles.check.samples if roles else 0,
            search_samples=roles.searched if roles else 0,
            curve=self._curve(attempt, worst_qsnr(rows)),
            curve_of="output" if roles else "weights",
            notes=self._notes,
        )

    def _curve(self, attempt: _Attempt, measured: float | None) -> list[CurvePoint]:
        """The tensors' noises added up at each size, and shifted to pass through the result."""
        allocator, fixed = self._ledger.allocator(), self._fixed(attempt)
        count = len(self._weights) if self._roles is None else 1  # their mean, not their sum
        own = qsnr_of(count, self._estimate(attempt))
        shift = measured - own if measured is not None and math.isfinite(measured - own) else 0.0
        least, most = (allocator.total(allocator.within(size))[0] for size in (0, math.inf))
        sizes = np.geomspace(least + 1, most + 1, _CURVE_POINTS)
        totals = [allocator.total(allocator.within(size)) for size in sizes]
        points: list[CurvePoint] = []
        for size, noise in sorted([*totals, allocator.total(attempt.picks)]):
            point = CurvePoint(bytes=round(size + fixed), qsnr=qsnr_of(count, noise) + shift)
            if noise and (not points or point.qsnr > points[-1].qsnr):
                points.append(point)
        return points
