"""Which column of a table, or key of a record, holds the text, and which holds the label.

Names decide where they are known, and otherwise the values do. What could be read in another way
is refused, because a model calibrates on the wrong strings without complaint.
"""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

from qanalyze.data.chat import is_chat
from qanalyze.data.sheet import INDEX_NAME, LABEL_NAME
from qanalyze.data.table import is_number
from qanalyze.errors import DataError, listing, suggest

_PASSAGES = ("context", "passage", "document", "doc", "text", "sentence")
_PAIRS = (
    ("text", "textpair"),
    ("premise", "hypothesis"),
    *((f"{name}1", f"{name}2") for name in ("text", "sentence", "question")),
    *((f"{name}a", f"{name}b") for name in ("text", "sentence")),
    *((question, passage) for question in ("query", "question") for passage in _PASSAGES),
)
"""The keys of a pair, first text first, as `plain` spells them."""
_HALVES = {key for pair in _PAIRS for key in pair}
_CHATS = ("messages", "conversations", "conversation")
_NEVER_TEXT = re.compile(
    r"(.*[ _.-])?((u|uu|gu|q|p|doc)?id|idx|index|key|hash|url|uri|link|path|file|filename|label"
    r"|class|category|sentiment|lang|language|split|date|time|timestamp)s?|label[ _]?(text|name)"
    r"|meta|metadata",
    re.IGNORECASE,
)
_LABELS = (
    re.compile(r"(gold|true)?labels?"),
    LABEL_NAME,
    re.compile(
        r"labeltext|sentiment|polarity|intent|emotion|isduplicate|relevance"
        r"|(similarity|relatedness)?score|similarity|rating|stars"
    ),
)
"""The names of a column of labels, as `plain` spells them, the surest first."""
_ID = re.compile(r"(.*[ _.-])?(ids?|idx|index)", re.IGNORECASE)
_TOKENS = re.compile(r"(input|token)ids|tokens")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_IDENTIFIER = re.compile(r"\w+://\S+|[\w.:/#-]*\d[\w.:/#-]*|[\d\s.:/,+-]+|\S+@\S+", re.ASCII)
"""A URL, an address, a date, or one word with a digit in it, such as `row17` or a UUID."""
_WORD = re.compile(r"[\w./-]+", re.ASCII)
_WORDS = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
"""Thai, Chinese and Japanese have no spaces, so two of their characters count as a word."""
_JUDGED_VALUES = 1000
_FIX = "Name the text with --column, and give that twice for a pair."


class Kind(IntEnum):
    """What a column holds, from the least to the most like text."""

    NUMBERS = 0
    IDS = 1
    CLASSES = 2
    WORDS = 3
    PHRASES = 4
    SENTENCES = 5


