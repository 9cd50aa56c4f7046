"""What `diff` shows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from qanalyze.errors import OptionError, listing
from qanalyze.report.view import (
    Block,
    Column,
    Display,
    Facts,
    Table,
    Text,
    cosine,
    count,
    decibels,
    number,
    plural,
)
from qanalyze.results.diff import DiffResult, DiffRow

_WORST_FIRST = {"qsnr": 1, "qsnr_min": 1, "cos": 1, "cos_min": 1, "av_err": -1, "max_err": -1}
_FIGURES = (
    Column("dB", decibels),
    Column("cos", cosine),
    Column("max err", number),
    Column("av err", number, optional=True),
)


def blocks(result: DiffResult, display: Display) -> list[Block]:
    """The verdict, the tensors, the worst one's slices, and what was not compared."""
    compared = [row for row in result.tensors if row.qsnr is not None]
    shown: list[Block] = [_verdict(result, compared)]
    if compared:
        shown.append(_tensors(compared, display))
    sliced = [row for row in compared if row.slices]
    if display.channels is not None:
        shown.append(_slices(result[display.channels], display))
    elif sliced:
        shown.append(_slices(min(sliced, key=_qsnr), display))
    if remarks := list(_remarks(compared)):
        shown.append(Facts("Left out of the sums", remarks, "warn"))
    if others := list(_not_compared(result, display)):
        shown.append(Facts("Not compared", others, "warn"))
    return shown


def _qsnr(row: DiffRow) -> float:
    return -math.inf if row.qsnr is None else row.qsnr


def _verdict(result: DiffResult, compared: Sequence[DiffRow]) -> Text:
    total = len(result.tensors)
    start = f"{result.settings['b']} against {result.settings['a']}: "
    if not compared:
        return Text(f"{start}no tensor could be compared.", "bad")
    start += f"{len(compared):,} of " * (len(compared) < total)
    start += f"{plural(total, 'tensor')} compared"
    differing = [row for row in compared if row.qsnr != math.inf]
    if not differing:
        whole = len(compared) == total and not any(row.nonfinite for row in compared)
        return Text(f"{start}, with no difference.", "good" if whole else "warn")
    worst = min(differing, key=_qsnr)
    text = f"{start}. The worst is {worst.name}, at {decibels(worst.qsnr)} dB."
    if differing[0] is not worst:
        text += f" The first that differs is {differing[0].name}."
    return Text(text, "bad" if result.target_met is False else "plain")


def _tensors(compared: Sequence[DiffRow], display: Display) -> Table:
    key = display.sort or "qsnr"
    if key not in _WORST_FIRST:
        raise OptionError(f"--sort is {key!r}. Choose {listing(_WORST_FIRST)}.")

    def badness(row: DiffRow) -> float:
        value = getattr(row, key)
        return -math.inf if value is None else float(_WORST_FIRST[key] * value)

    ordered = display.all and display.sort is None and display.top is None
    rows = display.cut(compared if ordered else sorted(compared, key=badness))
    return Table(
        "Tensors" if ordered else f"Tensors, worst {key} first",
        [
            Column("tensor", name=True),
            *_FIGURES,
            Column("worst sample dB", decibels, optional=True),
        ],
        [[row.name, row.qsnr, row.cos, row.max_err, row.av_err, row.qsnr_min] for row in rows],
        f"{len(rows)} of {len(compared):,}. --all lists them in order."
        * (len(rows) < len(compared)),
        main=True,
    )


def _slices(row: DiffRow, display: Display) -> Table:
    if row.slices is None:
        raise OptionError(f"{row.name!r} has no slices. Run diff with an --axis that it has.")
    slices = list(enumerate(row.slices))
    if not display.all:
        slices.sort(key=lambda pair: math.inf if pair[1].qsnr is None else pair[1].qsnr)
    rows = [[at, s.qsnr, s.cos, s.max_err, s.av_err, s.mean_err] for at, s in display.cut(slices)]
    return Table(
        f"Slices of {row.name} along axis {row.chan_axis}" + ", worst first" * (not display.all),
        [Column("slice", count), *_FIGURES, Column("mean A−B", number)],
        rows,
        f"{len(rows)} of {len(slices):,}. --channels NAME shows another tensor's.",
    )


def _remarks(compared: Sequence[DiffRow]) -> Iterator[tuple[str, str]]:
    for key, what in (("nonfinite", "NaN or infinite"), ("sentinels", "mask sentinel")):
        if rows := [row for row in compared if getattr(row, key)]:
            values = plural(sum(getattr(row, key) for row in rows), f"{what} value")
            yield "-", f"{values} in {listing((row.name for row in rows), 3)}."


def _not_compared(result: DiffResult, display: Display) -> Iterator[tuple[str, str]]:
    by_reason: dict[str, list[str]] = {}
    for row in result.tensors:
        if row.not_comparable:
            by_reason.setdefault(row.not_comparable, []).append(row.name)
    reasons = display.cut(list(by_reason))
    for reason in reasons:
        names = by_reason[reason]
        yield "-", f"{listing(names, len(names) if display.all else 4)}: {reason}."
    if len(reasons) < len(by_reason):
        yield "-", "--all lists the rest."
