"""The running sums that a verdict follows from. A shard stores them, and they merge."""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from qanalyze.evaluate.drift import StepSums
from qanalyze.evaluate.tasks.columns import SampleColumns
from qanalyze.metrics.figures import Array
from qanalyze.metrics.means import RunningMean
from qanalyze.metrics.merging import Mergeable, unchanged
from qanalyze.metrics.parts import PartSums
from qanalyze.metrics.sums import ErrorSums
from qanalyze.results.metrics import TaskName


@dataclass(eq=False)
class TaskSums:
    """One task's columns on every sample that ran, with all that grading them needs.

    Beside the task's own columns, "unseen" marks the samples that calibration never saw, and
    "branch" and "folder" number the groups that a sample belongs to.
    """

    task: TaskName
    output: str
    basis: str | None
    presumed: bool
    tensors: list[str]
    """The tensors that decide the output."""
    logits: str | None = None
    samples: SampleColumns = field(default_factory=SampleColumns)
    by_column: dict[str, Array] = field(default_factory=dict)
    """For each tensor, the `variation.by_column` sums of columns that the headline does not
    cover."""
    problem: str | None = None
    """Why the output could not be compared."""

    def add_columns(self, tensor: str, energies: Array) -> None:
        """Add more samples' energies. If the number of columns changes, the tensor keeps none."""
        known = self.by_column.get(tensor, np.zeros_like(energies))
        self.by_column[tensor] = known + energies if known.shape == energies.shape else known[:0]

    def merge(self, other: Self) -> None:
        """Add the sums of other samples."""
        self.samples.merge(other.samples)
        self.problem = self.problem or other.problem
        for tensor, energies in other.by_column.items():
            self.add_columns(tensor, energies)


@dataclass(eq=False)
class VerdictSums(Mergeable):
    """The sums of a verdict. Apart from `tasks` and `steps`, they cover only the unseen samples."""

    samples: int = 0
    tasks: list[TaskSums] = field(default_factory=list)
    errors: dict[str, ErrorSums] = field(default_factory=dict)
    """The error of each deciding tensor."""
    means: dict[str, dict[str, RunningMean]] = field(default_factory=dict)
    """By metric, and then by tensor: the agreement of each output that is not float."""
    unjudged: list[str] = field(default_factory=list)
    """The outputs that are not float and that no task covers, such as a length."""
    failure: str | None = None
    """Why the model does not load or run."""
    void: str | None = None
    """Why the figures mean nothing, as with random inputs."""
    simulated: dict[str, ErrorSums] = field(default_factory=dict)
    simulated_varying: dict[str, PartSums] = field(default_factory=dict)
    """When the other sums come from a vendor's runtime, this and `simulated` hold the CPU's."""
    steps: StepSums = field(default_factory=dict)
    streams: int = 0
    caveats: list[str] = field(default_factory=list)
    """What the samples do not cover, each as a clause that follows "but"."""
    data_samples: int = 0
    """The size of the whole data, whichever part of it was judged."""
    max_drop: float | None = None
    """The user's own limit for the loss against the labels."""
    merge_rules: ClassVar = dict.fromkeys(
        ("unjudged", "caveats", "data_samples", "max_drop"), unchanged
    )

    def mean(self, metric: str, tensor: str) -> RunningMean:
        """One metric's sums, which start empty."""
        return self.means.setdefault(metric, {}).setdefault(tensor, RunningMean())
