"""The automatic search: an elbow in the inertia finds the width, the silhouette the count."""

import math

from qanalyze.codecs.fitting import DEFAULT_QSNR, Fit, Fitter
from qanalyze.codecs.kmeans import KMeans, silhouette
from qanalyze.metrics.figures import qsnr_of
from qanalyze.results.compress import ElbowSearch

ELBOW_GAIN = 10.0
"""dB for one more bit. A smooth distribution gains at most about 7."""
_VALUES_PER_CLUSTER = 4  # with fewer, the error collapses whatever the distribution


def auto_fit(fitter: Fitter, floor: float = DEFAULT_QSNR) -> tuple[Fit, ElbowSearch]:
    """Fit as many levels as the elbow shows. With no elbow, or below `floor` dB, fit to `floor`."""
    kmeans = fitter.kmeans
    inertia = [kmeans.inertia(2**bits) for bits in range(9)]
    gains = {
        bits: qsnr_of(inertia[bits - 1], inertia[bits])
        for bits in range(1, 9)
        if inertia[bits - 1] > 0
        and min(2**bits, kmeans.most) * _VALUES_PER_CLUSTER <= fitter.values.size
    }
    elbow = max(gains, key=gains.__getitem__, default=None)
    if elbow is not None and gains[elbow] <= ELBOW_GAIN:
        elbow = None
    near = [] if elbow is None else _counts_near(elbow, kmeans, fitter.options.sparse != "never")
    counts = sorted({min(2**bits, kmeans.most) for bits in range(1, 9)}.union(near) - {1})
    scores = {n: silhouette(fitter.ordered, fitter.bins.edges[kmeans.cuts(n)]) for n in counts}

    if elbow is None:
        fit = fitter.at_qsnr(floor)
        reason = f"no elbow, so the {floor:g} dB target decides"
    else:
        count = max(near, key=scores.__getitem__)
        fit = fitter.at_clusters(count)
        gain = "no error left" if math.isinf(gains[elbow]) else f"+{gains[elbow]:.0f} dB"
        reason = (
            f"elbow at {elbow} bit{'s' * (elbow > 1)} ({gain}); "
            f"the silhouette peaks at {count} levels ({scores[count]:.2f})"
        )
        if fit.qsnr < floor:
            reason += f", but they give {fit.qsnr:.1f} dB, so the {floor:g} dB target decides"
            fit = fitter.at_qsnr(floor)
    search = ElbowSearch(
        bits=tuple(range(9)),
        inertia=tuple(inertia),
        qsnr=tuple(qsnr_of(fitter.signal, error) for error in inertia),
        counts=tuple(counts),
        silhouette=tuple(scores.values()),
        elbow=elbow,
        clusters=fit.coded.clusters,
        reason=reason,
    )
    return fit, search


def _counts_near(elbow: int, kmeans: KMeans, sparse: bool) -> list[int]:
    """The cluster counts that need exactly `elbow` bits, plus one for the sparse form.

    With noisy levels, the largest gain can come one width before the last level is held. So the
    counts go on for as long as the next width still gains more than a smooth distribution.
    """
    top, ratio = elbow, 10 ** (ELBOW_GAIN / 10)
    while top < 8 and kmeans.inertia(2**top) > kmeans.inertia(2 ** (top + 1)) * ratio:
        top += 1
    last = min(2**top + sparse, kmeans.most)
    return list(range(min(2 ** (elbow - 1) + 1, last), last + 1))
