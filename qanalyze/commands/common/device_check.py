"""`diff --model`: comparing a device's tensors with the model that it runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

import numpy as np

from qanalyze.context.model import ModelContext
from qanalyze.data import Batch
from qanalyze.data.dumps.dump import Dump, DumpReader
from qanalyze.errors import DataError, listing
from qanalyze.evaluate.nodes.own_error import OwnErrors, Side, Values
from qanalyze.execute.program import Reference
from qanalyze.graph.defaults import defaults
from qanalyze.graph.inputs import InputSpec
from qanalyze.matching.device.graph import DeviceGraph, Saved
from qanalyze.matching.device.readings import Convention, UnreadableError
from qanalyze.matching.steps import Tensor
from qanalyze.metrics.figures import Array
from qanalyze.progress import track
from qanalyze.results.base import Skipped
from qanalyze.results.diff import DiffRow

_EXACT_DB = 100.0


@dataclass(frozen=True)
class _Matched:
    """A dump, and the model's tensors in it."""

    dump: Dump
    saved: dict[Tensor, Saved]

    def open(self, convention: Convention) -> Side:
        return Side(DumpReader(self.dump), self.saved, convention)

    @property
    def forms(self) -> set[str]:
        return {self.dump.tensors[saved.name][0].form for saved in self.saved.values()}

    @property
    def conventions(self) -> list[Convention]:
        """The possible conventions, the likeliest first. Qualcomm's tools put channels last."""
        layouts = (True, False) if "bytes" in self.forms else (False, True)
        signs = (False,) if self.forms <= {"shaped"} else (False, True)
        return [Convention(last, other_sign) for other_sign in signs for last in layouts]


