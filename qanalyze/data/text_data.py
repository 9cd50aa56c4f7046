"""Telling text from other data, and opening it for a model with a tokenizer."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from qanalyze.data.dataset import OwnLabels, Source
from qanalyze.data.decoder import token_input
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input, required
from qanalyze.data.options import DataOptions
from qanalyze.data.table import HEAD_ROWS, TABLE_SUFFIXES, read_lines
from qanalyze.data.text import Text, Texts, find_texts, is_text
from qanalyze.data.text_columns import Columns, Kind, is_text_name
from qanalyze.data.text_labels import labels_of
from qanalyze.data.text_records import (
    RECORD_SUFFIXES,
    Records,
    given_records,
    read_records,
    text_lines,
)
from qanalyze.data.text_table import read_text_table
from qanalyze.data.tokens import tokenized
from qanalyze.errors import DataError, OptionError
from qanalyze.folder.configuration import Configuration
from qanalyze.folder.task import configured_task


def text_data(
    source: Any, specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Source | None:
    """None for any other data, and for a model that takes strings as they are."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path is None:
        records = _from_python(source, specs)
    elif os.path.exists(path):
        records = _from_file(path, specs, options, model) if path.is_file() else None
    else:
        return None  # the caller says that it does not exist
    if records is None:
        if options.columns:
            found = "no data was given" if source is None else "the data is not text"
            raise OptionError(
                f"--column picks the text for a model with a tokenizer, but {found}. Leave it out."
            )
        return None
    options.refuse_image_flags(f"{records.origin} is text")
    texts = find_texts(records, options.columns)
    if not options.columns and any(isinstance(t, tuple) and len(t) == 2 for t in texts.texts):
        texts = _pairs_for(texts, records.origin, model.configuration)
    made, kept = tokenized(texts.texts, records.origin, specs, options, model)
    labels = _own_labels(records, texts, kept, path)
    notes = [*texts.notes, *made.notes]
    if texts.label_keys and not texts.is_guess and labels.values is None:
        notes.append(f"The labels beside the texts were not used: {labels.problem}")
    if path is not None and labels.is_guess:
        notes.append(f"If {labels.column!r} holds the labels, name {path.name} with --labels too.")
    files = made.files if path is None else (path, *made.files)
    return replace(made, files=files, notes=tuple(notes), own_labels=labels)


def _pairs_for(texts: Texts, origin: str, configuration: Configuration) -> Texts:
    """Pairs, as this model reads them. Only a classifier or a reranker joins the two texts."""
    task = configured_task(configuration)
    names = ("config.json", "generation_config.json")
    generates = any(
        configuration.record(n).get("decoder_start_token_id") is not None for n in names
    )
    if generates and task in (None, "language"):
        raise DataError(
            f"{origin} has two texts in each row, and one is probably the answer. Name the "
            "model's input with --column."
        )
    if task != "embedding":
        return texts
    singles: list[Text] = []
    for text in texts.texts:
        singles += [(part,) for part in text] if isinstance(text, tuple) else [text]
    note = "An embedder reads each text of a pair alone. Give --column twice to join them."
    return Texts(singles, [], False, [*texts.notes, note])


def _own_labels(
    records: Records, texts: Texts, kept: Sequence[int] | None, path: Path | None
) -> OwnLabels:
    if kept is None:
        return OwnLabels(path, problem="a language model is judged on the text's own next tokens.")
    try:
        values = labels_of(records, texts.label_keys, kept)
        return OwnLabels(path, values, texts.label_keys[0], is_guess=texts.is_guess)
    except DataError as error:
        return OwnLabels(path, problem=str(error))


def _from_python(source: Any, specs: Sequence[Input]) -> Records | None:
    if any(spec.dtype.hasobject for spec in specs):
        return None
    is_list = isinstance(source, list | tuple)
    if not is_list and token_input(specs) is None:
        return None
    if (records := given_records(source)) is None:
        return None
    head = records.items[: 1 if is_list else HEAD_ROWS]  # a column may start with nulls
    if any(isinstance(item, Mapping) and spec.name in item for item in head for spec in specs):
        return None  # feeds, with a string beside the inputs
    return records if any(map(is_text, head)) else None


def _from_file(
    path: Path, specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Records | None:
    suffix, takes_tokens = path.suffix.lower(), token_input(specs) is not None
    if suffix == ".jsonl" or (suffix in RECORD_SUFFIXES and takes_tokens):
        return read_records(path)
    if suffix == ".txt" and options.tokenizer is not None:
        return _from_lines(path, options)
    if suffix not in TABLE_SUFFIXES or not takes_tokens or _is_numbers(path):
        return None
    if suffix == ".txt":
        return _from_lines(path, options)
    if options.columns:
        return read_text_table(path, options.columns)
    if not (options.tokenizer or model.tokenizer) and len(required(specs)) == 1:
        return None  # whole numbers, such as a recommender's ids, with names beside them
    records = read_text_table(path)
    return records if _has_text(records) else None


def _from_lines(path: Path, options: DataOptions) -> Records:
    """A text on each line. With `--column`, lines with tabs are a table."""
    lines = [line.removesuffix("\n") for line in text_lines(path)]
    filled = [line.strip() for line in lines if line.strip()]
    is_tabbed = 2 * sum("\t" in line for line in filled) > len(filled)
    if is_tabbed and options.columns:
        return read_text_table(path, options.columns)
    note = f"The lines of {path.name} have tabs, and were fed whole. --column picks one column."
    return Records(path.name, lines, range(1, len(lines) + 1), notes=(note,) if is_tabbed else ())


def _is_numbers(path: Path) -> bool:
    """Whether a file starts like a table: most of its first lines hold no words."""
    with closing(read_lines(path)) as lines:
        head = list(islice((line for line in lines if line.strip(",;| \t\n")), HEAD_ROWS))
    return 2 * sum(not re.search(r"[^\W\deE]", line) for line in head) >= len(head) > 0


def _has_text(records: Records) -> bool:
    """Whether a table's words are more than names or classes beside rows of token ids."""
    columns = Columns(records.columns())
    kinds = columns.kinds
    if sum(kind == Kind.NUMBERS for kind in kinds.values()) <= 1:
        return True
    strings = columns.with_strings(list(kinds))
    return any(kinds[key] >= Kind.PHRASES or is_text_name(key) for key in strings)
