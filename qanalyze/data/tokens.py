"""Text as a model's inputs: a sample for each text, or for a decoder windows of running text."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qanalyze.data.chat import Chat, chat_writer
from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.decoder import filled, role_of, token_input
from qanalyze.data.fit import conform
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input, batch_size, required
from qanalyze.data.options import DataOptions
from qanalyze.data.sampling import select_samples
from qanalyze.data.text import Text
from qanalyze.data.tokenizer_config import declared_length, position_count, special_tokens
from qanalyze.errors import DataError, OptionError, listing
from qanalyze.folder.configuration import Configuration
from qanalyze.graph.inputs import Feed

WINDOW = 256
"""The most tokens in a decoder's window of running text, unless `--shape` fixes the length."""
_LONGEST_LINE = 512
"""The most tokens of one text for an encoder, where neither the model nor `--shape` says."""
_LONGEST_CHAT = 1024
"""The most tokens of a decoder's chat. Their logits take 600 MB with a vocabulary of 150,000."""


class _Row(NamedTuple):
    """The tokens of one sample."""

    ids: list[int]
    types: list[int]
    """For each token of a pair, its token type. Empty for a single text, whose types are 0."""
    text: int = 0
    """The index of the text that it was made from. A window has none."""


def text_source(
    texts: Sequence[Text],
    origin: str,
    specs: Sequence[Input],
    options: DataOptions,
    model: ModelHooks,
) -> Source:
    """Tokenize texts once. The other inputs are filled as for the first step of generating."""
    return tokenized(texts, origin, specs, options, model)[0]


def tokenized(
    texts: Sequence[Text],
    origin: str,
    specs: Sequence[Input],
    options: DataOptions,
    model: ModelHooks,
) -> tuple[Source, list[int] | None]:
    """Like `text_source`, but also give the index of each sample's text (None for a decoder)."""
    ids, file = token_input(specs), options.tokenizer or model.tokenizer
    others = {spec.name: role_of(spec) for spec in required(specs) if spec is not ids}
    if ids is None or None in others.values():
        unknown = listing(name for name, role in others.items() if role is None)
        is_second_half = "encoder_hidden_states" in others
        fix = (
            "Name the folder that holds its encoder too"
            if is_second_half
            else "Give arrays instead"
        )
        raise DataError(f"{origin} is text, which cannot feed {unknown}. {fix}.")
    if file is None:
        raise DataError(
            f"{origin} is text, and no tokenizer.json lies beside the model. Name one with "
            "--tokenizer."
        )
    tokenizer = Tokenizer(Path(file))
    configuration = Configuration((Path(file).absolute().parent, *model.configuration.folders))
    pad = tokenizer.id_of(special_tokens(configuration).get("pad_token"))
    fixed = ids.shape[1] if ids.shape and isinstance(ids.shape[1], int) else None
    feed_of = partial(_feed, specs, ids, tokenizer.pad if pad is None else pad, fixed)
    is_decoder, has_chats = model.is_decoder(), any(isinstance(text, Chat) for text in texts)
    positions = position_count(model.configuration)
    usual = (_LONGEST_CHAT if has_chats else WINDOW) if is_decoder else None
    limits = filter(None, (usual, declared_length(configuration), positions))
    if is_decoder and not has_chats:
        cut = partial(_windows, tokenizer, texts)
    else:
        cut = partial(_lines, tokenizer, _written(texts, configuration, origin))
    rows, notes = cut(fixed or min(limits, default=tokenizer.longest))
    if not rows:
        raise DataError(f"{origin} holds no text to feed.")
    if not (fixed or positions):
        longest = max((row.ids for row in rows), key=len)
        if most := _position_limit(model, feed_of, longest, ids.batch or 1):
            rows, notes = cut(most)
            notes.append(f"The model fails on more than {most} tokens, so that is the limit.")
    step = batch_size([ids], options.batch_size)
    if "the mask" not in others.values() and (fixed or step > 1):
        rows = _unpadded(rows, fixed, origin, notes)
    taken = select_samples(len(rows), options, step, ids.batch is not None, origin)

    def read(indices: Sequence[int]) -> Feeds:
        for index in indices:
            yield feed_of([rows[position] for position in taken.batch(index)])

    roles = ", ".join(dict.fromkeys(filter(None, others.values())))
    told = f"{Path(file).name} tokenized {origin}"
    told += f", and these inputs were filled: {roles}." if roles else "."
    digest = hashlib.sha256(repr([row.ids + row.types for row in rows]).encode()).digest()
    all_notes = (told, *notes, *taken.notes)
    source = Source(origin, taken.sizes, read, lambda: digest, len(rows), all_notes)
    source = replace(source, files=(Path(file),), positions=taken.positions)
    return source, None if is_decoder else [row.text for row in rows]


