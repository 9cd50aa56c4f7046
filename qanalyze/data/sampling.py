"""Which samples `--samples` takes from data of a known length, and how they form batches."""

from dataclasses import dataclass

import numpy as np

from qanalyze.data.options import DataOptions
from qanalyze.data.split import evenly_spaced
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class Selection:
    """The samples that a reader takes from its data, in batches."""

    positions: Array
    """The index of each of them in the data, ascending."""
    step: int
    """The number of samples in a batch. The last batch may have fewer."""
    notes: tuple[str, ...]

    @property
    def sizes(self) -> Array:
        """The number of samples in each batch."""
        count = len(self.positions)
        return np.minimum(count - np.arange(0, count, self.step), self.step)

    def batch(self, index: int) -> list[int]:
        """The positions of one batch's samples."""
        return list(map(int, self.positions[index * self.step : (index + 1) * self.step]))


def draw(available: int, count: int, options: DataOptions) -> list[int]:
    """The positions of at most `count` of the `available` samples or feeds, ascending."""
    if options.keep_first:
        return list(range(min(count, available)))
    return evenly_spaced(available, count, options.seed)


def draw_notes(count: int, available: int, origin: str, options: DataOptions) -> list[str]:
    """What to tell the user if `--samples` left samples out."""
    if count >= available or options.keep_first:
        return []
    return [f"The {count:,} samples were drawn from all over the {available:,} in {origin}."]


def select_samples(
    available: int, options: DataOptions, step: int, fixed: bool, origin: str
) -> Selection:
    """Take samples for batches of `step`. If the model's batch is `fixed`, every batch is full."""
    if fixed and available < step:
        raise DataError(
            f"the model's batch is fixed at {step}, but {origin} holds only {available} samples. "
            f"Give at least {step}."
        )
    wanted = min(available, options.samples or available)
    count = max(wanted - wanted % step, step) if fixed else wanted
    told = f"The model's batch is fixed at {step}, so"
    if wanted == available:
        notes = [f"{told} the last {wanted - count} of {wanted} samples were left out."]
        return Selection(np.arange(count), step, tuple(notes) if count < wanted else ())
    notes = draw_notes(count, available, origin, options)
    if count != wanted:
        notes.append(f"{told} {count} samples were used, not {wanted}.")
    return Selection(np.array(draw(available, count, options)), step, tuple(notes))
