"""Words as a shell takes them."""

import os
import shlex
from collections.abc import Iterable


def quoted(word: str) -> str:
    """One word for a POSIX shell, in printable characters alone.

    A tab or a line break would not survive being printed and pasted, so it is written as its
    bytes, inside $'...'.
    """
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_escaped, word)) + "'"


def command_line(words: Iterable[str]) -> str:
    """The words on one line."""
    return " ".join(map(quoted, words))


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "'\\":
        return character
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(character))
