"""Samples stacked in one array for each input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qanalyze.data.arrays import LazyArray, Slicer
from qanalyze.data.dataset import Feeds, Source, even_batches
from qanalyze.data.fit import check_type, match_names, misfit, unused_notes
from qanalyze.data.options import DataOptions
from qanalyze.data.slots import Slot, batch_size
from qanalyze.errors import DataError, OptionError
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class _Stack:
    """How one input's array holds its samples."""

    slot: Slot
    array: LazyArray
    axis: int | None
    """The axis that counts the samples. None: the array is one value."""
    extra: bool = False
    """That axis is not one of the input's own, so each position is a whole value."""

    @property
    def count(self) -> int:
        return 1 if self.axis is None else self.array.shape[self.axis]

    @property
    def joins(self) -> bool:
        """Whether several of its samples can go in one run."""
        axis = self.slot.batch_axis
        if not self.extra or axis is None:
            return True
        return self.array.shape[axis + 1] == 1 and self.slot.batch is None


def stacked_source(
    arrays: Mapping[str, LazyArray],
    slots: Sequence[Slot],
    options: DataOptions,
    origin: str,
    files: tuple[Path, ...] = (),
    notes: Sequence[str] = (),
) -> Source:
    """Cut arrays into batches."""
    keys = match_names(slots, arrays, origin)
    stacks = [_stack(slot, arrays[keys[slot.name]], origin) for slot in slots if slot.name in keys]
    told = [*notes, *unused_notes(arrays, keys.values(), origin)]
    for stack in stacks:
        told += check_type(stack.slot, stack.array.dtype, stack.array.shape, origin)
    count = _count(stacks, origin)
    shared = [stack.slot.name for stack in stacks if stack.count < count and stack.array.size > 1]
    told += [f"Every sample gets the same value of the input {name!r}." for name in shared]
    step = _step(stacks, options, count, origin)
    fixed = any(stack.slot.batch for stack in stacks if stack.slot.batch_axis == 0)
    sizes, left_over = even_batches(count, options.samples, step, fixed)

    def read(indices: Sequence[int]) -> Feeds:
        with ExitStack() as opened:
            varying = [
                (stack, opened.enter_context(stack.array.slicer(stack.axis)))
                for stack in stacks
                if stack.axis is not None and stack.count > 1
            ]
            single = [(stack, _only_value(stack)) for stack in stacks if stack.count == 1]
            for index in indices:
                start, size = index * step, int(sizes[index])
                feed = {s.slot.name: _cut(s, take, start, size, origin) for s, take in varying}
                yield feed | {s.slot.name: _repeated(s.slot, value, size) for s, value in single}

    def digest() -> bytes:
        return b"".join(stack.array.digest() for stack in stacks)

    return Source(origin, sizes, read, digest, count, (*told, *left_over), files)


def _stack(slot: Slot, array: LazyArray, origin: str) -> _Stack:
    shape = array.shape
    if slot.sequence:  # the sequence's items lie along one more axis
        if len(shape) > 1 and slot.shape is not None and slot.fits(shape[2:]):
            return _Stack(slot, array, 0, extra=True)
        if shape and slot.fits(shape[1:]):
            return _Stack(slot, array, None)
    elif shape and slot.batch_axis is not None and slot.fits(shape, but_batch=True):
        return _Stack(slot, array, slot.batch_axis)
    elif shape and slot.fits(shape[1:]):
        return _Stack(slot, array, 0, extra=True)
    elif slot.completed(shape) is not None:
        return _Stack(slot, array, None)
    elif shape and slot.completed(shape[1:]) is not None:
        return _Stack(replace(slot, batch_axis=None), array, 0, extra=True)
    raise misfit(slot, array.dtype, shape, origin)


def _count(stacks: Sequence[_Stack], origin: str) -> int:
    count = max((stack.count for stack in stacks), default=1)
    if any(stack.count == 0 for stack in stacks):
        raise DataError(f"{origin} holds no samples. Save at least one.")
    for stack in stacks:
        # One value may serve all samples only where it is a setting or a state, not a sample.
        sample = stack.slot.batch_axis == 0 and len(stack.slot.shape or ()) > 1
        if stack.count != count and (stack.count != 1 or sample):
            counts = ", ".join(f"{each.count} for {each.slot.name!r}" for each in stacks)
            raise DataError(
                f"{origin} holds different numbers of samples: {counts}. Stack the same number "
                "for every input along axis 0, or give one feed a file in a folder."
            )
    return count


def _step(stacks: Sequence[_Stack], options: DataOptions, count: int, origin: str) -> int:
    step = batch_size([stack.slot for stack in stacks], options.batch_size)
    whole = [stack for stack in stacks if not stack.joins]
    if whole and options.batch_size not in (None, 1, whole[0].slot.batch):
        raise OptionError(
            f"--batch-size is {options.batch_size}, but {origin} already holds whole batches for "
            f"{whole[0].slot.name!r}. Leave it out."
        )
    if whole:
        return 1
    if count < step and options.batch_size is None:
        raise DataError(
            f"the model's batch is fixed at {step}, but {origin} holds only {count} samples. "
            f"Give at least {step}."
        )
    return step


def _only_value(stack: _Stack) -> Array:
    values = stack.array.load()
    return values[0, ...] if stack.extra else values


def _repeated(slot: Slot, value: Array, size: int) -> Array:
    if size == 1 or slot.batch_axis is None or value.ndim == 0:
        return value
    value = value.reshape(slot.completed(value.shape) or value.shape)
    return np.repeat(value, size, slot.batch_axis)


def _cut(stack: _Stack, take: Slicer, start: int, size: int, origin: str) -> Array:
    values = take(start, start + size)
    if not stack.extra:
        return values
    if size > 1 and stack.slot.batch_axis is not None:
        return np.concatenate(list(values), stack.slot.batch_axis)
    if size > 1 and (values != values[:1]).any():
        raise DataError(
            f"input {stack.slot.name!r} takes one value for a whole batch, but samples {start} to "
            f"{start + size - 1} of {origin} differ in it. Leave out --batch-size."
        )
    return values[0, ...]
