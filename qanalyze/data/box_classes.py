"""Which of a detector's classes each class of its labels is.

A COCO file's category ids are seldom the model's numbers: they may start at 1, and COCO's own 80
classes have ids up to 90. Of the numberings that are in use, the one that fits the model is taken.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qanalyze.data.box_labels import LABEL, BoxLabels
from qanalyze.errors import DataError, suggest
from qanalyze.metrics.figures import Array

_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


@dataclass(frozen=True)
class ModelClasses:
    """What is known of a detector's classes, which are counted without any background class."""

    count: int | None
    names: Sequence[str] | None
    after_background: bool
    """Whether the model's own numbers are one higher, because its class 0 is the background."""
    seen: Array
    """The class of each box that the float model gives on some samples."""
    is_confident: Array

    @property
    def least(self) -> int:
        """The least number of classes that the model must have."""
        return self.count or int(self.seen.max(initial=0)) + 1


class _Numbering(NamedTuple):
    numbers: dict[int, int]
    how: str | None
    """How the classes were numbered, worded to follow "were" in a note. None if it needs no
    note."""


def numbered(labels: BoxLabels, model: ModelClasses) -> tuple[Array, list[str]]:
    """Renumber the labels' classes as the model does. Return each sample's rows, and any notes."""
    used = np.concatenate([rows[:, LABEL] for rows in labels.images]).astype(int)
    count = len(model.names) if model.names else model.count
    numberings = list(_numberings(labels, sorted(set(used.tolist())), model))
    fitting = [n for n in numberings if _first_outside(used, n.numbers, count) is None]
    if not fitting:
        raise DataError(
            f"{labels.origin} holds the class {_first_outside(used, numberings[0].numbers, count)}"
            f", but the model has {count} classes, counted from 0. Check the labels, or list the "
            "model's classes with --classes."
        )
    numbers, how = max(fitting, key=lambda numbering: _fit(numbering.numbers, used, model))
    truth = np.fromiter((rows.copy() for rows in labels.images), object)
    for rows in truth:
        rows[:, LABEL] = [numbers[int(label)] for label in rows[:, LABEL]]
    if how is None:
        return truth, []
    other = "If the model's order differs, give it with --classes."
    return truth, [f"The classes in {labels.origin} were {how}. {other}"]


def _numberings(labels: BoxLabels, used: list[int], model: ModelClasses) -> Iterator[_Numbering]:
    """Yield the numberings that could apply, the most usual first."""
    shift = int(model.after_background)
    if labels.categories is None:
        yield _Numbering({key: key for key in range(max(used, default=0) + 1)}, None)
        if 80 < model.least <= 91 and max(used, default=0) < 80 and not model.names:
            numbers = {number: key - shift for number, key in enumerate(_COCO_IDS)}
            yield _Numbering(numbers, "taken as COCO's 80, and the model's as COCO's ids")
        return
    if model.names:
        names = {key: labels.categories[key] for key in used}
        for name in (name for name in names.values() if name not in model.names):
            raise DataError(
                f"{labels.origin} holds the class {name!r}, which --classes does not list. "
                + suggest(name, model.names)
            )
        yield _Numbering({key: model.names.index(name) for key, name in names.items()}, None)
        return
    ids = sorted(labels.categories)
    if model.least <= len(ids):
        how = None if ids == list(range(len(ids))) else "numbered from 0 in the order of their ids"
        yield _Numbering({key: number for number, key in enumerate(ids)}, how)
    if model.count == len(ids):
        return
    yield _Numbering({key: key - shift for key in ids}, "taken to have the model's numbers as ids")
    if model.least <= 80 and model.count in (None, 80) and set(ids) <= set(_COCO_IDS):
        yield _Numbering({key: _COCO_IDS.index(key) for key in ids}, "numbered as COCO's 80 are")
    yield _Numbering({key: key - 1 for key in ids}, "taken to be counted from 1")
    yield _Numbering({key: key for key in ids}, "taken to be counted from 0")


def _first_outside(used: Array, numbers: dict[int, int], count: int | None) -> int | None:
    """A class of the labels that the model would not have."""
    keys = np.unique(used).tolist()
    return next((key for key in keys if not 0 <= numbers[key] < (count or np.inf)), None)


def _fit(numbers: dict[int, int], used: Array, model: ModelClasses) -> tuple[bool, float]:
    """Score a numbering: whether it covers the model's classes, and how alike their shares are."""
    given = model.seen[model.is_confident]
    keys, counts = np.unique(used, return_counts=True)
    shares = (np.sum(given == numbers[key]) / max(len(given), 1) for key in keys.tolist())
    alike = sum(map(min, shares, counts / max(len(used), 1)))
    return bool(np.isin(model.seen, list(numbers.values())).all()), float(alike)