def _feed(
    specs: Sequence[Input], ids: Input, pad: int, fixed: int | None, batch: Sequence[_Row]
) -> Feed:
    shape = len(batch), fixed or max(len(row.ids) for row in batch)
    tokens = np.full(shape, pad)
    real, types = np.zeros((2, *shape), int)
    for at, row in enumerate(batch):
        tokens[at, : len(row.ids)], real[at, : len(row.ids)] = row.ids, 1
        types[at, : len(row.types)] = row.types
    return {
        spec.name: conform(spec, tokens, "the text") if spec is ids else filled(spec, real, types)
        for spec in required(specs)
    }


def _position_limit(
    model: ModelHooks, feed_of: Callable[[list[_Row]], Feed], tokens: list[int], batch: int
) -> int | None:
    """The most tokens that the model runs on. None if it runs on as many as these.

    Exporters slice, gather and offset a table of positions in many ways, so we try the model.
    One that fails on a single token has some other fault, which the first real run will name.
    """

    # One token is repeated, so that an id outside the vocabulary is not taken for the limit.
    token = tokens[0]

    def fails(count: int) -> bool:
        try:
            model.run(feed_of([_Row([token] * count, [])] * batch))
        except DataError:
            return True
        return False

    if not fails(len(tokens)) or fails(1):
        return None
    return bisect_left(range(len(tokens)), True, lo=2, key=fails) - 1


