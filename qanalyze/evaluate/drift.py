"""How the error drifts along a stream, in which each model carries its own state."""

import numpy as np

from qanalyze.metrics.figures import qsnr_of
from qanalyze.results.verdict import DriftPoint

_MOST_POINTS = 48
StepSums = dict[str, dict[str, list[float]]]
"""The signal and the noise energy, by tensor and then by step."""


def drift_points(sums: StepSums) -> list[DriftPoint]:
    """The worst tensor's QSNR along the stream, pooled over equal runs of steps."""
    steps = max((int(step) + 1 for by_step in sums.values() for step in by_step), default=0)
    if steps < 2:
        return []
    length = -(-steps // _MOST_POINTS)
    totals = np.zeros((len(sums), -(-steps // length), 2))
    for total, by_step in zip(totals, sums.values(), strict=True):
        for step, energies in by_step.items():
            total[int(step) // length] += energies
    return [
        DriftPoint(step=at * length, qsnr=min(qsnr_of(*pair) for pair in pairs.tolist()))
        for at, pairs in enumerate(totals.swapaxes(0, 1))
    ]
