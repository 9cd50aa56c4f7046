"""Sizes as people write them: 1200, 12MB, 1.5 GiB, 25%."""

from __future__ import annotations

import re
from decimal import Decimal

from qanalyze.errors import OptionError

_SIZE = re.compile(r"(\d+\.?\d*(?:e[+-]?\d{1,2})?|\.\d+) *(%|(?:([kmg])(i?))?b?)")


def parse_size(size: int | float | str, whole: int, flag: str = "--max-size") -> int:
    """A number of bytes. A percentage is of `whole`."""
    found = _SIZE.fullmatch(str(size).strip().lower())
    if found is None or not Decimal(found[1]):
        raise OptionError(
            f"{flag} is {size!r}. Give a size above 0, such as 1200, 500kB, 12MB or 25%."
        )
    amount, unit, prefix, binary = Decimal(found[1]), *found.groups()[1:]
    if unit == "%":
        return int(amount * whole / 100)
    return int(amount * (1024 if binary else 1000) ** " kmg".index(prefix or " "))
