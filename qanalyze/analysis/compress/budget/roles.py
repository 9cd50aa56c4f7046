"""Sharing the samples out, so that no figure is measured on the samples that shaped it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qanalyze.data import Dataset

_CHECK_SHARE = 1 / 8
_TRIAL_SHARE = 3 / 16
_MOST_TRIALS = 32  # batches: each runs several times for every tensor, and its outputs are held
_FEW_SAMPLES = 16


@dataclass(frozen=True)
class Roles:
    """Three parts of the data. With under three batches, they overlap."""

    fit: Dataset
    """Gives the input covariances."""
    trial: Dataset
    """Judges each option."""
    check: Dataset
    """Confirms the result."""
    searched: int
    """The samples in `fit` and `trial`; 0 if none were left for `check`."""
    notes: tuple[str, ...]

    @classmethod
    def of(cls, data: Dataset) -> Roles:
        """A seeded shuffle, as data is often sorted by class or by length."""
        count = len(data)
        if count == 1:
            note = (
                "The data is a single batch, so the search and the reported quality share it, and "
                "other data will do worse. Pass more samples, or a smaller --batch-size."
            )
            return cls(data, data, data, 0, (note,))
        checks = max(round(count * _CHECK_SHARE), 1)
        trials = min(max(round(count * _TRIAL_SHARE), 1), _MOST_TRIALS)
        parts = np.split(np.random.default_rng(0).permutation(count), [checks, checks + trials])
        check, trial, fit = (data.subset(sorted(part.tolist())) for part in parts)
        few = (
            f"With only {data.samples} samples, both the search and its figures are rough. "
            "64 or more work well."
        )
        notes = (few,) if data.samples < _FEW_SAMPLES else ()
        return cls(fit if len(fit) else trial, trial, check, data.samples - check.samples, notes)
