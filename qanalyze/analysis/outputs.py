"""The figures of a model's outputs, as it runs unoptimised and as its user would run it."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from qanalyze.analysis.subject import Subject
from qanalyze.data import Dataset
from qanalyze.errors import DataError, ModelError, OptionError
from qanalyze.execute.frame import Frame
from qanalyze.execute.segment import FLOAT_TYPES, Segment, is_large
from qanalyze.execute.walk import REFERENCE, Key, Path, Walk
from qanalyze.graph.masks import mask_tensors
from qanalyze.graph.weights import SENTINEL
from qanalyze.metrics.sums import ErrorSums, Figures
from qanalyze.records import python_number


@dataclass(frozen=True, kw_only=True)
class OutputRow(Figures):
    """One output, or one tensor that `--output` picked."""

    name: str
    qsnr_optimized: float | None = None
    """With onnxruntime's default optimisations."""
    is_float: bool = True
    agreement: float | None = None
    """For an output that is not float: the share of its elements that are equal."""


@dataclass(eq=False)
class OutputSums:
    """Running sums for one output."""

    plain: ErrorSums = field(default_factory=ErrorSums)
    optimized: ErrorSums = field(default_factory=lambda: ErrorSums(per_channel=False))
    equal: int = 0
    compared: int = 0
    optimizer_error: str | None = None

    def merge(self, other: OutputSums) -> None:
        """Add the sums of other batches."""
        self.plain.merge(other.plain)
        self.optimized.merge(other.optimized)
        self.equal += other.equal
        self.compared += other.compared
        self.optimizer_error = self.optimizer_error or other.optimizer_error

    def row(self, name: str, is_float: bool) -> OutputRow:
        """The figures so far."""
        if not is_float:
            share = self.equal / self.compared if self.compared and not self.plain.problem else None
            reason = self.plain.problem or "not a float tensor"
            return OutputRow(name=name, is_float=False, agreement=share, not_comparable=reason)
        optimized = None if self.optimizer_error else self.optimized.qsnr
        return OutputRow(name=name, qsnr_optimized=optimized, **vars(self.plain.figures()))


def worst_qsnr(outputs: Sequence[OutputRow]) -> float | None:
    """The one number that stands for a model. None if a float output has no figure."""
    figures = [row.qsnr for row in outputs if row.is_float]
    known = [figure for figure in figures if figure is not None]
    return min(known) if known and len(known) == len(figures) else None


def meets(qsnr: float | None, fail_below: Any) -> bool | None:
    """Whether an output passes the gate; None if there is no gate. JSON's infinities count too."""
    least = float(fail_below) if fail_below in ("inf", "-inf") else python_number(fail_below)
    if least is not None and not (isinstance(least, int | float) and not math.isnan(least)):
        raise OptionError(f"--fail-below is a number of dB, not {fail_below!r}.")
    return None if least is None else qsnr is not None and qsnr >= least


def optimizer_notes(sums: Sequence[OutputSums]) -> list[str]:
    """What to tell the user if the model fails under onnxruntime's default options."""
    return [
        f"With onnxruntime's default optimisations, {error}"
        for error in dict.fromkeys(own.optimizer_error for own in sums)
        if error
    ]


