"""A row's fields in words. A field that is a column of the table has that column's header."""

from collections.abc import Iterator, Sequence
from typing import Any

from qanalyze.records import stored_fields
from qanalyze.report.formats import cosine, count, decibels, in_decibels, number, percent, size
from qanalyze.report.terminal import printable
from qanalyze.report.view import ESTIMATE_MARK, Column

_MOST_TEXTS = 12
_FIRST = ("op", "tensor", "fused", "format", "role", "node", "shape")
_NOT_FACTS = ("name", "step", "inputs", "chan_axis", "harm_estimated")
_ONLY_IF_ANY = ("nonfinite", "sentinels", "widened", "bias_saturated")
_SHARES = ("clipped", "zeros", "agreement", "accuracy")
_WORDS = {
    "tensor": "output",
    "fused": "fused with",
    "match": "matched by",
    "masked": "padding left out",
    "sentinels": "mask sentinels left out",
    "nonfinite": "NaN/inf",
    "qsnr": "QSNR",
    "qsnr_min": "worst sample",
    "qsnr_max": "best sample",
    "cos": "cosine",
    "cos_min": "worst cosine",
    "av_err": "mean err",
    "round_share": "from rounding",
    "offset_share": "channel offsets in total",
    "local_offset_share": "channel offsets in local",
    "saturation_qsnr": "on x86 without VNNI",
    "acc_skipped": "no accumulator",
    "q_format": "Qm.n",
    "per": "one scale per",
    "chan_qsnr_min": "worst channel",
    "chan_qsnr_quartile": "worst quarter of channels",
    "quant_min": "quantizer's low end",
    "quant_max": "quantizer's high end",
}
"""For fields that are no column, and whose names are not plain words."""


def facts(row: Any, columns: Sequence[Column]) -> Iterator[tuple[str, str]]:
    """A label and a text for each field that has a value, with the table's columns in order."""
    in_table = {column.source: column for column in columns}
    fields = stored_fields(row)
    ordered = dict.fromkeys([*_FIRST, *in_table, *fields])
    for key in (key for key in ordered if isinstance(key, str) and key in fields):
        value = getattr(row, key)
        is_absent = value is None or value is False or (key in _ONLY_IF_ANY and not value)
        if key in _NOT_FACTS or is_absent:
            continue
        column = in_table.get(key)
        if text := _cell(column, row) if column else _text(key, value):
            yield column.header if column else words_for(key), printable(text)
    if search := getattr(row, "search", None):
        yield "search", printable(search.reason)


def trials_table(trials: Sequence[Any]) -> list[list[str]]:
    """A header, and a line for each codec that was tried on a tensor or at a cut."""
    wanted = ("codec", "bytes", "ratio", "qsnr", "cos", "agreement", "accuracy", "latency_ms")
    keys = [key for key in wanted if any(getattr(t, key, None) is not None for t in trials)]
    ordered = sorted(trials, key=lambda trial: trial.bytes or float("inf"))
    lines = [[printable(_text(key, getattr(t, key)) or "-") for key in keys] for t in ordered]
    return [list(map(words_for, keys)), *lines] if keys else []


def words_for(key: str) -> str:
    """The label of a field that is no column."""
    return _WORDS.get(key, key.replace("_", " ").replace("qsnr", "QSNR"))


def _cell(column: Column, row: Any) -> str:
    """The table's own text, with the unit that its caption gives."""
    if column.text is not decibels:
        return column.cell(row)
    text = in_decibels(column.value(row))
    return f"{ESTIMATE_MARK}{text} (an estimate)" if column.is_estimate(row) else text


def _text(key: str, value: Any) -> str | None:
    """None for what does not fit a line, such as a figure for each channel."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return _figure(key, value)
    if key.startswith("shape"):
        return str(list(value))
    if isinstance(value, list) and value and isinstance(value[0], str):
        return ", ".join(value[:_MOST_TEXTS]) + (", …" if len(value) > _MOST_TEXTS else "")
    return None


def _figure(key: str, value: float) -> str:
    if value is True:
        return "yes"
    if "qsnr" in key or key == "gain":
        return in_decibels(value)
    if "bytes" in key:
        return size(value)
    if key.startswith("cos"):
        return cosine(value)
    if key.endswith("_share") or key in _SHARES:
        return percent(value)
    return count(value) if isinstance(value, int) else number(value)
