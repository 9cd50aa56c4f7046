"""Estimating the share of answers that flip, from far fewer samples than counting them needs.

An answer flips when the noise on a rival's score is greater than the answer's margin over it. The
float model's margins are known on every sample, and the noise on the unseen ones. So the noise of
each unseen sample is tried on the margins of every sample. Each close call then counts by its
chance of flipping, and not as all or nothing.

Close calls are still few. But margins near zero are about evenly spread, so twice the noise flips
twice as many answers. The noise is therefore magnified until a fair number of samples take part,
and the share is divided by the same factor. That stops where it would contradict the plain
estimate, as when some classes are exact look-alikes.
"""

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.metrics.task import share_interval

RIVALS = 24
"""The classes after the first whose margins are kept."""
_GAIN_OVER_COUNTING = 3.4
"""For normal noise, chances vary this many times less than the flips that they stand for."""
_MARGINS_PER_NOISE = 8
"""More margins than this for each unseen sample add no evidence."""
_MAGNIFIED = (1.4, 2.0, 2.8, 4.0, 5.6)
_MOST_FLIPS = 0.25
"""Beyond this share, flips no longer grow in proportion to the noise."""
_AGREEING = 1.3
"""In standard errors: how far under the plain estimate a magnified one may lie."""
_EXACT = 1e6


def margins(x: Array, y: Array, rivals: int = RIVALS) -> Array:
    """[rows, 2 × rivals]: the float answer's lead over its nearest rivals, in `x` and then in `y`.

    Both hold logits. If `y` gives an answer that is not among those rivals, every lead in it is −∞.
    The lead over a rival that does not exist is +∞.
    """
    count = min(rivals + 1, x.shape[1])
    best = np.argpartition(-x, count - 1, axis=1)[:, :count]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(x, best, 1), axis=1), 1)
    x_best, y_best = (np.take_along_axis(side, best, 1).astype(np.float64) for side in (x, y))
    before, after = x_best[:, :1] - x_best[:, 1:], y_best[:, :1] - y_best[:, 1:]
    after[~(y.max(1) <= y_best.max(1))] = -np.inf
    missing = (0, 0), (0, rivals + 1 - count)
    return np.hstack([np.pad(side, missing, constant_values=np.inf) for side in (before, after)])


def estimate_flips(
    every: Array, unseen: Array, samples: int, unseen_samples: int
) -> tuple[float, float]:
    """The share of answers that flip, and how many counted answers would be as good evidence.

    `every` and `unseen` are rows of `margins`, from that many samples.
    """
    leads, noise = _leads_and_noise(every, unseen)
    count = _GAIN_OVER_COUNTING * min(samples, _MARGINS_PER_NOISE * unseen_samples)
    best = share, evidence = _flips(leads, noise, count, unseen_samples)
    least = share_interval(share * evidence, evidence, _AGREEING)[0]
    for factor in _MAGNIFIED:
        share, evidence = _flips(leads, factor * noise, count, unseen_samples)
        if share > _MOST_FLIPS or share / factor < least:
            return best
        best = share / factor, evidence * factor
    if share > 0:
        return best
    # Even the magnified noise flips nothing, so the evidence grows with the room that is left.
    room = leads[:, 0].min() / np.abs(noise).max() if noise.any() else _EXACT
    return 0.0, count * max(_MAGNIFIED[-1], float(room))


def excess_flips(every: Array, unseen: Array) -> float:
    """How much more of the unseen answers than of all the answers the same noise would flip.

    A few samples may hold far more than their share of the close calls, or far less. The share of
    flips that is counted on them is then off by about this much.
    """
    few, many = (_flips(*_leads_and_noise(rows, unseen), 1, 1)[0] for rows in (unseen, every))
    return few - many


def _leads_and_noise(rows: Array, unseen: Array) -> tuple[Array, Array]:
    """The float model's leads in `rows`, and how those in `unseen` move, for the real rivals."""
    leads = np.split(rows, 2, 1)[0]
    rivals = max(int(np.isfinite(leads).any(0).sum()), 1)
    return leads[:, :rivals], _noise(*np.split(unseen, 2, 1))[:, :rivals]


def _flips(leads: Array, noise: Array, most: float, least: float) -> tuple[float, float]:
    """The share that flips over every pair of a margin and a noise, and its effective count."""
    # Noise may as well have the other sign, unless it is what made an outsider win.
    mirrored = np.where(np.isinf(noise), noise, -noise)
    flips = np.mean([[(leads < -row).any(1) for row in rows] for rows in (noise, mirrored)], 0)
    share = float(flips.mean())
    variance = sum(np.var(flips.mean(axis)) / flips.shape[1 - axis] for axis in (0, 1))
    return share, max(min(most, share * (1 - share) / variance), least) if variance else most


def _noise(before: Array, after: Array) -> Array:
    """How each lead moves."""
    # Logits that all shrink by one factor flip nothing, so that factor is no noise.
    known = np.isfinite(before) & np.isfinite(after)
    lead, moved = before[known], after[known]
    factor = max(float(lead @ moved / (lead @ lead)), 0.5) if lead.any() else 1.0
    with np.errstate(invalid="ignore"):
        return np.where(np.isinf(before), 0, after / factor - before)
