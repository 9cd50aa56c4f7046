"""Text as a model's inputs: a sample for each line, or for a decoder windows of running text."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.decoder import filled, role_of, token_input
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input, batch_size, required
from qanalyze.data.options import DataOptions
from qanalyze.data.sampling import select_samples
from qanalyze.data.text import Text
from qanalyze.errors import DataError, OptionError, listing

WINDOW, _LONGEST_LINE = 256, 512
"""In tokens, where neither the model nor `--shape` says."""


class _Row(NamedTuple):
    """The tokens of one sample."""

    ids: list[int]
    types: list[int]
    """For each token of a pair, its token type. Empty for a single text, whose types are 0."""


def text_source(
    texts: Sequence[Text],
    origin: str,
    specs: Sequence[Input],
    options: DataOptions,
    model: ModelHooks,
) -> Source:
    """Tokenize once. The other inputs are filled as a first step of generating has them."""
    ids, file = token_input(specs), options.tokenizer or model.tokenizer
    others = {spec.name: role_of(spec) for spec in required(specs) if spec is not ids}
    if ids is None or None in others.values():
        unknown = listing(name for name, role in others.items() if role is None)
        raise DataError(f"{origin} is text, which cannot feed {unknown}. Give arrays instead.")
    if file is None:
        raise DataError(
            f"{origin} is text, and no tokenizer.json lies beside the model. Name one with "
            "--tokenizer."
        )
    tokenizer = Tokenizer(Path(file))
    fixed = ids.shape[1] if ids.shape and isinstance(ids.shape[1], int) else None
    cut = _windows if model.is_decoder() else _lines
    rows, notes = cut(tokenizer, texts, fixed)
    if not rows:
        raise DataError(f"{origin} holds no text to feed.")
    step = batch_size([ids], options.batch_size)
    if "the mask" not in others.values() and (fixed or step > 1):
        rows = _unpadded(rows, fixed, origin, notes)
    taken = select_samples(len(rows), options, step, ids.batch is not None, origin)

    def read(indices: Sequence[int]) -> Feeds:
        for index in indices:
            batch = [rows[position] for position in taken.batch(index)]
            shape = len(batch), fixed or max(len(row.ids) for row in batch)
            tokens = np.full(shape, tokenizer.pad)
            real, types = np.zeros((2, *shape), int)
            for at, row in enumerate(batch):
                tokens[at, : len(row.ids)], real[at, : len(row.ids)] = row.ids, 1
                types[at, : len(row.types)] = row.types
            yield {s.name: tokens if s is ids else filled(s, real, types) for s in required(specs)}

    roles = ", ".join(dict.fromkeys(filter(None, others.values())))
    told = f"{origin} was tokenized by {Path(file).name}"
    told += f", and these inputs were filled: {roles}." if roles else "."
    digest = hashlib.sha256(repr([row.ids + row.types for row in rows]).encode()).digest()
    all_notes = (told, *notes, *taken.notes)
    source = Source(origin, taken.sizes, read, lambda: digest, len(rows), all_notes)
    return replace(source, files=(Path(file),), positions=taken.positions)


class Tokenizer:
    """A tokenizer.json. Padding and cutting are left to the caller."""

    def __init__(self, file: Path) -> None:
        import tokenizers

        try:
            record = json.loads(file.read_bytes())
            loaded: Any = tokenizers.Tokenizer.from_str(
                json.dumps(record | {"padding": None, "truncation": None})
            )
            # It is compiled from version 1 on, and transformers still installs an earlier one.
            compiled = loaded.compile() if hasattr(loaded, "compile") else loaded
            self._encode, self.decode = compiled.encode, compiled.decode
            self._is_compiled = compiled is not loaded
        except Exception as error:
            raise OptionError(
                f"cannot read the tokenizer {file}: {error}. Name the model's tokenizer.json."
            ) from error
        self.pad: int = (record.get("padding") or {}).get("pad_id", 0)
        self.longest: int = (record.get("truncation") or {}).get("max_length", _LONGEST_LINE)
        bare, marked = self("a"), list(self._encode("a").ids)
        at = next((at for at in range(len(marked)) if marked[at:][: len(bare)] == bare), 0)
        self.start, self.end = marked[:at], marked[at + len(bare) :]
        """The special tokens that it puts around a text."""

    def __call__(self, text: str) -> list[int]:
        return list(self._encode(text, add_special_tokens=False).ids)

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
        return _Row(*(np.array(x)[kept][:longest].tolist() for x in (ids, types))), True


def _lines(
    tokenizer: Tokenizer, texts: Sequence[Text], fixed: int | None
) -> tuple[list[_Row], list[str]]:
    longest, start, end = fixed or tokenizer.longest, tokenizer.start, tokenizer.end
    room = max(longest - len(start) - len(end), 0)
    rows: list[_Row] = []
    pairs = long = 0
    for text in texts:
        parts = [part for part in text if part.strip()]
        if len(parts) == 2:
            row, is_cut = tokenizer.pair(parts[0], parts[1], longest)
            rows.append(row)
            pairs, long = pairs + 1, long + is_cut
        elif parts and (tokens := tokenizer(parts[0])):
            rows.append(_Row((start + tokens[:room] + end)[:longest], []))
            long += len(tokens) > room
    notes = [f"{pairs:,} of the {len(rows):,} samples are pairs of texts."] if pairs else []
    if long:
        notes.append(
            f"{long:,} of the texts were cut to {longest} tokens. --shape sets the length."
        )
    return rows, notes


def _windows(
    tokenizer: Tokenizer, texts: Sequence[Text], fixed: int | None
) -> tuple[list[_Row], list[str]]:
    running = "\n".join(part for text in texts for part in text)
    tokens, length = tokenizer(running.strip()), fixed or WINDOW
    start = tokenizer.start[: length - 1]
    step = length - len(start)
    rows = [_Row(start + tokens[at : at + step], []) for at in range(0, len(tokens), step)]
    return rows, [f"The text runs on through windows of {length} tokens. --shape sets that."]


def _unpadded(rows: list[_Row], fixed: int | None, origin: str, notes: list[str]) -> list[_Row]:
    """For a model without a mask, which would take padding for text."""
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