class Tokenizer:
    """A tokenizer.json. Padding and cutting are left to the caller."""

    def __init__(self, file: Path) -> None:
        import tokenizers

        try:
            record = json.loads(file.read_bytes())
            loaded: Any = tokenizers.Tokenizer.from_str(
                json.dumps(record | {"padding": None, "truncation": None})
            )
            # From version 1 on, a tokenizer must be compiled. transformers still installs an
            # earlier one.
            compiled = loaded.compile() if hasattr(loaded, "compile") else loaded
            self._encode, self.decode = compiled.encode, compiled.decode
            self._is_compiled = compiled is not loaded
        except Exception as error:
            raise OptionError(
                f"cannot read the tokenizer {file}: {error}. Name the model's tokenizer.json."
            ) from error
        self.pad: int = (record.get("padding") or {}).get("pad_id", 0)
        self.longest: int = (record.get("truncation") or {}).get("max_length", _LONGEST_LINE)
        self._added = {token["content"]: token["id"] for token in record.get("added_tokens") or ()}
        self._vocabulary = record["model"].get("vocab")
        bare, marked = self("a"), list(self._encode("a").ids)
        at = next((at for at in range(len(marked)) if marked[at:][: len(bare)] == bare), 0)
        self.start, self.end = marked[:at], marked[at + len(bare) :]
        """The special tokens that it puts around a text."""

    def __call__(self, text: str) -> list[int]:
        return list(self._encode(text, add_special_tokens=False).ids)

    def id_of(self, token: str | None) -> int | None:
        """The id of a special token, if the tokenizer has it."""
        listed = self._vocabulary if isinstance(self._vocabulary, dict) else {}
        found: int | None = self._added.get(token, listed.get(token))
        return found

    def pair(self, first: str, second: str, longest: int) -> tuple[_Row, bool]:
        """A pair with its special tokens, and whether it had to be cut to `longest` tokens.

        The longer text loses its end first, as with `truncation=True` in transformers.
        """
        whole = self._encode((first, second)) if self._is_compiled else self._encode(first, second)
        ids, types = list(whole.ids), list(whole.type_ids)
        if len(ids) <= longest:
            return _Row(ids, types), False
        texts = self(first), self(second)
        shorter, longer = sorted(map(len, texts))
        room = max(longest - (len(ids) - shorter - longer), 0)
        least = min(shorter, room // 2)
        lengths = (room - least, least) if len(texts[0]) > shorter else (least, room - least)
        kept, end = np.ones(len(ids), bool), 0
        for text, length in zip(texts, lengths, strict=True):
            start = next(at for at in range(end, len(ids) + 1) if ids[at : at + len(text)] == text)
            end = start + len(text)
            kept[start + length : end] = False
        ids, types = (np.array(x)[kept][:longest].tolist() for x in (ids, types))
        return _Row(ids, types), True


def _written(
    texts: Sequence[Text], configuration: Configuration, origin: str
) -> list[tuple[str, ...] | str]:
    """The texts, with each chat as the one string that the model's template makes of it."""
    write = cache(partial(chat_writer, configuration, origin))
    return [write()(text) if isinstance(text, Chat) else text for text in texts]


def _lines(
    tokenizer: Tokenizer, texts: Sequence[tuple[str, ...] | str], longest: int
) -> tuple[list[_Row], list[str]]:
    """A row for each text that has tokens. A bare string is a chat."""
    rows: list[_Row] = []
    pairs = chats = long = 0
    for index, text in enumerate(texts):
        is_chat = isinstance(text, str)
        # A chat's template has written its special tokens already.
        start, end = ([], []) if is_chat else (tokenizer.start, tokenizer.end)
        parts = [part for part in ([text] if isinstance(text, str) else text) if part.strip()]
        if len(parts) == 2:
            row, is_cut = tokenizer.pair(parts[0], parts[1], longest)
            rows.append(row._replace(text=index))
            pairs, long = pairs + 1, long + is_cut
        elif parts and (tokens := tokenizer(parts[0])):
            room = max(longest - len(start) - len(end), 0)
            rows.append(_Row((start + tokens[:room] + end)[:longest], [], index))
            chats, long = chats + is_chat, long + (len(tokens) > room)
    notes = [f"{pairs:,} of the {len(rows):,} samples are pairs of texts."] if pairs else []
    if chats:
        notes.append(f"{chats:,} of the {len(rows):,} samples are chats, in the model's template.")
    if long:
        notes.append(
            f"{long:,} of the texts were cut to {longest} tokens. --shape sets the length."
        )
    return rows, notes


def _windows(
    tokenizer: Tokenizer, texts: Sequence[Text], length: int
) -> tuple[list[_Row], list[str]]:
    running = "\n".join(part for text in texts if isinstance(text, tuple) for part in text)
    tokens = tokenizer(running.strip())
    start = tokenizer.start[: length - 1]
    step = length - len(start)
    rows = [_Row(start + tokens[at : at + step], []) for at in range(0, len(tokens), step)]
    return rows, [f"The text runs on through windows of {length} tokens. --shape sets that."]


def _unpadded(rows: list[_Row], fixed: int | None, origin: str, notes: list[str]) -> list[_Row]:
    """Ensure that the rows need no padding, which a model without a mask would take for text."""
    lengths = [len(row.ids) for row in rows]
    length = fixed or lengths[0]
    if set(lengths[:-1]) == {length} and lengths[-1] < length:
        notes.append("The last sample is short, and the model has no mask, so it was left out.")
        return rows[:-1]
    if set(lengths) != {length}:
        raise DataError(
            f"the samples of {origin} would need padding to {length} tokens, and the model has no "
            "mask. Leave --batch-size and --shape out, or give arrays."
        )
    return rows
