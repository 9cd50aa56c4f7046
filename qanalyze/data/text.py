"""The text of each record: one string, a pair of strings, or a chat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qanalyze.data.chat import Chat, is_chat
from qanalyze.data.text_columns import Columns, holds_strings
from qanalyze.data.text_records import Records, is_blank
from qanalyze.errors import DataError, listing

Text = tuple[str, ...] | Chat
"""One text, the two of a pair, or a chat."""


@dataclass(frozen=True)
class Texts:
    """What was found in some records."""

    texts: list[Text]
    """One for each record, also for a blank one."""
    label_keys: list[str]
    """The keys that may hold the labels."""
    is_guess: bool
    """Whether those keys have other names than labels usually have."""
    notes: list[str]


def is_text(item: Any) -> bool:
    """Whether an item of a Python list is a string, a pair of strings, a chat or a record."""
    if isinstance(item, Mapping):
        has_arrays = any(getattr(value, "ndim", 0) for value in item.values())
        return not has_arrays and holds_strings(item)
    return isinstance(item, str) or _is_pair(item) or is_chat(item)


def find_texts(records: Records, wanted: Sequence[str]) -> Texts:
    """`wanted` are the values of `--column`. Records with the same keys are read alike."""
    columns = Columns(records.columns())
    chosen: dict[tuple[str, ...], list[str]] = {}
    texts: list[Text] = []
    for index, item in enumerate(records.items):
        place = records.place(index)
        if isinstance(item, Mapping):
            record = {str(key): value for key, value in item.items()}
            if (keys := tuple(record)) not in chosen:
                chosen[keys] = columns.text_keys(keys, wanted, place)
            texts.append(_text_of(record, chosen[keys], place))
        else:
            texts.append(_bare_text(item, place))
        _check_characters(texts[-1], place)
    read = list(dict.fromkeys(key for keys in chosen.values() for key in keys))
    named = columns.named_labels(read)
    labels = named or columns.likely_labels(read)
    is_guess = records.has_names and not named
    unread = [
        key
        for key in columns.with_strings(list(columns.kinds))
        if key not in read + ([] if is_guess else labels)
    ]
    notes = list(records.notes)
    if read and len(columns.kinds) > 1:
        others = f", and not from {listing(unread)}" if unread else ""
        notes.append(f"The text of {records.origin} was read from {listing(read)}{others}.")
    if wanted and not read:
        notes.append(f"--column was not used for {records.origin}, which has no columns or keys.")
    blank = [
        at for at, text in enumerate(texts) if isinstance(text, tuple) and all(map(is_blank, text))
    ]
    if blank and read:
        notes.append(
            f"Records without a text were left out: {len(blank):,}, from {records.place(blank[0])}."
        )
    return Texts(texts, labels, is_guess, notes)


def _text_of(record: Mapping[str, Any], keys: Sequence[str], place: str) -> Text:
    values = [record[key] for key in keys]
    if len(keys) == 1 and is_chat(values[0]):
        return Chat.of(values[0], place, record.get("tools"))
    values = ["" if is_blank(value) and not isinstance(value, str) else value for value in values]
    for key, value in zip(keys, values, strict=True):
        if not isinstance(value, str | int | float):
            held = (
                "a list or a record" if isinstance(value, Mapping | list | tuple) else "no string"
            )
            raise DataError(
                f"{place} has {held} under {key!r}. Put each text under a key of its own, and "
                "name that with --column."
            )
    return tuple(map(str, values))


def _bare_text(item: Any, place: str) -> Text:
    if is_chat(item):
        return Chat.of(item, place)
    if _is_pair(item):
        return tuple(item)
    if isinstance(item, str) or is_blank(item):
        return (item if isinstance(item, str) else "",)
    raise DataError(
        f"{place} has no text. Give a string, a list of two strings, or a record with the text "
        'under the key "text".'
    )


def _check_characters(text: Text, place: str) -> None:
    """JSON can spell half of an emoji, as where a tweet was cut short. No tokenizer takes that."""
    parts = [message["content"] for message in text.messages] if isinstance(text, Chat) else text
    try:
        "".join(parts).encode()
    except UnicodeError as error:
        raise DataError(
            f"{place} holds half of a character, a lone surrogate. Remove it."
        ) from error


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and [isinstance(x, str) for x in item] == [True, True]
