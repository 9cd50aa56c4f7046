"""What `diff` shows."""

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

from qanalyze.errors import OptionError, listing
from qanalyze.report.formats import cosine, count, decibels, number, plural
from qanalyze.report.view import Block, Column, Display, Facts, Table, Text
from qanalyze.report.views import own_error
from qanalyze.report.views.common import excluded_values, sorted_by
from qanalyze.results.diff import DiffResult, DiffRow

_WORST_FIRST = {"qsnr": 1, "qsnr_min": 1, "cos": 1, "cos_min": 1, "av_err": -1, "max_err": -1}
_FIGURES = (
    Column("dB", "qsnr", decibels),
    Column("cos", "cos", cosine),
    Column("max err", "max_err", number),
    Column("av err", "av_err", number, optional=True),
)


def blocks(result: DiffResult, display: Display) -> list[Block]:
    """The verdict, the tensors, the worst one's slices, and what was not compared."""
    compared = [row for row in result.tensors if row.qsnr is not None]
    has_nodes = result.samples is not None
    shown: list[Block] = []
    shown += own_error.summary(result) if has_nodes else [_verdict(result, compared)]
    if has_nodes and display.sort is None:
        shown.append(own_error.nodes(result, display))
    elif compared:
        shown.append(_tensors(compared, display))
    sliced = [row for row in compared if row.slices]
    if display.channels is not None:
        shown.append(_slices(result[display.channels], display))
    elif sliced:
        shown.append(_slices(sorted_by(sliced, "qsnr")[0], display))
    if remarks := list(excluded_values(compared, 3)):
        shown.append(Facts("Left out of the sums", remarks, "warn"))
    if others := list(_not_compared(result, display)):
        shown.append(Facts("Not compared", others, "warn"))
    return shown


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
    worst = sorted_by(differing, "qsnr")[0]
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
    title = "Tensors" if ordered else f"Tensors, worst {key} first"
    worst_sample = Column("worst sample dB", "qsnr_min", decibels, optional=True)
    columns = [Column("tensor", "name", name=True), *_FIGURES, worst_sample]
    more = f"{len(rows)} of {len(compared):,}. --all lists them in order."
    return Table(title, columns, rows, more if len(rows) < len(compared) else "", main=True)


def _slices(row: DiffRow, display: Display) -> Table:
    if row.slices is None:
        raise OptionError(f"{row.name!r} has no slices. Run diff with an --axis that it has.")
    slices = [SimpleNamespace(index=at, **vars(figures)) for at, figures in enumerate(row.slices)]
    rows = display.cut(slices if display.all else sorted_by(slices, "qsnr"))
    return Table(
        f"Slices of {row.name} along axis {row.chan_axis}" + ", worst first" * (not display.all),
        [Column("slice", "index", count), *_FIGURES, Column("mean A−B", "mean_err", number)],
        rows,
        f"{len(rows)} of {len(slices):,}. --channels NAME shows another tensor's.",
    )


def _not_compared(result: DiffResult, display: Display) -> Iterator[tuple[str, str]]:
    by_reason: dict[str, list[str]] = {}
    for row in result.tensors:
        if row.not_comparable:
            by_reason.setdefault(row.not_comparable, []).append(row.name)
    for skipped in result.skipped:
        by_reason.setdefault(skipped.reason, []).append(skipped.name)
    reasons = display.cut(list(by_reason))
    for reason in reasons:
        names = by_reason[reason]
        yield "-", f"{listing(names, len(names) if display.all else 4)}: {reason}."
    if len(reasons) < len(by_reason):
        yield "-", "--all lists the rest."
