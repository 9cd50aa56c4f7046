"""Filling the inputs that go with a text's tokens, and splitting a decoder's text into steps.

The inputs are filled as the exports of Optimum, transformers.js and onnxruntime-genai expect.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from qanalyze.data.dataset import Dataset, Feeds, Source
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input, required
from qanalyze.data.streams import recorded
from qanalyze.data.synthetic import counts_logits, is_cache, is_fixed_state
from qanalyze.errors import DataError, listing
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

_DECODED_TOKENS = 4
# Between these numbers of prompts end in decoding steps, as far as the bytes below allow.
_LEAST_DECODING = 4
_MOST_DECODING = 8
_MOST_CACHED_BYTES = 1 << 29
"""The most bytes for all those steps' caches, which are kept in a temporary file."""
_POSITION_AXES = 3
_LOGITS_KEPT = "the number of logits to keep"
_ONE_TOKEN = (
    "The model takes one token at a time, so each sample starts from an empty state. To carry the "
    "state along, give the token ids as an array, with --state."
)
_ROLES = {
    "the mask": r"^(?!.*(encoder|cross)).*mask",
    "the token types": r"type_id|segment",
    "the positions": r"position",
    "the branch flag": r"use_cache",
}


def token_input(specs: Sequence[Input]) -> Input | None:
    """The input that takes token ids: a matrix of integers that has no other role."""
    found = [
        spec
        for spec in required(specs)
        if spec.dtype.kind in "iu" and len(spec.shape or ()) == 2 and role_of(spec) is None
    ]
    return found[0] if len(found) == 1 else None


def role_of(spec: Input) -> str | None:
    """The role of an input that we can fill, such as "the mask". None for any other input."""
    if is_cache(spec):
        return "empty caches"
    if counts_logits(spec):
        return _LOGITS_KEPT
    found = (role for role, pattern in _ROLES.items() if re.search(pattern, spec.name, re.I))
    role, shape = next(found, None), spec.shape or ()
    # Qwen's multimodal rotary embedding takes three positions for a token, which in text are equal.
    is_stacked = role == "the positions" and len(shape) == 3 and shape[0] == _POSITION_AXES
    return role if len(shape) <= 2 or (is_stacked and spec.dtype.kind in "iu") else None


def filled(spec: Input, real: Array, types: Array | None = None) -> Array:
    """The value of such an input for a prompt. `real` is [batch, tokens], and 0 at padding.

    `types` are the token types, where some samples are pairs of texts.
    """
    role = role_of(spec)
    if role == "empty caches":
        return empty_cache(spec, len(real))
    if role in ("the branch flag", _LOGITS_KEPT):
        return np.zeros([1] * len(spec.shape or ()), spec.dtype)
    positions = np.maximum(np.cumsum(real != 0, axis=1) - 1, 0)
    types = np.zeros_like(real) if types is None else types
    values = {"the mask": real, "the positions": positions}.get(role or "", types)
    if len(spec.shape or ()) == 3:
        values = np.stack([values] * _POSITION_AXES)
    return np.asarray(values[0] if len(spec.shape or ()) == 1 else values, spec.dtype)


def empty_cache(spec: Input, batch: int) -> Array:
    """A cache as it is before the first token: of length 0, or zeros if its size is fixed."""
    shape = list(spec.shape or ())
    shape[spec.batch_axis or 0] = batch
    if sum(not isinstance(size, int) for size in shape) != 1 and not is_fixed_state(spec):
        raise DataError(
            f"the cache {spec.name!r} is {spec}, so its length cannot be left empty. Give "
            "arrays instead."
        )
    return np.zeros([size if isinstance(size, int) else 0 for size in shape], spec.dtype)


def with_filled(source: Source, specs: Sequence[Input], ids: Input) -> Source:
    """Fill the inputs that are missing from token ids that came as arrays."""
    with closing(source.read([0])) as feeds:
        given = next(feeds)
    lacking = [spec for spec in required(specs) if spec.name not in given]
    masks = [s.name for s in specs if s.name in given and role_of(s) == "the mask"]
    if lacking and any(is_cache(spec) and spec.name in given for spec in specs):
        raise DataError(
            f"{source.description} has caches, but no data for the input "
            f"{listing(spec.name for spec in lacking)}. Give all inputs, or leave the caches out."
        )

    def read(indices: Sequence[int]) -> Feeds:
        for feed in source.read(indices):
            real = np.atleast_2d(feed[masks[0]] if masks else np.ones_like(feed[ids.name]))
            yield feed | {spec.name: filled(spec, real) for spec in lacking}

    roles = ", ".join(dict.fromkeys(filter(None, map(role_of, lacking))))
    note = f"These inputs were filled: {roles}."
    return replace(source, read=read, notes=(*source.notes, note)) if lacking else source


def with_decoding(source: Source, specs: Sequence[Input], model: ModelHooks) -> Source:
    """Make the first few prompts end in decoding steps of one token each, through the cache."""
    ids, prompts = token_input(specs), Dataset(source, specs)
    caches = [spec for spec in specs if is_cache(spec)]
    if ids is None or not caches:
        return source
    length = (ids.shape or (0, 0))[1]
    if length == 1:
        return replace(source, notes=(*source.notes, _ONE_TOKEN))
    if isinstance(length, int) or source.sizes.max() > 1:
        return source
    first = next(iter(prompts)).feed
    if any(s.name not in model.caches or not _is_empty(s, first[s.name]) for s in caches):
        return source
    cached = sum(_bytes_after(s, first[s.name], first[ids.name].size) for s in caches)
    each = _DECODED_TOKENS * cached
    count = int(np.clip(_MOST_CACHED_BYTES // each, _LEAST_DECODING, _MOST_DECODING))
    streams = (
        _in_steps(batch.feed, specs, ids, _DECODED_TOKENS * (at < count))
        for at, batch in enumerate(prompts)
    )
    made = recorded(streams, source, model.caches, model.run)
    if len(made.sizes) == len(source.sizes):
        return source
    note = (
        f"The last {_DECODED_TOKENS} tokens of the first {min(count, len(prompts))} samples are "
        "decoded one by one through the cache. Each such step counts as a sample."
    )
    return replace(made, notes=(*made.notes, note))


def _is_empty(cache: Input, value: Array) -> bool:
    return not (value.any() if is_fixed_state(cache) else value.size)


def _bytes_after(cache: Input, empty: Array, tokens: int) -> int:
    """The bytes of a cache after it has read this number of tokens."""
    size = empty.itemsize * math.prod(filter(None, empty.shape))
    return size if is_fixed_state(cache) else size * max(tokens, 1)


def _in_steps(
    feed: Feed, specs: Sequence[Input], ids: Input, decoded: int
) -> Iterator[tuple[Feed, int | None]]:
    tokens = feed[ids.name][0]
    masks = (feed[spec.name] for spec in specs if role_of(spec) == "the mask")
    if len(tokens) <= decoded or not all(mask[..., -decoded - 1 :].all() for mask in masks):
        decoded = 0
    ends = range(len(tokens) - decoded, len(tokens) + 1)
    for start, end in zip([0, *ends], ends, strict=False):
        step = dict(feed)
        for spec in specs:
            role = "the tokens" if spec is ids else role_of(spec)
            if role == "the branch flag":
                step[spec.name] = np.full_like(feed[spec.name], start > 0)
            elif role not in (None, _LOGITS_KEPT) and not is_cache(spec):
                step[spec.name] = feed[spec.name][..., 0 if role == "the mask" else start : end]
        yield step, int(tokens[end]) if end < len(tokens) else None
