"""Telling text from other data, and opening it for a model with a tokenizer."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from qanalyze.data.dataset import Source
from qanalyze.data.decoder import token_input
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input
from qanalyze.data.options import DataOptions
from qanalyze.data.table import HEAD_ROWS, read_lines
from qanalyze.data.text import TEXT_SUFFIXES, given_texts, is_text, read_texts
from qanalyze.data.tokens import text_source


def text_data(
    source: Any, specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Source | None:
    """None for any other data, and for a model that takes strings as they are."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if isinstance(source, list | tuple) and source and is_text(source[0]):
        if any(spec.dtype.hasobject for spec in specs):
            return None
        if isinstance(source[0], Mapping) and any(spec.name in source[0] for spec in specs):
            return None  # feeds, with a string beside the inputs
        origin, files = "the texts given", tuple[Path, ...]()
        texts, notes = given_texts(source, origin)
    elif path is not None and path.suffix.lower() in TEXT_SUFFIXES and path.is_file():
        is_asked = options.tokenizer is not None or path.suffix.lower() == ".jsonl"
        if not is_asked and (token_input(specs) is None or _is_numbers(path)):
            return None
        origin, files = path.name, (path,)
        texts, notes = read_texts(path)
    else:
        return None
    options.refuse_image_flags(f"{origin} is text")
    found = text_source(texts, origin, specs, options, model)
    return replace(found, files=(*files, *found.files), notes=(*notes, *found.notes))


def _is_numbers(path: Path) -> bool:
    """Whether a file starts like a table: most of its first lines hold no words."""
    with closing(read_lines(path)) as lines:
        head = list(islice(filter(str.strip, lines), HEAD_ROWS))
    return 2 * sum(not re.search(r"[^\W\deE]", line) for line in head) >= len(head) > 0
