"""Choosing the samples that stand in for the user's data, by what the model takes.

| the model | its stand-ins |
|---|---|
| a language model | its own writing |
| any other with a tokenizer | sentences, or pairs of them for a reranker |
| one whose only input is a colour image | collages of photographs |

Any other model gets random inputs, and so does one that refuses its stand-ins.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qanalyze.context.language import LanguageModel
from qanalyze.data import DataOptions, Dataset, open_data
from qanalyze.data.decoder import role_of, token_input
from qanalyze.data.generation import TokenDecoder
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.images import picture_source, takes_pictures
from qanalyze.data.inputs import Input, required, resolve_inputs
from qanalyze.data.stand_in.sentences import sentences
from qanalyze.data.stand_in.writing import own_writing
from qanalyze.data.synthetic import is_cache
from qanalyze.data.tokens import Tokenizer
from qanalyze.errors import DataError
from qanalyze.folder.task import configured_task
from qanalyze.graph.inputs import InputSpec

_SAMPLES = 64
"""The number of pictures or sentences. A quarter are held out, and 48 are enough for the ranges."""
_PICTURE_SIZES = ((224, 224), (48, 320), (32, 320), (256, 256), (640, 640))
_TEXTS = 16
"""The number of texts that a language model writes."""
_TOKENS = 64
"""The length of each text. Every token costs a run, so a large model writes less."""
_OPENING_TOKENS = 4
"""The tokens of a generated sentence that start each text."""
_TEXTS_IF_LARGE = 8
_TOKENS_IF_LARGE = 32


def open_stand_ins(
    inputs: Sequence[InputSpec],
    options: DataOptions,
    hooks: ModelHooks,
    language: Callable[[], LanguageModel | None],
    *,
    is_large: bool,
) -> Dataset | None:
    """Generate samples for the model, or return None if no kind suits it.

    It raises a DataError if the model does not run on them.
    """
    specs = resolve_inputs(inputs, options.shapes)
    ids, count = token_input(specs), options.samples or _SAMPLES
    whole = replace(options, samples=None, column=None)
    if options.states:
        return None
    if takes_pictures(specs, hooks.configuration):
        data, what = _pictures(count, specs, whole, hooks), "pictures"
    elif ids is None or not all(spec is ids or role_of(spec) for spec in required(specs)):
        return None
    elif (ends := language()) is not None:
        tokens = _written(specs, ids, ends, options, hooks, is_large=is_large)
        data, what = open_data({ids.name: tokens}, inputs, whole, model=hooks), "own writing"
    elif hooks.tokenizer is not None:
        texts = sentences(2 * count, options.seed)
        is_paired = configured_task(hooks.configuration) == "ranking"
        given = list(zip(texts[:count], texts[count:], strict=True)) if is_paired else texts[:count]
        data, what = open_data(given, inputs, whole, model=hooks), "sentences"
    else:
        return None
    hooks.run(next(iter(data)).feed)
    title = "the model's own writing" if what == "own writing" else f"generated {what}"
    notes = tuple(note.replace(data.description, "The stand-in data") for note in data.source.notes)
    source = replace(data.source, description=title, notes=notes, stand_in=True)
    return Dataset(source, data.inputs)


def _pictures(
    count: int, specs: Sequence[Input], options: DataOptions, hooks: ModelHooks
) -> Dataset:
    """Generate pictures of the first usual size that the model runs on."""
    refusals = []
    for size in _PICTURE_SIZES:
        try:
            data = Dataset(picture_source(count, size, specs, options, hooks), required(specs))
            hooks.run(next(iter(data)).feed)
            return data
        except DataError as error:
            refusals.append(error)
    raise refusals[0]


def _written(
    specs: Sequence[Input],
    ids: Input,
    ends: LanguageModel,
    options: DataOptions,
    hooks: ModelHooks,
    *,
    is_large: bool,
) -> np.ndarray:
    count, length = (_TEXTS_IF_LARGE, _TOKENS_IF_LARGE) if is_large else (_TEXTS, _TOKENS)
    count = options.samples or count
    if isinstance(fixed := (ids.shape or (None, None))[1], int):
        length = fixed
        # Writing needs an open length. That works if only --shape has fixed it, and not the graph.
        specs = [replace(s, shape=(ids.batch, None)) if s is ids else s for s in specs]
    if length < 2 or any(is_cache(s) and s.name not in hooks.caches for s in required(specs)):
        raise DataError("the model's caches cannot be fed back, so it cannot write.")
    if hooks.tokenizer is not None:
        tokenizer = Tokenizer(hooks.tokenizer)
        texts = sentences(count, options.seed)
        openings = [[*tokenizer.start, *tokenizer(text)[:_OPENING_TOKENS]] for text in texts]
    else:
        generator = np.random.default_rng(options.seed)
        openings = generator.integers(ids.index_limit or 2, size=(count, 1)).tolist()
    decoder = TokenDecoder(specs, ids.name, ends.logits, hooks.caches, hooks.run)
    return own_writing(decoder, openings, length, options.seed).astype(ids.dtype)
