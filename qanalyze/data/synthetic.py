"""Seeded random inputs, for when the user has no data."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.fit import is_float
from qanalyze.data.inputs import Dim, Input, batch_size, leading
from qanalyze.data.options import DataOptions, Shapes
from qanalyze.data.sampling import select_samples
from qanalyze.errors import DataError
from qanalyze.graph.inputs import Feed
from qanalyze.limits import MAX_TENSOR_BYTES
from qanalyze.metrics.figures import Array

Accepts = Callable[[Feed], str | None]
"""Runs the model on a feed, and gives its refusal or None."""

DEFAULT_SAMPLES = 8
TRIAL_BATCHES = 8
"""The number of generated batches that a model is tried on without data. The compression guard sees
the same ones, so that it can repair what the trial would refuse."""
STATE_NAME = "(conv|ssm|recurrent)_?states?"
_KEYS_OR_VALUES = "key(?!_values)|(?<!key_)value"
"""Matches "key" or "value", but not the prefix past_key_values, which some states have too."""
_MAX_GUESSED_ELEMENTS = 1 << 25
_MAX_INDEX = 2**63 - 1
_SEQUENCE_ITEMS = 2
_WORDS = np.array(["red", "green", "blue", "one", "two", "three", "cat", "dog"], object)


@dataclass(frozen=True)
class _Sizes:
    """Sizes for the open dimensions."""

    size: int
    channels: int | None = None
    """The size of an open axis of colours or of spectrogram bands."""
    step: int | None = None
    """The number of new tokens, for a decoder with a cache."""


_GUESSES = (
    _Sizes(128),
    _Sizes(128, step=1),
    _Sizes(224, channels=3),
    _Sizes(512, channels=3),
    _Sizes(32, channels=3),
    _Sizes(28, channels=1),
    _Sizes(3000, channels=80),
    _Sizes(16000, channels=1),
    *(_Sizes(size) for size in (256, 64, 16, 8, 4, 1)),
)


def random_source(specs: Sequence[Input], options: DataOptions, accepts: Accepts | None) -> Source:
    """Random samples of the first usual size that the model accepts."""
    step = batch_size(specs, options.batch_size)
    fixed = any(spec.batch for spec in leading(specs))
    count = options.samples or DEFAULT_SAMPLES
    if fixed:
        count = -(-count // step) * step
    taken = select_samples(count, replace(options, keep_first=True), step, fixed, "random inputs")
    sizes, notes = taken.sizes, list(taken.notes)
    seed = options.seed

    def feed(shapes: Shapes, index: int) -> Feed:
        if fixed:
            return _sample(specs, shapes, seed, index)
        parts = [_sample(specs, shapes, seed, index * step + n) for n in range(sizes[index])]
        return {
            spec.name: parts[0][spec.name]
            if spec.batch_axis is None or spec.batch is not None
            else np.concatenate([part[spec.name] for part in parts], spec.batch_axis)
            for spec in specs
        }

    refusals: list[tuple[Shapes, str]] = []
    for shapes in _candidates(specs):
        refusal = None if accepts is None else accepts(feed(shapes, 0))
        if refusal is None:
            break
        refusals.append((shapes, refusal))
    else:
        raise _refused(refusals)
    if refusals:
        notes.append(f"The model refused the usual sizes, so inputs are {_describe(shapes)}.")

    def read(indices: Sequence[int]) -> Feeds:
        return (feed(shapes, index) for index in indices)

    total = int(sizes.sum())
    description = f"{total} random sample{'s' * (total != 1)} (seed {seed})"
    identity = f"{seed} {shapes}".encode()
    return Source(description, sizes, read, lambda: identity, total, tuple(notes), random=True)


def _describe(shapes: Shapes) -> str:
    shown = [f"{name}:{'x'.join(map(str, shape)) or '[]'}" for name, shape in shapes.items()]
    return ", ".join(shown[:4]) + (f" and {len(shown) - 4} more" if len(shown) > 4 else "")


def _refused(refusals: Sequence[tuple[Shapes, str]]) -> DataError:
    shapes, reason = refusals[0]
    others = f", and {len(refusals) - 1} other usual sizes" if len(refusals) > 1 else ""
    return DataError(
        f"the model refused random inputs of {_describe(shapes)}{others}: {reason.rstrip('. ')}. "
        "Give the sizes with --shape name:1x3x224x224, or real inputs with --data."
    )


def _candidates(specs: Sequence[Input]) -> Iterator[Shapes]:
    every: list[Shapes] = []
    for guess in _GUESSES:
        if (shapes := _shapes(specs, guess)) not in every:
            every.append(shapes)

    def elements(shapes: Shapes) -> int:
        return max(map(math.prod, shapes.values()), default=0)

    least = min(map(elements, every))
    if least * 8 > MAX_TENSOR_BYTES:
        raise DataError(
            f"random inputs of {_describe(min(every, key=elements))} are past the limit of "
            f"{MAX_TENSOR_BYTES:,} bytes for one tensor. Give smaller sizes with --shape."
        )
    return (shapes for shapes in every if elements(shapes) <= max(least, _MAX_GUESSED_ELEMENTS))


def _named(spec: Input, pattern: str) -> bool:
    return re.search(pattern, spec.name, re.IGNORECASE) is not None


def is_cache(spec: Input) -> bool:
    """Whether an input holds what a decoder keeps of earlier tokens: keys, values or a state."""
    is_named = _named(spec, f"past|cache|{STATE_NAME}") and not _named(spec, "encoder|cross|mask")
    return len(spec.shape or ()) >= 3 and is_named


def is_fixed_state(spec: Input) -> bool:
    """Whether a cache keeps its size, as that of a convolution or of a state-space layer does.

    The name must say so, as keys and values in a buffer of fixed length have the same form.
    """
    sizes = (size for axis, size in enumerate(spec.shape or ()) if axis != spec.batch_axis)
    is_named = _named(spec, "conv|ssm|recurrent|mamba|state") and not _named(spec, _KEYS_OR_VALUES)
    return is_cache(spec) and is_named and all(isinstance(size, int) for size in sizes)


def counts_logits(spec: Input) -> bool:
    """Whether an input says how many of the last positions get logits. 0 stands for all."""
    return spec.shape in ((), (1,)) and _named(spec, "logits_to_keep")


def _is_tokens(spec: Input) -> bool:
    return bool(spec.shape) and _named(spec, r"input_ids|inputs_embeds|tokens$|position")


def _lengths(specs: Sequence[Input], shapes: Shapes) -> tuple[int, int]:
    """The number of cached tokens and of new ones."""
    growing = (spec for spec in specs if is_cache(spec) and not is_fixed_state(spec))
    past = next((shapes[s.name][_time_axis(s)] for s in growing), 0)
    new = (shapes[s.name][min(1, len(shapes[s.name]) - 1)] for s in specs if _is_tokens(s))
    return past, next(new, 0)


def _time_axis(cache: Input) -> int:
    dims = enumerate(cache.shape or ())
    return next((axis for axis, dim in dims if re.search("seq|len", str(dim))), -2)


def _shapes(specs: Sequence[Input], guess: _Sizes) -> Shapes:
    decoder = any(map(is_cache, specs))
    batch = max((spec.batch or 1 for spec in leading(specs)), default=1)
    named: dict[str, int] = {}

    def size(spec: Input, dims: tuple[Dim, ...], axis: int) -> int:
        dim = dims[axis]
        if isinstance(dim, int):
            return dim
        if dim is not None and "+" in dim:
            terms = [term.strip() for term in dim.split("+")]
            return sum(int(t) if t.isdecimal() else named.get(t, guess.size) for t in terms)
        value = guess.size
        if axis == spec.batch_axis or "batch" in (dim or "").lower():
            value = batch
        elif guess.channels and _is_channels(spec, dims, axis):
            value = guess.channels
        elif guess.step and decoder and _is_tokens(spec):
            value = guess.step
        return value if dim is None else named.setdefault(dim, value)

    shapes: Shapes = {}
    for spec in sorted(specs, key=lambda spec: _named(spec, "mask")):  # masks follow the others
        dims = (None, None) if spec.shape is None else spec.shape
        shapes[spec.name] = tuple(size(spec, dims, axis) for axis in range(len(dims)))
    past, new = _lengths(specs, shapes)
    for spec in specs:
        open_end = spec.shape and not isinstance(spec.shape[-1], int)
        if decoder and new and open_end and _named(spec, "mask") and not _named(spec, "encoder"):
            shapes[spec.name] = (*shapes[spec.name][:-1], past + new)
    return {spec.name: shapes[spec.name] for spec in specs}


def _is_channels(spec: Input, dims: tuple[Dim, ...], axis: int) -> bool:
    if re.search("channel|feature|mel", str(dims[axis]), re.IGNORECASE):
        return True
    last_is_colours = dims[-1] in (1, 3, 4) or "channel" in str(dims[-1]).lower()
    return axis == 1 and len(dims) >= 3 and not last_is_colours and not is_cache(spec)


def _sample(specs: Sequence[Input], shapes: Shapes, seed: int, index: int) -> Feed:
    generator = np.random.default_rng([seed, index])

    def draw(spec: Input) -> Array:
        values = _values(spec, specs, shapes, generator)
        return np.array(np.broadcast_to(values, shapes[spec.name]), spec.dtype, order="C")

    return {
        spec.name: [draw(spec) for _ in range(_SEQUENCE_ITEMS)] if spec.sequence else draw(spec)
        for spec in specs
    }


def _values(
    spec: Input, specs: Sequence[Input], shapes: Shapes, generator: np.random.Generator
) -> Array | int:
    shape = shapes[spec.name]
    if spec.dtype.hasobject:
        return np.asarray(generator.choice(_WORDS, shape))
    if _named(spec, "mask"):
        return 1
    if is_float(spec.dtype):
        noise = generator.standard_normal(shape, np.float32)
        if not spec.lookups:
            return noise
        # some columns of a table may be categories that index an embedding
        rows = _table_rows(spec, shape)
        return np.where(rows, generator.integers(0, np.maximum(rows, 1)), noise)
    if spec.dtype.kind == "b":
        # A single flag is always true, so that every sample takes the same branch.
        return 1 if math.prod(shape) == 1 else generator.integers(0, 2, shape)
    top = int(np.iinfo(spec.dtype).max) if spec.dtype.kind in "iu" else 1
    if _named(spec, "position") and shape:
        positions = _lengths(specs, shapes)[0] + np.arange(shape[-1])
        return np.minimum(positions, min(top, (spec.index_limit or top + 1) - 1))
    if spec.index_limit:
        rows = _table_rows(spec, shape)
        highest = np.minimum(np.where(rows, rows, spec.index_limit) - 1, min(top, _MAX_INDEX))
        return generator.integers(0, highest, shape, endpoint=True)
    if _named(spec, "^sr$|sampl(e|ing)_?rate"):
        return min(top, 16000)
    if _named(spec, "token_type|segment") or counts_logits(spec):
        return 0
    if _named(spec, "len|size|shape"):
        return min(top, _extent(specs, shapes))
    if spec.dtype.itemsize == 1 and spec.dtype.kind in "iu":
        return generator.integers(np.iinfo(spec.dtype).min, top, shape, endpoint=True)
    return 1 if math.prod(shape) == 1 else generator.integers(0, 2, shape)


def _table_rows(spec: Input, shape: tuple[int, ...]) -> Array:
    """For each element, the length of the shortest table that it indexes; 0 for none."""
    rows = np.zeros(shape, np.int64)
    positions = np.arange(rows.size).reshape(shape)
    for lookup in sorted(spec.lookups, key=lambda lookup: -lookup.rows):
        rows.put(lookup.part(positions), lookup.rows)
    return rows


def _extent(specs: Sequence[Input], shapes: Shapes) -> int:
    """The size that an input of lengths most likely refers to: the main input's open axis."""
    main = max(specs, key=lambda spec: math.prod(shapes[spec.name]))
    sizes = [(axis, size) for axis, size in enumerate(shapes[main.name]) if axis != main.batch_axis]
    guessed = [size for axis, size in sizes if not (main.shape and type(main.shape[axis]) is int)]
    return (guessed or [size for _, size in sizes] or [1])[0]
