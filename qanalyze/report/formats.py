"""Figures as text, the same in the terminal, in plots and in HTML."""

import math
from typing import Any

MISSING = "-"


def words(value: Any) -> str:
    """A cell of text."""
    return MISSING if value is None else str(value)


def decibels(value: float | None) -> str:
    """A QSNR, without its unit."""
    return MISSING if value is None or math.isnan(value) else f"{value:.1f}"


def in_decibels(value: float | None) -> str:
    """A QSNR with its unit."""
    return f"{decibels(value)} dB".replace("inf", "∞")


def signed(gain: float) -> str:
    """A gain in dB, without its unit."""
    return f"{gain:+z.2f}"


def times(ratio: float | None) -> str:
    """A compression ratio."""
    if ratio is None:
        return MISSING
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def number(value: float | None) -> str:
    """Three significant digits, in at most nine characters."""
    if value is None or math.isnan(value):
        return MISSING
    return f"{value:.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}"


def cosine(value: float | None) -> str:
    """A cosine."""
    return MISSING if value is None else f"{value:.5f}"


def count(value: int | None) -> str:
    """A whole number."""
    return MISSING if value is None else f"{value:,}"


def percent(share: float | None) -> str:
    """A share of 1. One that is not zero never shows as zero."""
    if share is None or math.isnan(share):
        return MISSING
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.1%}" if share else "0%"


def size(length: float | None) -> str:
    """Bytes, in powers of ten."""
    if length is None:
        return MISSING
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if length >= factor:
            return f"{length / factor:.{1 if length >= 100 * factor else 2}f} {unit}"
    return f"{length:.0f} B"


def plural(amount: int, noun: str) -> str:
    """ "1 node", "2 nodes"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
