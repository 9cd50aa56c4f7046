"""Checks that rule out `good` although the headline allows it, as an average can hide damage.

Each objection is worded as a clause that follows "but" in the verdict.
"""

from collections.abc import Iterator

import numpy as np

from qanalyze.evaluate.tasks.columns import ENERGIES, Columns, energies_by_sample, select
from qanalyze.evaluate.tasks.regression import Regression
from qanalyze.evaluate.tasks.task import Task
from qanalyze.evaluate.verdict_sums import TaskSums
from qanalyze.metrics.figures import Array, qsnr_each, qsnr_of
from qanalyze.metrics.parts import NOISE, VARYING, WHOLE, PartSums, signals, varies
from qanalyze.results.metrics import Score, brief_figure, words_of
from qanalyze.results.verdict import DEGRADED_DB

MOST_LOSS = 0.02
"""A loss against the labels that is clearly over two points rules out `good`."""
_LEAST_GROUP = 2
"""It takes at least this many ruined samples to object."""
_LEAST_SHARE = 0.05
"""They must also be this share of all samples. Fewer are just the tail that any noise has."""
_FEW_COLUMNS = 16
_GROUPS = {"branch": "that take one branch of an If", "folder": "of one class folder"}


def objections(kind: type[Task], sums: TaskSums, columns: Columns) -> Iterator[str]:
    """Yield the objections to one task. `columns` cover every sample, seen or unseen."""
    if found := kind.objection(sums.output, columns):
        yield found
    for tensor, energies in sums.by_column.items():
        yield from _ruined_column(tensor, energies)
    if not len(columns.get(ENERGIES, ())):
        return
    by_sample = energies_by_sample(columns)
    if nonfinite := int(np.isinf(by_sample[..., NOISE]).any(1).sum()):
        yield f"{sums.output!r} has new NaNs or infinities in {nonfinite:,} of all the samples"
    is_ruined = (qsnr := PartSums(by_sample.sum(0)).qsnr or 0.0) < DEGRADED_DB
    if is_ruined and (sums.presumed or not _vouches(kind, sums, columns, "degraded")):
        yield f"what varies in {sums.output!r} keeps only {_decibels(qsnr)} over all the samples"
    for key, words in _GROUPS.items():
        yield from _ruined_groups(kind, sums, columns, by_sample, key, words)
    ruined = _ruined_samples(by_sample)
    is_group = ruined.sum() >= max(_LEAST_GROUP, _LEAST_SHARE * len(ruined))
    if is_group and not _vouches(kind, sums, columns, "good"):
        yield (
            f"{ruined.sum():,} of all {len(ruined):,} samples keep under {DEGRADED_DB:g} dB in "
            f"{sums.output!r}"
        )


def lost_accuracy(loss: Score, max_drop: float | None) -> str | None:
    """The objection to a loss against the labels. `max_drop` is the user's own limit for it."""
    if loss.low is None or loss.high is None:
        return None
    least = -loss.high if loss.higher_is_better else loss.low
    if max_drop is not None:
        return f"the {loss.title} worsens by more than --max-drop" if least > max_drop else None
    if words_of(loss.name).is_share and least > MOST_LOSS:
        return f"the {loss.title} falls by clearly more than {100 * MOST_LOSS:g} points"
    return None


def _decibels(qsnr: float) -> str:
    return brief_figure("qsnr", qsnr)


def _vouches(kind: type[Task], sums: TaskSums, columns: Columns, least: str) -> bool:
    """Whether the task's own metric on these samples has at least the grade `least`."""
    if issubclass(kind, Regression):
        return False
    headline = kind.headline(sums.output, columns)
    return headline is None or headline.band(headline.value) in ("good", least)


def _ruined_column(tensor: str, sums: Array) -> Iterator[str]:
    """Object if one column is ruined.

    In a wide tensor, a column that is mostly zero is a unit that seldom fires, and is ignored.
    """
    if not len(sums):
        return
    energies, nonzero, counts = sums[:, :3], sums[:, 3], sums[:, 4]
    qsnrs = qsnr_each(signals(energies), energies[:, NOISE])
    if len(sums) > _FEW_COLUMNS:
        qsnrs[nonzero <= counts / 2] = np.inf
    if qsnrs.min() < DEGRADED_DB:
        yield f"column {qsnrs.argmin()} of {tensor!r} keeps only {_decibels(qsnrs.min())}"


def _ruined_groups(
    kind: type[Task], sums: TaskSums, columns: Columns, by_sample: Array, key: str, words: str
) -> Iterator[str]:
    groups = np.unique(columns.get(key, ()))
    if len(groups) <= 1:
        return
    for group in groups:
        members = columns[key] == group
        # The overall mean says nothing about one group, so the group's whole signal counts.
        energies = by_sample[members].sum(0)
        qsnr = min(qsnr_of(part[WHOLE], part[NOISE]) for part in energies.tolist())
        is_enough = members.sum() >= _LEAST_GROUP or key == "branch"
        is_ruined = is_enough and qsnr < DEGRADED_DB
        if is_ruined and not _vouches(kind, sums, select(columns, members), "degraded"):
            yield f"the samples {words} keep only {_decibels(qsnr)} in {sums.output!r}"


def _ruined_samples(by_sample: Array) -> Array:
    """Mark the samples whose QSNR is degraded in some part.

    A sample near the mean has little signal, so each is given at least a typical sample's signal.
    """
    signal = np.where(varies(by_sample.sum(0)), by_sample[..., VARYING], by_sample[..., WHOLE])
    signal = np.maximum(signal, np.quantile(signal, 0.75, axis=0))
    return np.asarray((qsnr_each(signal, by_sample[..., NOISE]) < DEGRADED_DB).any(1))