class DeviceCheck:
    """Measures a `device`'s total error and each node's own.

    The total is against `reference`, if that has more than inputs, or else the model's own run.
    The model's inputs come from the data, or else from `reference`, or else from `device`.
    """

    def __init__(self, context: ModelContext, reference: Dump | None, device: Dump) -> None:
        self._context = context
        self._graph = graph = DeviceGraph(Reference(context.prepared, context.runtime))
        saved, self.skipped = graph.find(device)
        self._device = _Matched(device, saved)
        in_reference, strays = graph.find(reference) if reference else ({}, [])
        self._reference = None if reference is None else _Matched(reference, in_reference)
        self.notes: list[str] = []
        self.samples = 0
        self._inputs = {tensor.name: tensor for tensor in graph.view.inputs}
        self._unknown: dict[str, None] = {}
        self._set_pixels_aside()
        if not saved:
            raise DataError(
                f"none of the device's tensors, such as {listing(device.tensors, 2)}, is named as "
                f"one of {context.loaded.name}, such as "
                f"{listing(map(graph.label, graph.tensors), 2)}. Give the model that was converted "
                "for the device as --model."
            )
        lone = [one.name for t, one in in_reference.items() if t.step and t not in saved]
        lone += [one.name for one in strays if one.name not in device.tensors]
        self.skipped += [Skipped(name=name, reason="only in A") for name in lone]

    def _set_pixels_aside(self) -> None:
        """Rockchip's runtime saves an image before it applies the mean and the deviation."""
        for tensor in self._inputs.values():
            saved = self._device.saved.get(tensor)
            if saved is None or not self._device.dump.tensors[saved.name][0].is_pixels:
                continue
            if self._context.has_data or (self._reference and tensor in self._reference.saved):
                del self._device.saved[tensor]
                self.skipped.append(Skipped(name=saved.name, reason="pixels, not yet normalised"))
            else:
                self.notes.append(
                    f"The device's {saved.name!r} may be pixels that it has not yet normalised, "
                    "which would make the first node look wrong. Give the input with --data."
                )

    def rows(self, axis: int | None) -> list[DiffRow]:
        """Return a row for each of the model's tensors that the device has saved."""
        errors = OwnErrors(self._graph, self._device.saved, axis)
        convention = self._convention()
        device, reference = self._sides(convention)
        if reference is not None and not any(tensor.step for tensor in reference.saved):
            reference = None  # it has only the inputs
        for inputs, blanks, samples in track(self._runs(convention, device), "Running each node"):
            errors.add(inputs, blanks, device, reference)
            self.samples += samples
        if errors.has_unread and (guessed := self._guessed_shapes()):
            raise DataError(
                f"the size of the input {listing(guessed, 3)} is open, and the device has not "
                "saved it. Give the device's samples with --data, or their size with --shape."
            )
        if device.has_more:
            self.notes.append(
                f"The device has saved more samples than the {self.samples:,} that were compared."
            )
        if self._unknown:
            self.notes.append(
                f"The tensors lack the input {listing(self._unknown, 3)}, so the nodes that read "
                "it were not checked. Give the device's samples with --data."
            )
        if errors.device_quantizes:
            self.notes.append(
                "The device has quantized nodes that the model leaves in float, so only a gross "
                "error stands out there. The quantized model as --model gives a finer check."
            )
        lacking = "only in B" if reference else "the model's input is not known"
        return [
            replace(row, not_comparable=row.not_comparable or lacking) if row.qsnr is None else row
            for row in errors.rows().values()
        ]

    def _guessed_shapes(self) -> list[str]:
        """The unknown inputs whose stand-ins may not have the size that the device ran on."""
        specs = [spec for spec in self._context.inputs if spec.name in self._unknown]
        lacking = [spec.name for spec in specs if _input_shape(spec, None, 1) is None]
        return [] if self._context.given.get("shape") else lacking

    def _sides(self, convention: Convention) -> tuple[Side, Side | None]:
        matched = self._reference
        reference = None if matched is None else matched.open(matched.conventions[0])
        return self._device.open(convention), reference

    def _convention(self) -> Convention:
        """Find the layout and the sign under which the fewest nodes are wrong in the first run."""
        scores = {}
        for convention in self._device.conventions:
            errors, device = (
                OwnErrors(self._graph, self._device.saved),
                self._device.open(convention),
            )
            for inputs, blanks, _ in islice(self._runs(convention, device), 1):
                errors.add(inputs, blanks, device, None)
            rows = [row for row in errors.rows().values() if row.local_qsnr is not None]
            wrong = sum(bool(row.wrong) for row in rows)
            if not wrong and not errors.exceptions:
                return convention
            quality = np.clip([row.local_qsnr or 0.0 for row in rows], -_EXACT_DB, _EXACT_DB)
            scores[convention] = wrong, errors.exceptions, -float(quality.sum())
        return min(scores, key=scores.__getitem__)

    def _runs(self, convention: Convention, device: Side) -> Iterator[tuple[Values, Values, int]]:
        """Each run's known inputs, stand-ins for the others, and its number of samples."""
        context, usual = self._context, defaults(self._context.prepared.graph)
        holders = [side for side in reversed(self._sides(convention)) if side is not None]
        batches: Iterator[Batch | None] = iter(context.data) if context.has_data else repeat(None)
        samples, limit = 0, context.options.samples
        while device.has_more and (limit is None or samples < limit):
            if (batch := next(batches, None)) is None and context.has_data:
                return
            inputs, blanks = Values(), Values()
            for spec in context.inputs:
                if (tensor := self._inputs.get(spec.name)) is None:
                    continue
                holder = next((side for side in holders if tensor in side.saved), None)
                if batch is not None and spec.name in batch.feed:
                    inputs[tensor] = _real(tensor, batch.feed[spec.name])
                elif holder is not None:
                    if (values := self._saved_input(spec, tensor, holder)) is None:
                        return
                    inputs[tensor] = values
                elif spec.name in usual:
                    inputs[tensor] = usual[spec.name]
                else:
                    blanks[tensor] = _real(tensor, context.sample_feed[spec.name])
                    self._unknown[spec.name] = None
            size = batch.size if batch else _samples_in({**inputs, **blanks})
            samples += size
            yield inputs, blanks, size

    def _saved_input(self, spec: InputSpec, tensor: Tensor, side: Side) -> Array | None:
        """The next run's values of an input that a dump has. None after the last."""
        name = side.saved[tensor].name
        if (stored := side.reader.peek(name)) is None:
            return None
        found = stored.open().shape if stored.form == "shaped" else None
        shape = _input_shape(spec, found, self._context.options.batch_size or 1)
        if shape is None:
            shape = np.shape(self._context.sample_feed[spec.name])
        like = np.zeros(shape, np.float32 if tensor.is_real else spec.dtype)
        try:
            reading = side.read(tensor, like, trust_values=False)
        except UnreadableError as error:
            raise DataError(
                f"the saved {name!r} is not the model's input {spec.name!r} ({error}). Give the "
                "device's samples with --data, or the input's size with --shape."
            ) from error
        return None if reading is None else reading.values


def _input_shape(
    spec: InputSpec, found: tuple[int, ...] | None, batch_size: int
) -> tuple[int, ...] | None:
    """An input's shape in one run, with open sizes from the shape that it was saved in."""
    if not spec.shape:
        return found if spec.shape is None else ()
    first, *rest = spec.shape
    options = [rest] if found is None else [found[1:], (*found[-1:], *found[1:-1])]
    for sizes in (option for option in options if len(option) == len(rest)):
        known = [size for size in sizes if isinstance(size, int)]
        pairs = zip(rest, sizes, strict=True)
        if len(known) == len(rest) and all(a == b for a, b in pairs if isinstance(a, int)):
            rows = found[0] if found and spec.unbatched else batch_size
            return first if isinstance(first, int) else rows, *known
    return None


def _real(tensor: Tensor, values: Any) -> Any:
    """A feed's array as real values, also for a model that takes quantized integers."""
    return values if tensor.coding is None else tensor.coding.decode(values)


def _samples_in(inputs: Mapping[Tensor, Any]) -> int:
    return min((len(values) for values in inputs.values() if np.ndim(values) > 1), default=1)