def kind_of(values: Sequence[Any]) -> Kind:
    """Judge a column by its values. Lists and records of strings count as sentences."""
    values = values[:: len(values) // _JUDGED_VALUES + 1]
    strings = [value for value in values if isinstance(value, str)]
    if not strings:
        return Kind.SENTENCES if any(map(holds_strings, values)) else Kind.NUMBERS
    if 2 * sum(map(is_number, strings)) > len(strings):
        return Kind.NUMBERS
    if all(map(_IDENTIFIER.fullmatch, strings)):
        return Kind.IDS
    words = sum(len(_WORDS.findall(string[:200])) for string in strings) / len(strings)
    if words >= 3:
        return Kind.SENTENCES
    if 2 * len(set(strings)) <= len(strings):
        return Kind.CLASSES
    return Kind.PHRASES if words >= 1.5 else Kind.WORDS


def plain(key: str) -> str:
    """`text_pair`, `textPair` and `Text Pair` are one key."""
    return re.sub(r"[ _-]", "", key.lower())


def is_text_name(key: str) -> bool:
    """Whether a key is a usual name for a text, such as `sentence` or `premise`."""
    return plain(key) in _HALVES


def is_known_name(key: str) -> bool:
    """Whether a key is a usual name for a text, a label or an id."""
    patterns = (*_LABELS, INDEX_NAME)
    return is_text_name(key) or any(pattern.fullmatch(plain(key)) for pattern in patterns)


def holds_strings(value: Any, depth: int = 4) -> bool:
    """Whether a value is a string, or has one inside it."""
    if isinstance(value, Mapping | list | tuple) and depth:
        items = value.values() if isinstance(value, Mapping) else value
        return any(holds_strings(item, depth - 1) for item in items)
    return isinstance(value, str)


class Columns:
    """The values under each key of some records."""

    def __init__(self, values: Mapping[str, Sequence[Any]]) -> None:
        self._values = values
        self.kinds = {key: kind_of(column) for key, column in values.items()}

    def with_strings(self, keys: Sequence[str]) -> list[str]:
        """Those of the keys that may hold a text."""
        return [
            key
            for key in keys
            if not _NEVER_TEXT.fullmatch(_CAMEL_CASE.sub("_", key))
            and (self.kinds[key] > Kind.NUMBERS or is_text_name(key))
            and any(map(holds_strings, self._values[key]))
        ]

    def text_keys(self, keys: Sequence[str], wanted: Sequence[str], place: str) -> list[str]:
        """The key of the text, or the two keys of the pair, in a record with these `keys`."""
        if wanted:
            return [_wanted_key(keys, name, place) for name in wanted]
        held = self.with_strings(keys)
        spelling = {plain(key): key for key in held}
        halves = set(spelling) & _HALVES
        if pair := next((pair for pair in _PAIRS if halves == set(pair)), None):
            return [spelling[key] for key in pair]
        if halves in ({"text"}, {"sentence"}):
            return [spelling[halves.pop()]]
        if chats := [key for key in held if is_chat(self._values[key][0])]:
            chats = [key for key in chats if plain(key) in _CHATS] or chats
            if len(chats) > 1:
                raise DataError(
                    f"{place} has chats under {listing(chats)}. Name one with --column."
                )
            return chats
        if tokens := [key for key in keys if _TOKENS.fullmatch(plain(key))]:
            raise DataError(
                f"{place} is already split into {listing(tokens)}, and no key is named as text. "
                f"{_FIX} Token ids go in an .npz file, under the names of the model's inputs."
            )
        if not held or ("text" in keys and "text" not in held):
            only = f": it has only {listing(keys)}" if keys else ""
            raise DataError(f"{place} has no text{only}. {_FIX}")
        return self._by_values(held, place)

    def _by_values(self, held: Sequence[str], place: str) -> list[str]:
        """The one column of text, or the two columns of sentences."""
        least = min(max(self.kinds[key] for key in held), Kind.PHRASES)
        keys = [key for key in held if self.kinds[key] >= least or is_text_name(key)]
        # Short queries repeat as classes do, but a class alone in a record is one plain word.
        is_worded = all(_WORD.fullmatch(str(self._values[key][0])) for key in keys)
        is_unlike = least < Kind.CLASSES or (least == Kind.CLASSES and is_worded)
        if is_unlike and not any(map(is_text_name, keys)):
            like = "labels" if least == Kind.CLASSES else "ids or URLs"
            raise DataError(
                f"{place} has strings under {listing(keys)}, but they look like {like}, and not "
                f"like text. {_FIX}"
            )
        if len(keys) > 1 and [self.kinds[key] for key in keys] != [Kind.SENTENCES] * 2:
            raise DataError(
                f"{place} has strings under {listing(keys)}, and it is not clear which to feed. "
                f"{_FIX}"
            )
        return keys

    def named_labels(self, texts: Sequence[str]) -> list[str]:
        """The keys beside the `texts` that are named as labels. It is clear if there is one."""
        keys = [key for key in self._beside(texts) if not self._is_prose(key)]
        named = ([key for key in keys if name.fullmatch(plain(key))] for name in _LABELS)
        return next(filter(None, named), [])

    def likely_labels(self, texts: Sequence[str]) -> list[str]:
        """The keys beside the `texts` whose values could be labels: numbers, or else classes."""
        order = list(self.kinds)
        leading = order[: min(map(order.index, texts), default=0)]
        keys = [key for key in self._beside(texts) if not _ID.fullmatch(_CAMEL_CASE.sub("_", key))]
        keys = [key for key in keys if not self._numbers_rows(key, key in leading)]
        numbers = [key for key in keys if self.kinds[key] == Kind.NUMBERS]
        return numbers or [key for key in keys if self.kinds[key] in (Kind.CLASSES, Kind.WORDS)]

    def _beside(self, texts: Sequence[str]) -> list[str]:
        return [key for key, values in self._values.items() if values and key not in texts]

    def _is_prose(self, key: str) -> bool:
        """A `target` may be a translation or a summary. Class names, however long, repeat."""
        values = self._values[key]
        return self.kinds[key] == Kind.SENTENCES and 2 * len(set(map(str, values))) > len(values)

    def _numbers_rows(self, key: str, is_leading: bool) -> bool:
        """Whether a column's whole numbers all differ. A few labels after a text may do so too."""
        values = self._values[key]
        is_distinct = len(set(map(str, values))) == len(values) > (2 if is_leading else 20)
        return is_distinct and all(str(value).isdecimal() for value in values)


def _wanted_key(keys: Sequence[str], name: str, place: str) -> str:
    """The key that a value of `--column` stands for."""
    if name.isdecimal() and len(name) < 10 and 1 <= int(name) <= len(keys):
        return keys[int(name) - 1]
    if found := [key for key in keys if key == name] or [
        k for k in keys if plain(k) == plain(name)
    ]:
        return found[0]
    if name.lstrip("-").isdecimal():
        raise DataError(
            f"--column is {name}, but the columns of {place} are 1 to {len(keys)}: {listing(keys)}."
        )
    raise DataError(f"--column names {name!r}, which {place} does not have. {suggest(name, keys)}")
