"""Seeded random inputs, for when the user has no data."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qanalyze.data.dataset import Feeds, Source, even_batches
from qanalyze.data.fit import is_float
from qanalyze.data.options import DataOptions, Shapes
from qanalyze.data.slots import Dim, Slot, batch_size, leading
from qanalyze.errors import DataError
from qanalyze.graph.inputs import Feed
from qanalyze.limits import MAX_TENSOR_BYTES
from qanalyze.metrics.figures import Array

Accepts = Callable[[Feed], str | None]
"""Runs the model on a feed, and gives its refusal or None."""

DEFAULT_SAMPLES = 8
_MAX_GUESSED_ELEMENTS = 1 << 25
_SEQUENCE_ITEMS = 2
_WORDS = np.array(["red", "green", "blue", "one", "two", "three", "cat", "dog"], object)


@dataclass(frozen=True)
class _Guess:
    """Sizes for the open dimensions."""

    size: int
    channels: int | None = None
    """For an open axis of colours or of spectrogram bands."""
    step: int | None = None
    """For the new tokens of a decoder with a cache."""


_GUESSES = (
    _Guess(128),
    _Guess(128, step=1),
    _Guess(224, channels=3),
    _Guess(512, channels=3),
    _Guess(32, channels=3),
    _Guess(28, channels=1),
    _Guess(3000, channels=80),
    _Guess(16000, channels=1),
    *(_Guess(size) for size in (256, 64, 16, 8, 4, 1)),
)


def random_source(slots: Sequence[Slot], options: DataOptions, accepts: Accepts | None) -> Source:
    """Random samples of the first usual size that the model accepts."""
    step = batch_size(slots, options.batch_size)
    fixed = any(slot.batch for slot in leading(slots))
    count = options.samples or DEFAULT_SAMPLES
    if fixed:
        count = -(-count // step) * step
    sizes, notes = even_batches(count, options.samples, step, fixed)
    seed = options.seed

    def feed(shapes: Shapes, index: int) -> Feed:
        if fixed:
            return _sample(slots, shapes, seed, index)
        parts = [_sample(slots, shapes, seed, index * step + n) for n in range(sizes[index])]
        return {
            slot.name: parts[0][slot.name]
            if slot.batch_axis is None or slot.batch is not None
            else np.concatenate([part[slot.name] for part in parts], slot.batch_axis)
            for slot in slots
        }

    refusals: list[tuple[Shapes, str]] = []
    for shapes in _candidates(slots):
        refusal = None if accepts is None else accepts(feed(shapes, 0))
        if refusal is None:
            break
        refusals.append((shapes, refusal))
    else:
        raise _refused(refusals)
    if refusals:
        notes.append(f"The model refused the usual sizes, so inputs are {_spell(shapes)}.")

    def read(indices: Sequence[int]) -> Feeds:
        for index in indices:
            yield feed(shapes, index)

    total = int(sizes.sum())
    description = f"{total} random sample{'s' * (total != 1)} (seed {seed})"
    identity = f"{seed} {shapes}".encode()
    return Source(description, sizes, read, lambda: identity, total, tuple(notes), random=True)


def _spell(shapes: Shapes) -> str:
    shown = [f"{name}:{'x'.join(map(str, shape)) or '[]'}" for name, shape in shapes.items()]
    return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if len(shown) > 4 else "")


def _refused(refusals: Sequence[tuple[Shapes, str]]) -> DataError:
    shapes, reason = refusals[0]
    others = f", and {len(refusals) - 1} other usual sizes" if len(refusals) > 1 else ""
    return DataError(
        f"the model refused random inputs of {_spell(shapes)}{others}: {reason.rstrip('. ')}. "
        "Give the sizes with --shape name:1x3x224x224, or real inputs with --data."
    )


def _candidates(slots: Sequence[Slot]) -> Iterator[Shapes]:
    every: list[Shapes] = []
    for guess in _GUESSES:
        if (shapes := _shapes(slots, guess)) not in every:
            every.append(shapes)

    def elements(shapes: Shapes) -> int:
        return max(map(math.prod, shapes.values()), default=0)

    least = min(map(elements, every))
    if least * 8 > MAX_TENSOR_BYTES:
        raise DataError(
            f"random inputs of {_spell(min(every, key=elements))} are past the limit of "
            f"{MAX_TENSOR_BYTES:,} bytes for one tensor. Give smaller sizes with --shape."
        )
    return (shapes for shapes in every if elements(shapes) <= max(least, _MAX_GUESSED_ELEMENTS))


def _named(slot: Slot, pattern: str) -> bool:
    return re.search(pattern, slot.name, re.IGNORECASE) is not None


def _is_cache(slot: Slot) -> bool:
    rank = len(slot.shape or ())
    return rank >= 3 and _named(slot, "past|cache") and not _named(slot, "encoder|cross|mask")


def _is_tokens(slot: Slot) -> bool:
    return bool(slot.shape) and _named(slot, r"input_ids|inputs_embeds|tokens$|position")


def _lengths(slots: Sequence[Slot], shapes: Shapes) -> tuple[int, int]:
    """The number of cached tokens and of new ones."""
    past = next((shapes[s.name][_time_axis(s)] for s in slots if _is_cache(s)), 0)
    new = (shapes[s.name][min(1, len(shapes[s.name]) - 1)] for s in slots if _is_tokens(s))
    return past, next(new, 0)


def _time_axis(cache: Slot) -> int:
    dims = enumerate(cache.shape or ())
    return next((axis for axis, dim in dims if re.search("seq|len", str(dim))), -2)


def _shapes(slots: Sequence[Slot], guess: _Guess) -> Shapes:
    decoder = any(map(_is_cache, slots))
    batch = max((slot.batch or 1 for slot in leading(slots)), default=1)
    named: dict[str, int] = {}

    def size(slot: Slot, dims: tuple[Dim, ...], axis: int) -> int:
        dim = dims[axis]
        if isinstance(dim, int):
            return dim
        if dim is not None and "+" in dim:
            terms = [term.strip() for term in dim.split("+")]
            return sum(int(t) if t.isdecimal() else named.get(t, guess.size) for t in terms)
        value = guess.size
        if axis == slot.batch_axis or "batch" in (dim or "").lower():
            value = batch
        elif guess.channels and _is_channels(slot, dims, axis):
            value = guess.channels
        elif guess.step and decoder and _is_tokens(slot):
            value = guess.step
        return value if dim is None else named.setdefault(dim, value)

    shapes: Shapes = {}
    for slot in sorted(slots, key=lambda slot: _named(slot, "mask")):  # masks follow the others
        dims = (None, None) if slot.shape is None else slot.shape
        shapes[slot.name] = tuple(size(slot, dims, axis) for axis in range(len(dims)))
    past, new = _lengths(slots, shapes)
    for slot in slots:
        open_end = slot.shape and not isinstance(slot.shape[-1], int)
        if decoder and new and open_end and _named(slot, "mask") and not _named(slot, "encoder"):
            shapes[slot.name] = (*shapes[slot.name][:-1], past + new)
    return {slot.name: shapes[slot.name] for slot in slots}


def _is_channels(slot: Slot, dims: tuple[Dim, ...], axis: int) -> bool:
    if re.search("channel|feature|mel", str(dims[axis]), re.IGNORECASE):
        return True
    last_is_colours = dims[-1] in (1, 3, 4) or "channel" in str(dims[-1]).lower()
    return axis == 1 and len(dims) >= 3 and not last_is_colours and not _is_cache(slot)


def _sample(slots: Sequence[Slot], shapes: Shapes, seed: int, index: int) -> Feed:
    generator = np.random.default_rng([seed, index])

    def draw(slot: Slot) -> Array:
        values = _values(slot, slots, shapes, generator)
        return np.array(np.broadcast_to(values, shapes[slot.name]), slot.dtype, order="C")

    return {
        slot.name: [draw(slot) for _ in range(_SEQUENCE_ITEMS)] if slot.sequence else draw(slot)
        for slot in slots
    }


def _values(
    slot: Slot, slots: Sequence[Slot], shapes: Shapes, generator: np.random.Generator
) -> Array | int:
    shape = shapes[slot.name]
    if slot.dtype.hasobject:
        return np.asarray(generator.choice(_WORDS, shape))
    if _named(slot, "mask"):
        return 1
    if is_float(slot.dtype):
        return generator.standard_normal(shape, np.float32)
    if slot.dtype.kind == "b":
        # A switch stays put, so that every sample takes the same branch.
        return 1 if math.prod(shape) == 1 else generator.integers(0, 2, shape)
    top = int(np.iinfo(slot.dtype).max) if slot.dtype.kind in "iu" else 1
    if _named(slot, "position") and shape:
        positions = _lengths(slots, shapes)[0] + np.arange(shape[-1])
        return np.minimum(positions, min(top, (slot.index_limit or top + 1) - 1))
    if slot.index_limit:
        return generator.integers(0, min(slot.index_limit - 1, top), shape, endpoint=True)
    if _named(slot, "^sr$|sampl(e|ing)_?rate"):
        return min(top, 16000)
    if _named(slot, "token_type|segment"):
        return 0
    if _named(slot, "len|size|shape"):
        return min(top, _extent(slots, shapes))
    if slot.dtype.itemsize == 1 and slot.dtype.kind in "iu":
        return generator.integers(np.iinfo(slot.dtype).min, top, shape, endpoint=True)
    return 1 if math.prod(shape) == 1 else generator.integers(0, 2, shape)


def _extent(slots: Sequence[Slot], shapes: Shapes) -> int:
    """The size that an input of lengths most likely refers to: the main input's open axis."""
    main = max(slots, key=lambda slot: math.prod(shapes[slot.name]))
    sizes = [(axis, size) for axis, size in enumerate(shapes[main.name]) if axis != main.batch_axis]
    guessed = [size for axis, size in sizes if not (main.shape and type(main.shape[axis]) is int)]
    return (guessed or [size for _, size in sizes] or [1])[0]
