"""Reading text: a .txt, a .jsonl, or strings and records from Python.

A record gives one text, or a pair of texts under keys that are known to go together. What could be
read in another way is refused, because a model calibrates on the wrong strings without complaint.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qanalyze.data.table import read_lines
from qanalyze.errors import DataError, listing

TEXT_SUFFIXES = (".txt", ".jsonl")
Text = tuple[str, ...]
"""One text, or the two of a pair."""

_PASSAGES = ("context", "passage", "document", "doc", "text", "sentence")
_PAIRS = (
    ("text", "textpair"),
    ("premise", "hypothesis"),
    *((f"{name}1", f"{name}2") for name in ("text", "sentence", "question")),
    *((f"{name}a", f"{name}b") for name in ("text", "sentence")),
    *((question, passage) for question in ("query", "question") for passage in _PASSAGES),
)
"""The keys of a pair, first text first, as `_plain` spells them."""
_HALVES = {key for pair in _PAIRS for key in pair}
_NEVER_TEXT = re.compile(
    r"(.*[ _.-])?((u|uu|gu|q|p|doc)?id|idx|index|key|hash|url|uri|link|path|file|filename|label"
    r"|class|category|sentiment|lang|language|split|date|time|timestamp)s?|label[ _]?(text|name)"
    r"|meta|metadata",
    re.IGNORECASE,
)
_TOKENS = re.compile(r"(input|token)ids|tokens")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_IDENTIFIER = re.compile(r"\w+://\S+|[\w.:/#-]*\d[\w.:/#-]*", re.ASCII)
"""A URL, or one word with a digit in it, such as `row17` or a UUID."""
_WORD = re.compile(r"[\w./-]+", re.ASCII)
_FIX = 'Put each text under the key "text", and the second text of a pair under "text_pair".'


def read_texts(path: Path) -> tuple[list[Text], list[str]]:
    """The lines of a .txt, or the text of each record of a .jsonl, and what to tell the user."""
    try:
        lines = [line.removesuffix("\n") for line in read_lines(path, errors="strict")]
    except UnicodeError as error:
        raise DataError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from error
    if path.suffix.lower() != ".jsonl":
        return [(line,) for line in lines], []
    return _texts_of(_parsed(path, lines), path.name)


def is_text(item: Any) -> bool:
    """Whether an item of a Python list is a string, a pair of strings or a record of text."""
    if isinstance(item, Mapping):
        has_arrays = any(getattr(value, "ndim", 0) for value in item.values())
        return not has_arrays and _holds_strings(item)
    return isinstance(item, str) or _is_pair(item)


def given_texts(items: Sequence[Any], origin: str) -> tuple[list[Text], list[str]]:
    """The text of each item of a Python list, and what to tell the user."""
    return _texts_of(((f"item {at} of {origin}", item) for at, item in enumerate(items)), origin)


def _parsed(path: Path, lines: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"line {number} of {path.name}"
        try:
            yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{place} is not JSON. Put one whole record on each line.") from error


def _texts_of(records: Iterable[tuple[str, Any]], origin: str) -> tuple[list[Text], list[str]]:
    """Each record comes with its place, for an error to name."""
    texts: list[Text] = []
    guessed: dict[str, list[str]] = {}
    read: dict[str, None] = {}
    unread: dict[str, None] = {}
    for place, record in records:
        if _is_pair(record):
            texts.append(tuple(record))
            continue
        fields = record if isinstance(record, Mapping) else {"text": record}
        fields = {str(key): value for key, value in fields.items()}
        held = {key: value for key, value in fields.items() if _may_be_text(key, value)}
        keys = _text_keys(fields, held, place)
        texts.append(tuple(fields[key] for key in keys))
        read |= dict.fromkeys(keys)
        unread |= dict.fromkeys(key for key in held if key not in keys)
        if _plain(keys[0]) not in _HALVES:
            guessed.setdefault(keys[0], []).append(fields[keys[0]])
    for key, values in guessed.items():
        _check_is_text(values, f"the strings under {key!r} in {origin}")
    note = f"The text of {origin} was read from {listing(read)}, and not from {listing(unread)}."
    return texts, [note] if unread else []


def _check_is_text(values: Sequence[str], subject: str) -> None:
    """Refuse the strings under a key of no known name, if they name or classify their records."""
    if all(map(_IDENTIFIER.fullmatch, values)):
        raise DataError(f"{subject} look like ids or URLs, and not like text. {_FIX}")
    distinct = set(values)
    if 2 * len(distinct) <= len(values) and all(map(_WORD.fullmatch, distinct)):
        raise DataError(f"{subject} look like labels, and not like text. {_FIX}")


def _may_be_text(key: str, value: Any) -> bool:
    return _holds_strings(value) and not _NEVER_TEXT.fullmatch(_CAMEL_CASE.sub("_", key))


def _text_keys(record: Mapping[str, Any], held: Mapping[str, Any], place: str) -> list[str]:
    """The key of a record's text, or the two keys of its pair, among the fields in `held`."""
    spelling = {_plain(key): key for key in held}
    halves = {key for key in spelling if key in _HALVES}
    pair = next((pair for pair in _PAIRS if halves == set(pair)), None)
    if pair is not None:
        keys = [spelling[key] for key in pair]
    elif halves == {"text"}:
        keys = [spelling["text"]]
    else:
        keys = list(held)
        if tokens := [key for key in record if _TOKENS.fullmatch(_plain(key))]:
            raise DataError(
                f"{place} is already split into {listing(tokens)}, and no key is named as text. "
                f"{_FIX} Token ids go in an .npz file, under the names of the model's inputs."
            )
    if chats := [key for key in keys if _is_chat(held[key])]:
        raise DataError(
            f"{place} holds a chat under {listing(chats)}, and chat templates are not applied. "
            'Format each chat with the model\'s template, and put the result under the key "text".'
        )
    if nested := [key for key in keys if not isinstance(held[key], str)]:
        raise DataError(f"{place} has a list or a record under {listing(nested)}. {_FIX}")
    if not keys or ("text" in record and "text" not in held and pair is None):
        only = f": its keys are {listing(record)}" if record else ""
        raise DataError(f"{place} has no text{only}. {_FIX}")
    if len(keys) > 1 and pair is None:
        raise DataError(
            f"{place} has strings under {listing(keys)}, and it is not clear which to feed. {_FIX}"
        )
    return keys


def _plain(key: str) -> str:
    """`text_pair`, `textPair` and `Text Pair` are one key."""
    return re.sub(r"[ _-]", "", key.lower())


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and [isinstance(x, str) for x in item] == [True, True]


def _holds_strings(value: Any, depth: int = 4) -> bool:
    if isinstance(value, Mapping | list | tuple) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds_strings(item, depth - 1) for item in items)
    return isinstance(value, str)


def _is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list | tuple) else ()
    return any(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in turns)
