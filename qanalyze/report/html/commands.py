"""Finding the commands in a block's text, so that a page can show each one whole, to be copied."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from qanalyze.report.view import Facts, is_typed

_IN_BACKTICKS = re.compile(r"`((?:qanalyze [\w-]+|pip install) [^`-][^`]*)`")
"""A command with something to work on. A mere name, such as `qanalyze tune`, stays in its text."""


class Entry(NamedTuple):
    """A line of words, or all the lines of one command."""

    label: str
    text: str
    command: list[str]


def entries(block: Facts) -> list[Entry]:
    """A block's lines. Those that a backslash continues are joined into one entry."""
    found: list[Entry] = []
    for label, text in block.lines:
        command = found[-1].command if found else []
        if command and command[-1].endswith("\\"):
            command.append(text)
        elif is_typed(text) and not label:
            found.append(Entry(label, "", [text]))
        else:
            found.append(Entry(label, text, []))
    return found


def around_commands(text: str) -> Iterator[tuple[str, bool]]:
    """The parts of a sentence, each with whether it is a command."""
    for at, part in enumerate(_IN_BACKTICKS.split(text)):
        yield part, at % 2 == 1
