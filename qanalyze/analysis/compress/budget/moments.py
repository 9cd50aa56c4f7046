"""The second moments of each weight's inputs, gathered for as many weights as fit in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from qanalyze.analysis.compress.budget.roles import Roles
from qanalyze.analysis.compress.budget.sites import Site, input_name, input_rows
from qanalyze.analysis.subject import Subject
from qanalyze.codecs.coded import CHUNK
from qanalyze.codecs.matrix import InputMoments
from qanalyze.data import Batch
from qanalyze.execute.frame import Frame
from qanalyze.execute.walk import REFERENCE, Walk
from qanalyze.metrics.figures import Array

HELD_BYTES = 3 << 28
"""For the moments in memory at one time. More layers mean more passes over the data."""
_MOST_INPUTS = (
    8192  # past this, factoring one covariance takes gigabytes: only its diagonal is kept
)
_ROWS = 1024  # taken from one batch, and gathered before one product
_EXAMPLE_ROWS = 768
_VOCABULARY = 4096  # an input that indexes a table this long is taken for tokens
_SWAPPED_SHARE = 0.3


class Moments:
    """Hands out the input moments of some sites, a group at a time."""

    def __init__(self, subject: Subject, roles: Roles | None) -> None:
        self._subject, self._roles = subject, roles
        self._held: dict[str, InputMoments] = {}

    def of(self, sites: Sequence[Site]) -> Iterator[Sequence[Site]]:
        """Yield the sites in groups. `self[site]` works for those of the group in hand."""
        group: list[Site] = []
        size = 0
        for site in sites:
            if group and size + _held_bytes(site) > HELD_BYTES:
                yield self._gather(group)
                group, size = [], 0
            group.append(site)
            size += _held_bytes(site)
        if group:
            yield self._gather(group)

    def __getitem__(self, site: Site) -> InputMoments:
        if site.weight.name in self._held:
            return self._held[site.weight.name]
        groups, inputs, _ = site.view.sizes
        if site.is_table and self._roles is not None and inputs <= _MOST_INPUTS:
            return _of_table(site)
        return InputMoments(np.ones((groups, inputs)))

    def _gather(self, sites: Sequence[Site]) -> Sequence[Site]:
        observed = [site for site in sites if site.uses]
        if self._roles is None:
            return sites
        if any(site.weight.name not in self._held for site in observed):
            self._held = {}
            watcher = _Watcher(observed)
            walk = Walk(self._subject.reference, [watcher], mask=self._subject.mask)
            walk.run(self._varied(self._roles.fit), "Measuring inputs", serial=True)
            watcher.example_rows = max(
                _EXAMPLE_ROWS // sum(1 for _ in self._varied(self._roles.trial)), 1
            )
            walk.run(self._varied(self._roles.trial), "Sampling inputs", serial=True)
            found = {sums: sums.finish() for sums in dict.fromkeys(watcher.by_name.values())}
            self._held = {name: found[sums] for name, sums in watcher.by_name.items()}
        return sites

    def _varied(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each batch, and then a copy with some tokens swapped for random ones.

        A few samples of one kind of text leave most of the vocabulary unseen, and feedback would
        push errors into just the directions that other text uses.
        """
        limits = {spec.name: spec.index_limit or 0 for spec in self._subject.inputs}
        rng = np.random.default_rng(0)
        for batch in batches:
            yield batch
            swapped = {}
            for name, ids in batch.feed.items():
                if limits[name] >= _VOCABULARY and isinstance(ids, np.ndarray):
                    other = rng.integers(limits[name], size=ids.shape).astype(ids.dtype)
                    swapped[name] = np.where(rng.random(ids.shape) < _SWAPPED_SHARE, other, ids)
            if swapped:
                yield replace(batch, feed=batch.feed | swapped)


def _held_bytes(site: Site) -> int:
    groups, inputs, _ = site.view.sizes
    rows = (inputs if inputs <= _MOST_INPUTS else 0) + _ROWS + _EXAMPLE_ROWS
    return 4 * groups * inputs * rows if site.uses else 0


def _of_table(site: Site) -> InputMoments:
    """A model reads most keenly along the directions in which a table's rows differ."""
    columns = site.view.matrices(site.weight.array)[0]
    covariance = np.zeros((len(columns), len(columns)), np.float32)
    step = max(CHUNK // len(columns), _ROWS)
    for start in range(0, columns.shape[1], step):
        part = columns[:, start : start + step].astype(np.float32)
        covariance += part @ part.T
    return InputMoments(np.ones((1, len(columns))), covariance[None])


class _Sums:
    """Σxxᵀ over the rows that one weight multiplies."""

    def __init__(self, site: Site) -> None:
        groups, inputs, _ = site.view.sizes
        self._power = np.zeros((groups, inputs))
        wide = inputs > _MOST_INPUTS
        self._products = None if wide else np.zeros((groups, inputs, inputs), np.float32)
        self._waiting: list[Array] = []
        self.examples: list[Array] = []

    def add(self, rows: Array) -> None:
        self._waiting.append(rows)
        if sum(part.shape[1] for part in self._waiting) >= _ROWS // 2:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting, axis=1), []
        with np.errstate(over="ignore", invalid="ignore"):
            self._power += np.einsum("gri,gri->gi", rows, rows)
            if self._products is not None:
                self._products += rows.transpose(0, 2, 1) @ rows

    def finish(self) -> InputMoments:
        self._flush()
        mean = float(self._power.mean())
        if not 0 < mean * self._power.size < float(np.finfo(np.float32).max):
            return InputMoments(np.ones(self._power.shape))
        if self._products is not None:
            self._products /= mean
        examples = np.concatenate(self.examples, axis=1) if self.examples else None
        useful = examples is not None and examples.any()
        return InputMoments(self._power / mean, self._products, examples if useful else None)


class _Watcher:
    """Adds each tapped input to its weights' sums, or else to their examples."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.by_name: dict[str, _Sums] = {}
        shared: dict[tuple[Any, ...], _Sums] = {}
        self._taps = []
        for site in sites:
            key = _likeness(site)
            if key not in shared:
                shared[key] = _Sums(site)
                self._taps += [(site, use, shared[key]) for use in site.uses]
            self.by_name[site.weight.name] = shared[key]
        self.taps = [((REFERENCE, input_name(use)),) for _, use, _ in self._taps]
        self.example_rows = 0
        self._rng = np.random.default_rng(0)

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        (site, use, sums), x = self._taps[tap], values[0]
        if not x.size:
            return
        region = frame.region(input_name(use), x.shape)
        keep = None if region.is_whole else region.keep().reshape(x.shape)
        rows = input_rows(use, site.view, x, keep, self.example_rows or _ROWS, self._rng)
        rows[~np.isfinite(rows)] = 0
        if self.example_rows:
            sums.examples.append(rows)
        else:
            sums.add(rows)

    def fork(self) -> Self:
        return self

    def merge(self, other: Self) -> None:
        """It runs serially, so there is never a twin."""


def _likeness(site: Site) -> tuple[Any, ...]:
    """Equal for weights that multiply the same vectors, such as those of queries and keys."""
    if all(use.node.op_type == "MatMul" for use in site.uses):
        return tuple((input_name(use), use.position) for use in site.uses)
    return (site.weight.name,)
