"""The search for the least noise in a file of a given size."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from qanalyze.search.compression.attempts import FITTED_ROUNDS, ROUNDS, Attempt, Attempts, compounds
from qanalyze.search.compression.model import CompressionPlan

_SPARE_SIZE = 0.001  # a share of the budget, left free when a fitted attempt was too large
# The search stops at this share of the budget. The key says whether the model is large.
_CLOSE_SIZE = {False: 0.998, True: 0.99}
# Configs are compared within this range of bits, in which noise still adds up.
_SURVEY_BITS = (2.5, 6.0)


def to_size(attempts: Attempts, budget: int) -> CompressionPlan:
    """The least noise in a file of at most `budget` bytes."""
    table = attempts.table
    fixed = max(attempts.context.loaded.size - sum(w.array.nbytes for w in attempts.weights), 0)
    bits = 8 * (budget - fixed) / max(sum(w.array.size for w in attempts.weights), 1)
    table.survey(float(np.clip(bits, *_SURVEY_BITS)))
    attempt = attempts.make(table.allocator().within(budget - fixed))
    best, room = attempt, math.inf
    for turn in range(4 * ROUNDS):
        allocator = table.allocator()
        wish = budget - attempts.fixed(attempt)
        over = attempt.compressed.size - budget
        # While nothing has fitted, aim ever lower: the bytes that tensors share vary a little.
        room = min(wish, room - over * 2**turn / 64) if best.compressed.size > budget else wish
        picks = allocator.within(room)
        if picks != attempt.picks:
            attempt = attempts.make(picks)
            best = min(best, attempt, key=partial(_rank, attempts, budget=budget))
        elif over <= 0 or picks == allocator.smallest:
            break
        close = _CLOSE_SIZE[attempts.large] * budget <= attempt.compressed.size <= budget
        if best.compressed.size <= budget and (close or turn >= ROUNDS):
            break
    if best.compressed.size <= budget:
        best = _fitted_within(attempts, best, budget)
    missed = None
    if best.compressed.size > budget:
        missed = (
            f"the smallest file has {best.compressed.size:,} bytes, and --max-size allows "
            f"{budget:,}. Allow more{'' if attempts.request.archive else ', or write a .qnz'}."
        )
    return replace(attempts.plan(best, attempts.confirm(best)), max_size=budget, missed=missed)


def _fitted_within(attempts: Attempts, alone: Attempt, budget: int) -> Attempt:
    """Fit an attempt's layers to their inputs. Keep that if it is better and within budget."""
    if not attempts.can_validate:
        return alone
    if not compounds(noise := attempts.measured(alone).noise) or attempts.coding is None:
        return alone
    room = budget - attempts.fixed(alone)
    for turn in range(FITTED_ROUNDS):
        attempt = attempts.make(alone.picks, fitted=True, room=room)
        if (over := attempt.compressed.size - budget) <= 0:
            return attempt if attempts.measured(attempt).noise < noise else alone
        room -= over + budget * _SPARE_SIZE * 2**turn
    return alone


def _rank(attempts: Attempts, attempt: Attempt, budget: int) -> tuple[int, float]:
    return max(attempt.compressed.size - budget, 0), attempts.estimate(attempt)
