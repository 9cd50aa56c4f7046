"""Samples stacked in one array for each input."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qanalyze.data.arrays import LazyArray, Slicer
from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.feeds import FeedFile
from qanalyze.data.fit import check_type, match_names, misfit, unused_notes
from qanalyze.data.inputs import Input, batch_size
from qanalyze.data.options import DataOptions
from qanalyze.data.sampling import select_samples
from qanalyze.errors import DataError, OptionError
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class _Stack:
    """How one input's array holds its samples."""

    spec: Input
    array: LazyArray
    axis: int | None
    """The axis along which the samples lie. With None, the whole array is one value."""
    extra: bool = False
    """Whether that axis is in addition to the input's axes, so each slice is a whole feed."""

    @property
    def count(self) -> int:
        return 1 if self.axis is None else self.array.shape[self.axis]

    @property
    def batchable(self) -> bool:
        """Whether several of its samples can go in one run."""
        axis = self.spec.batch_axis
        if not self.extra or axis is None:
            return True
        return self.array.shape[axis + 1] == 1 and self.spec.batch is None


def stacked_source(
    arrays: Mapping[str, LazyArray],
    specs: Sequence[Input],
    options: DataOptions,
    origin: str,
    files: tuple[Path, ...] = (),
) -> Source:
    """Cut arrays into batches."""
    keys = match_names(specs, arrays, origin)
    stacks = [_stack(spec, arrays[keys[spec.name]], origin) for spec in specs if spec.name in keys]
    notes = unused_notes(arrays, keys.values(), origin)
    for stack in stacks:
        notes += check_type(stack.spec, stack.array.dtype, stack.array.shape, origin)
    count = max((stack.count for stack in stacks), default=1)
    # A state for a model with a fixed batch is one whole batch.
    stacks = [
        replace(s, axis=None) if not s.extra and s.count == s.spec.batch and s.count < count else s
        for s in stacks
    ]
    _check_counts(stacks, count, origin)
    shared = [s.spec.name for s in stacks if s.count < count and s.spec.shape not in ((), (1,))]
    notes += [f"Every sample gets the same value of the input {name!r}." for name in shared]
    if any(stack.spec.unbatched for stack in stacks) and all(s.axis is None for s in stacks):
        notes.append(
            f"The model combines the rows of its inputs, so {origin} ran whole, as one sample. "
            "For more, stack them along a new first axis, or give a folder with a file for each."
        )
    step = _step(stacks, options, origin)
    fixed = any(stack.spec.batch for stack in stacks if stack.spec.batch_axis == 0)
    taken = select_samples(count, options, step, fixed, origin)

    def read(indices: Sequence[int]) -> Feeds:
        with ExitStack() as opened:
            varying = [
                (stack, opened.enter_context(stack.array.slicer(stack.axis)))
                for stack in stacks
                if stack.axis is not None and stack.count > 1
            ]
            single = [(stack, _only_value(stack)) for stack in stacks if stack.count == 1]
            for index in indices:
                rows = taken.batch(index)
                feed = {s.spec.name: _cut(s, take, rows, origin) for s, take in varying}
                yield feed | {s.spec.name: _repeated(s.spec, x, len(rows)) for s, x in single}

    def digest() -> bytes:
        return b"".join(stack.array.digest() for stack in stacks)

    notes += taken.notes
    source = Source(origin, taken.sizes, read, digest, count, tuple(notes), files)
    source = replace(source, positions=taken.positions)
    has_gaps = taken.positions[-1] >= len(taken.positions)
    if has_gaps and any(stack.array.is_compressed for stack in stacks):
        return replace(source, read=_copied(source))
    return source


def _copied(source: Source) -> Callable[[Sequence[int]], Feeds]:
    """Read the batches into a temporary file, so that a large archive is inflated only once."""
    file = FeedFile()
    for feed in source.read(range(len(source.sizes))):
        file.append(feed)
    return file.read


def _stack(spec: Input, array: LazyArray, origin: str) -> _Stack:
    shape = array.shape
    if spec.sequence:  # the sequence's items lie along one more axis
        if len(shape) > 1 and spec.shape is not None and spec.fits(shape[2:]):
            return _Stack(spec, array, 0, extra=True)
        if shape and spec.fits(shape[1:]):
            return _Stack(spec, array, None)
    elif shape and spec.batch_axis is not None and spec.fits(shape, but_batch=True):
        return _Stack(spec, array, spec.batch_axis)
    elif shape and spec.fits(shape[1:]):
        return _Stack(spec, array, 0, extra=True)
    elif spec.completed(shape) is not None:
        return _Stack(spec, array, None)
    elif shape and spec.completed(shape[1:]) is not None:
        return _Stack(replace(spec, batch_axis=None), array, 0, extra=True)
    raise misfit(spec, array.dtype, shape, origin)


def _check_counts(stacks: Sequence[_Stack], count: int, origin: str) -> None:
    """Check that each input has a value for each sample, or one for all, as a setting may."""
    if any(stack.count == 0 for stack in stacks):
        raise DataError(f"{origin} holds no samples. Save at least one.")
    once = [stack for stack in stacks if stack.count < count]
    # A mask with padding fits only its own sample, so it cannot be shared. Nor can only the masks
    # vary.
    padded = any(_is_padding_mask(stack) and not stack.array.load().all() for stack in once)
    only_masks = all(_is_padding_mask(stack) for stack in stacks if stack.count == count)
    if any(stack.count != 1 for stack in once) or padded or (once and only_masks):
        counts = ", ".join(f"{each.count} for {each.spec.name!r}" for each in stacks)
        raise DataError(
            f"{origin} holds different numbers of samples: {counts}. Stack the same number "
            "for every input along axis 0, or give one feed a file in a folder."
        )


def _is_padding_mask(stack: _Stack) -> bool:
    spec = stack.spec
    return "mask" in spec.name.lower() and spec.batch_axis == 0 and len(spec.shape or ()) == 2


def _step(stacks: Sequence[_Stack], options: DataOptions, origin: str) -> int:
    step = batch_size([stack.spec for stack in stacks], options.batch_size)
    whole = [stack for stack in stacks if not stack.batchable]
    if whole and options.batch_size not in (None, 1, whole[0].spec.batch):
        raise OptionError(
            f"--batch-size is {options.batch_size}, but {origin} already holds whole batches for "
            f"{whole[0].spec.name!r}. Leave it out."
        )
    return 1 if whole else step


def _only_value(stack: _Stack) -> Array:
    values = stack.array.load()
    return values[0, ...] if stack.extra else values


def _repeated(spec: Input, value: Array, size: int) -> Array:
    if size == 1 or spec.batch_axis is None or value.ndim == 0:
        return value
    value = value.reshape(spec.completed(value.shape) or value.shape)
    if spec.batch == value.shape[spec.batch_axis] == size:
        return value
    return np.repeat(value, size, spec.batch_axis)


def _cut(stack: _Stack, take: Slicer, rows: Sequence[int], origin: str) -> Array:
    size = len(rows)
    if rows[-1] - rows[0] < size:
        values = take(rows[0], rows[-1] + 1)
    else:
        values = np.concatenate([take(row, row + 1) for row in rows], stack.axis)
    if not stack.extra:
        return values
    if size > 1 and stack.spec.batch_axis is not None:
        return np.concatenate(list(values), stack.spec.batch_axis)
    if size > 1 and (values != values[:1]).any():
        raise DataError(
            f"input {stack.spec.name!r} takes one value for a whole batch, but samples {rows[0]} "
            f"to {rows[-1]} of {origin} differ in it. Leave out --batch-size."
        )
    return values[0, ...]
