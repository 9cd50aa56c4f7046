"""Pairing names that differ only as a file's name must differ from a tensor's."""

import re
from collections import Counter
from collections.abc import Collection


def partners(names_a: Collection[str], names_b: Collection[str]) -> dict[str, str]:
    """Equal names, and then those that only punctuation tells apart, where that is unambiguous."""
    pairs = {name: name for name in names_a if name in names_b}

    def by_spelling(names: Collection[str]) -> dict[str, str]:
        plain = {n: re.sub(r"[\W_]+", "_", str(n)).strip("_") for n in names if n not in pairs}
        uses = Counter(plain.values())
        return {spelling: name for name, spelling in plain.items() if uses[spelling] == 1}

    left, right = by_spelling(names_a), by_spelling(names_b)
    return pairs | {name: right[spelling] for spelling, name in left.items() if spelling in right}