class OutputObserver:
    """Compares outputs. It runs the whole candidate itself, so that a failure is only a note."""

    def __init__(
        self,
        subject: Subject,
        model: ir.Model,
        pairs: Mapping[str, str],
        walked: Mapping[str, Key] | None = None,
        *,
        optimize: bool = True,
    ) -> None:
        """`pairs` gives `model`'s value for each reference tensor.

        `walked` gives the same values in a path of the walk, which spares the unoptimised run.
        """
        runtime, reference = subject.runtime, subject.reference
        self.names = [name for name in pairs if is_tappable(subject, name)]
        self.sums = {name: OutputSums() for name in self.names}
        self._pairs = pairs
        self._masks = mask_tensors(reference.model.graph)
        uncut = reference.has_float16
        self._float = Segment.of_model(subject.flat, runtime, self.names) if uncut else None
        keys = [(REFERENCE, name) for name in self.names]
        wanted = [pairs[name] for name in self.names]
        self._plain = None
        if walked is None or uncut or not walked.keys() >= set(self.names):
            self._plain = Segment.of_model(model, runtime, wanted)
        else:
            keys += [walked[name] for name in self.names]
        self.taps = [keys] if keys else []
        self._optimized = None
        try:
            if optimize:
                self._optimized = Segment.of_model(model, runtime, wanted, optimized=True)
        except ModelError as error:
            self._give_up(error)

    def observe(self, tap: int, values: Sequence[Any], frame: Frame) -> None:
        """Take one batch."""
        feed, count = frame.batch.feed, len(self.names)
        floats = dict(zip(self.names, values, strict=False))
        floats = floats if self._float is None else self._float.run(feed)
        walked = dict(zip(map(self._pairs.get, self.names), values[count:], strict=False))
        plain = walked if self._plain is None else self._plain.run(feed)
        optimized = {}
        try:
            optimized = self._optimized.run(feed) if self._optimized else {}
        except DataError as error:
            self._give_up(error)
        for name, sums in self.sums.items():
            x, y = as_array(floats.get(name)), as_array(plain.get(self._pairs[name]))
            if x is None or y is None:
                continue
            if x.dtype.kind == "f" and y.dtype.kind == "f":
                region = frame.region(name, x.shape)
                floor = SENTINEL if name in self._masks else -np.inf
                sums.plain.add(x, y, region, floor)
                if (fast := as_array(optimized.get(self._pairs[name]))) is not None:
                    sums.optimized.add(x, fast, region, floor)
            elif x.shape != y.shape:
                sums.plain.problem = f"shapes differ: {list(x.shape)} and {list(y.shape)}"
            elif x.size:
                same = frame.region(name, x.shape).select(np.asarray(x == y))
                sums.equal += int(same.sum())
                sums.compared += same.size

    def fork(self) -> Self:
        """An empty twin with the same sessions."""
        twin = copy.copy(self)
        twin.sums = {name: OutputSums() for name in self.names}
        return twin

    def merge(self, other: Self) -> None:
        """Add what a twin has seen."""
        for name, sums in self.sums.items():
            sums.merge(other.sums[name])

    def _give_up(self, error: Exception) -> None:
        self._optimized = None
        for sums in self.sums.values():
            sums.optimizer_error = str(error)


def is_tappable(subject: Subject, name: str) -> bool:
    """Whether a walk can hand out this reference tensor."""
    return name in subject.reference.stage or name in subject.flat.graph.initializers


def is_float_output(subject: Subject, name: str) -> bool:
    """Whether a reference value is a float tensor, or a sequence of them."""
    stored = subject.flat.graph.initializers.get(name)
    if stored is not None and stored.const_value is not None:
        return stored.const_value.dtype.is_floating_point()
    kind = subject.reference.types.get(name, "")
    return "map(" not in kind and any(own in kind for own in FLOAT_TYPES)


def as_array(value: Any) -> Any:
    """A tensor as it is, a sequence's tensors joined, and None for an absent value."""
    if isinstance(value, list):
        return np.concatenate([item.reshape(-1) for item in value]) if value else None
    return value


def measure_outputs(
    subject: Subject, model: ir.Model, names: Sequence[str], data: Dataset, *, optimize: bool = True
) -> tuple[list[OutputRow], list[str]]:
    """The rows of the tensors `names`, which `model` has too, and any notes."""
    walked = {name: ("model", name) for name in names} if is_large(model) else None
    pairs = {name: name for name in names}
    observer = OutputObserver(subject, model, pairs, walked, optimize=optimize)
    walk = Walk(subject.reference, [observer], {"model": Path(model)}, subject.mask)
    walk.run(data, "Measuring the outputs")
    sums = [observer.sums.get(name, OutputSums()) for name in names]
    rows = [own.row(n, is_float_output(subject, n)) for n, own in zip(names, sums, strict=True)]
    return rows, optimizer_notes(sums)
