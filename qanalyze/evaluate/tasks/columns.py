"""The few numbers that a task keeps of each sample."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from qanalyze.metrics.figures import Array

Columns = dict[str, Array]
"""Named arrays of per-sample numbers.

A 1-D array (a vector) has one entry for each sample, and the vector "sample" holds the samples'
indices. A 2-D array (a table) may have any number of rows for a sample, and each row starts with
that sample's index.
"""

ENERGIES = "energies"
"""The name of a table that the verdict adds. Each row has the sample, the number of a part of the
output, and that part's three energies (see `metrics/parts.py`)."""
_MOST_PIECES = 256


@dataclass(eq=False)
class SampleColumns:
    """Columns that grow batch by batch, in any order. Two such objects can merge."""

    pieces: dict[str, list[Array]] = field(default_factory=dict)

    def add(self, columns: Columns) -> None:
        """Add some samples."""
        for name, values in columns.items():
            pieces = self.pieces.setdefault(name, [])
            if len(values):  # A shard stores booleans as numbers, so they are converted here.
                pieces.append(values.astype(np.int8) if values.dtype == bool else values)
            if len(pieces) > _MOST_PIECES:  # many small arrays waste memory
                pieces[:] = [np.concatenate(pieces)]

    def merge(self, other: Self) -> None:
        """Add other samples."""
        for name, pieces in other.pieces.items():
            self.pieces.setdefault(name, []).extend(pieces)

    def columns(self) -> Columns:
        """All that was added, in the samples' order. A vector that some samples lack is left out.

        A table without rows has one column, whatever its width would be.
        """
        joined = {
            name: np.concatenate(pieces) if pieces else np.zeros((0, 1))
            for name, pieces in self.pieces.items()
        }
        samples = joined.get("sample", np.zeros(0)).astype(np.int64)
        order = np.argsort(samples)
        found: Columns = {"sample": samples[order]}
        for name, values in joined.items():
            if values.ndim == 2:
                found[name] = values[np.argsort(values[:, 0], kind="stable")]
            elif len(values) == len(samples) and name != "sample":
                found[name] = values[order]
        return found


def table(samples: Array, rows: Array) -> Array:
    """Make a table of `rows`. `samples` gives the sample of each row, or one for all the rows."""
    return np.column_stack([np.broadcast_to(samples, len(rows)), rows]).astype(np.float64)


def owners(columns: Columns, name: str) -> Array:
    """For each row of the table `name`, the index of its sample in the vectors."""
    return np.searchsorted(columns["sample"], columns[name][:, 0])


def select(columns: Columns, chosen: Array) -> Columns:
    """The columns of the samples that `chosen` marks."""
    return {
        name: values[chosen if values.ndim == 1 else chosen[owners(columns, name)]]
        for name, values in columns.items()
    }


def energies_by_sample(columns: Columns) -> Array:
    """The table `ENERGIES` as [samples, parts, 3], in the order of `metrics/parts.py`."""
    parts = columns[ENERGIES][:, 1].astype(int)
    found = np.zeros((len(columns["sample"]), parts.max() + 1, 3))
    found[owners(columns, ENERGIES), parts] = columns[ENERGIES][:, 2:]
    return found
