"""Text as a model's inputs: a sample for each line, or for a decoder windows of running text."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.decoder import filled, role_of, token_input
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input, batch_size, required
from qanalyze.data.options import DataOptions
from qanalyze.data.sampling import select_samples
from qanalyze.errors import DataError, OptionError, listing

WINDOW, _LONGEST_LINE = 256, 512
"""In tokens, where neither the model nor `--shape` says."""


def text_source(
    texts: Sequence[str],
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
    if ids.batch is not None and len(rows) < step:
        raise DataError(f"{origin} gives {len(rows)} samples, and the batch is {step}. Add text.")
    taken = select_samples(len(rows), options, step, ids.batch is not None, origin)

    def read(indices: Sequence[int]) -> Feeds:
        for index in indices:
            batch = [rows[position] for position in taken.batch(index)]
            shape = len(batch), fixed or max(map(len, batch))
            tokens, real = np.full(shape, tokenizer.pad), np.zeros(shape, int)
            for at, row in enumerate(batch):
                tokens[at, : len(row)], real[at, : len(row)] = row, 1
            yield {s.name: tokens if s is ids else filled(s, real) for s in required(specs)}

    roles = ", ".join(dict.fromkeys(filter(None, others.values())))
    told = f"{origin} was tokenized by {Path(file).name}"
    told += f", and these inputs were filled: {roles}." if roles else "."
    digest = hashlib.sha256(repr(rows).encode()).digest()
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


def _lines(
    tokenizer: Tokenizer, texts: Sequence[str], fixed: int | None
) -> tuple[list[list[int]], list[str]]:
    longest, start, end = fixed or tokenizer.longest, tokenizer.start, tokenizer.end
    room = max(longest - len(start) - len(end), 0)
    rows = [tokens for text in texts if text.strip() and (tokens := tokenizer(text))]
    long = sum(len(row) > room for row in rows)
    notes = [f"{long:,} of the texts were cut to {longest} tokens. --shape sets the length."]
    return [(start + row[:room] + end)[:longest] for row in rows], notes if long else []


def _windows(
    tokenizer: Tokenizer, texts: Sequence[str], fixed: int | None
) -> tuple[list[list[int]], list[str]]:
    tokens, length = tokenizer("\n".join(texts).strip()), fixed or WINDOW
    start = tokenizer.start[: length - 1]
    step = length - len(start)
    rows = [start + tokens[at : at + step] for at in range(0, len(tokens), step)]
    return rows, [f"The text runs on through windows of {length} tokens. --shape sets that."]


def _unpadded(
    rows: list[list[int]], fixed: int | None, origin: str, notes: list[str]
) -> list[list[int]]:
    """For a model without a mask, which would take padding for text."""
    length = fixed or len(rows[0])
    if len(rows) > 1 and all(len(row) == length for row in rows[:-1]) and len(rows[-1]) < length:
        notes.append("The last sample is short, and the model has no mask, so it was left out.")
        return rows[:-1]
    if any(len(row) != length for row in rows):
        raise DataError(
            f"the samples of {origin} would need padding to {length} tokens, and the model has no "
            "mask. Leave --batch-size and --shape out, or give arrays."
        )
    return rows
