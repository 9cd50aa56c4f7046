"""Estimating the share of answers that flip, from far fewer samples than counting them needs.

An answer flips when the noise on a rival's score is greater than the answer's margin over it. The
float model's margins are known on every sample, and the noise on the unseen ones. So the noise of
each unseen sample is tried on the margins of every sample. Each close call then counts by its
chance of flipping, and not as all or nothing.
"""

import numpy as np

from qanalyze.metrics.figures import Array

RIVALS = 24
"""The classes after the first whose margins are kept."""
_GAIN_OVER_COUNTING = 3.4
"""For normal noise, chances vary this many times less than the flips that they stand for."""
_LEAST_NOISE_ROWS = 8
_MARGINS_PER_NOISE = 8
"""More margins than this for each unseen sample add no evidence."""
_SAFE_HEADROOM = 4.0
"""Beyond this ratio of the least margin to the greatest noise, less noise is further evidence."""


def margins(x: Array, y: Array) -> Array:
    """[rows, 2 × RIVALS]: the float answer's lead over its nearest rivals, in `x` and then in `y`.

    Both hold logits. If `y` gives an answer that is not among those rivals, every lead in it is −∞.
    The lead over a rival that does not exist is +∞.
    """
    count = min(RIVALS + 1, x.shape[1])
    best = np.argpartition(-x, count - 1, axis=1)[:, :count]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(x, best, 1), axis=1), 1)
    x_best, y_best = (np.take_along_axis(side, best, 1).astype(np.float64) for side in (x, y))
    before, after = x_best[:, :1] - x_best[:, 1:], y_best[:, :1] - y_best[:, 1:]
    after[~(y.max(1) <= y_best.max(1))] = -np.inf
    missing = (0, 0), (0, RIVALS + 1 - count)
    return np.hstack([np.pad(side, missing, constant_values=np.inf) for side in (before, after)])


def estimate_flips(
    every: Array, unseen: Array, samples: int, unseen_samples: int
) -> tuple[float, float]:
    """The share of answers that flip, and how many counted answers would be as good evidence.

    `every` and `unseen` are rows of `margins`, from that many samples.
    """
    leads = np.split(every, 2, 1)[0]
    noise = _noise(*np.split(unseen, 2, 1))
    # Noise may as well have the other sign, unless it is what made an outsider win.
    mirrored = np.where(np.isinf(noise), noise, -noise)
    flips = np.mean([[(leads < -row).any(1) for row in rows] for rows in (noise, mirrored)], 0)
    share = float(flips.mean())
    count = _GAIN_OVER_COUNTING * min(samples, _MARGINS_PER_NOISE * unseen_samples)
    if share > 0:
        variance = sum(np.var(flips.mean(axis)) / flips.shape[1 - axis] for axis in (0, 1))
        return share, max(min(count, share * (1 - share) / (variance or 1e-300)), unseen_samples)
    headroom = leads[:, 0].min() / np.abs(noise).max() if noise.any() else 1e6
    return share, count * max(1.0, float(headroom) / _SAFE_HEADROOM)


def _noise(before: Array, after: Array) -> Array:
    """How the leads move in the closer calls, as only those can flip, and in any that did flip."""
    # Logits that all shrink by one factor flip nothing, so that factor is no noise.
    known = np.isfinite(before[:, 0]) & np.isfinite(after[:, 0])
    lead, moved = before[known, 0], after[known, 0]
    factor = max(float(lead @ moved / (lead @ lead)), 0.5) if lead.any() else 1.0
    with np.errstate(invalid="ignore"):
        noise = np.where(np.isinf(before), 0, after / factor - before)
    ranks = np.argsort(np.argsort(before[:, 0]))
    close = ranks < max(len(ranks) // 2, _LEAST_NOISE_ROWS)
    return np.asarray(noise[close | (after < 0).any(1)])
