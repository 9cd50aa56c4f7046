"""What a row of the report shows when it is opened: figures, charts and neighbours."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from qanalyze.records import stored_fields
from qanalyze.report.formats import cosine, count, in_decibels, number, percent, size, words
from qanalyze.report.terminal import printable

_ALL_BARS = 120_000
"""The bars in all charts of one page. This keeps the page of a large model small."""
_FEWEST_BARS, _MOST_BARS = 24, 384
_WORST_CHANNELS = 5
_MOST_TEXTS = 12
_FIRST = (
    "op",
    "tensor",
    "fused",
    "format",
    "role",
    "node",
    "shape",
    "qsnr",
    "local_qsnr",
    "harm_qsnr",
)
_NOT_FACTS = ("name", "step", "inputs", "chan_axis")

Values = Sequence[float | None]


class Details:
    """The details of a page's rows, in the form that its script reads."""

    def __init__(self, result: Any) -> None:
        rows = getattr(result, "cuts", None) or getattr(result, "tensors", None) or result._rows()
        self._unlisted: dict[str, deque[Any]] = defaultdict(deque)
        for row in rows:
            self._unlisted[getattr(row, "shown_name", getattr(row, "name", ""))].append(row)
        self._rows: list[Any] = []
        self._places: dict[str, int] = {}
        self._result = result

    def add(self, name: str) -> int | None:
        """Add a panel for the next row of this name (one per output), and return its index."""
        if not self._unlisted.get(name):
            return None
        self._rows.append(self._unlisted[name].popleft())
        self._places.setdefault(name, len(self._rows) - 1)
        return len(self._rows) - 1

    def place_of(self, name: str) -> int | None:
        """The index of the first panel for this name, which is added if there is none."""
        return self._places[name] if name in self._places else self.add(name)

    def to_plain(self) -> list[dict[str, Any]]:
        """One entry for each row that was added."""
        sources = [
            [self._places[name] for name in getattr(row, "inputs", ()) if name in self._places]
            for row in self._rows
        ]
        targets: list[list[int]] = [[] for _ in self._rows]
        for at, producers in enumerate(sources):
            for source in producers:
                targets[source].append(at)
        bars = min(max(_ALL_BARS // max(len(self._rows), 1), _FEWEST_BARS), _MOST_BARS)
        return [
            {
                "facts": dict(_facts(row)),
                "charts": [*_charts(row, bars), *_value_charts(self._result, row, bars)],
                "table": _trials(getattr(row, "codecs", ())),
                "links": {"Reads from": before, "Feeds": after} if hasattr(row, "inputs") else {},
            }
            for row, before, after in zip(self._rows, sources, targets, strict=True)
        ]


def _facts(row: Any) -> Iterator[tuple[str, str]]:
    for key in sorted(stored_fields(row), key=lambda key: key not in _FIRST):
        value = getattr(row, key)
        if key in _NOT_FACTS or value is None or value is False:
            continue
        if key in ("nonfinite", "sentinels") and not value:
            continue
        if isinstance(value, str | int | float):
            yield key, _figure(key, value)
        elif key.startswith("shape"):
            yield key, str(list(value))
        elif isinstance(value, list) and value and isinstance(value[0], str):
            yield key, printable(", ".join(value[:_MOST_TEXTS]) + ", …" * bool(value[_MOST_TEXTS:]))
    if search := getattr(row, "search", None):
        yield "search", printable(search.reason)


def _figure(key: str, value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return printable(words(value))
    if value is True:
        return "yes"
    if "qsnr" in key or key == "gain":
        return in_decibels(value)
    if "bytes" in key:
        return size(value)
    if key.startswith("cos"):
        return cosine(value)
    if key.endswith("_share") or key in ("clipped", "zeros", "agreement", "accuracy"):
        return percent(value)
    return count(value) if isinstance(value, int) else number(value)


def _charts(row: Any, bars: int) -> Iterator[dict[str, Any]]:
    qsnr = getattr(row, "chan_qsnr", None) or []
    if len(qsnr) > 1 and row.qsnr != math.inf:
        known = [(value, at) for at, value in enumerate(qsnr) if value is not None]
        worst = (f"{at} ({in_decibels(value)})" for value, at in sorted(known)[:_WORST_CHANNELS])
        yield {
            **_over_channels("QSNR of each channel (dB)", row, len(qsnr), bars),
            "high": _downsampled(qsnr, bars, min),
            "marks": _rounded([row.qsnr]),
            "remark": f"The line is the whole tensor. Worst channels: {', '.join(worst)}.",
        }
    if len(getattr(row, "chan_min", None) or ()) > 1 and row.chan_max:
        yield {
            **_over_channels("Range of each channel", row, len(row.chan_min), bars),
            "low": _downsampled(row.chan_min, bars, min),
            "high": _downsampled(row.chan_max, bars, max),
        }
    if (bins := getattr(row, "histogram", None)) and bins.counts:
        if hasattr(row, "centroids"):
            ends, marks, lines = [bins.low, bins.high], row.centroids or [], "the centroids"
        else:
            ends = [bins.start, bins.start + bins.width * len(bins.counts)]
            marks = [end for end in (row.quant_min, row.quant_max) if end is not None]
            lines = "the ends of the quantizer"
        yield _histogram("Elements in each bin", bins.counts, ends, marks, lines, bars)


def _value_charts(result: Any, row: Any, bars: int) -> Iterator[dict[str, Any]]:
    """The float values that a node's quantizers round, and those that it gives."""
    if not (histograms := getattr(result, "histograms", None)):
        return
    quantizers = (result.quantizers[at] for at in row.quantizers)
    limits = {q.tensor: [end for end in (q.low, q.high) if end is not None] for q in quantizers}
    for name, marks in (limits | {row.tensor: limits.get(row.tensor, [])}).items():
        if (bins := histograms.get(name)) and bins.counts:
            ends = [bins.start, bins.start + bins.width * len(bins.counts)]
            title = f"{'Output' if name == row.tensor else 'Input'} {printable(name)}"
            yield _histogram(title, bins.counts, ends, marks, "the ends of the quantizer", bars)


def _histogram(
    title: str, counts: Values, ends: Values, marks: Values, lines: str, bars: int
) -> dict[str, Any]:
    return {
        "title": f"{title} (logarithmic)",
        "across": "value",
        "ends": _rounded(ends, 5),
        "log": True,
        "high": _downsampled(counts, bars, sum),
        "rules": _rounded(marks),
        "remark": f"The lines are {lines}." if marks else "",
    }


def _over_channels(title: str, row: Any, channels: int, bars: int) -> dict[str, Any]:
    joined = -(-channels // bars)
    grouped = f"; each bar is the worst of {joined}" if joined > 1 else ""
    across = f"channel (axis {row.chan_axis}){grouped}"
    return {"title": title, "across": across, "ends": [0, channels - 1], "joined": joined}


def _downsampled(values: Values, bars: int, extreme: Any) -> list[float | str | None]:
    step = -(-len(values) // bars)
    groups = (values[start : start + step] for start in range(0, len(values), step))
    known = ([value for value in group if value is not None] for group in groups)
    return _rounded([extreme(group) if group else None for group in known])


def _rounded(values: Values, digits: int = 3) -> list[float | str | None]:
    """Short numbers for strict JSON. JavaScript's Number() reads the infinite ones."""

    def one(value: float) -> float | str:
        if math.isinf(value):
            return str(value).replace("inf", "Infinity")
        return value if isinstance(value, int) else float(f"{value:.{digits}g}")

    return [None if value is None or math.isnan(value) else one(value) for value in values]


def _trials(trials: Sequence[Any]) -> list[list[str]]:
    """A header, and a line for each codec that was tried on a tensor or at a cut."""
    wanted = ("codec", "bytes", "ratio", "qsnr", "cos", "agreement", "accuracy", "latency_ms")
    keys = [key for key in wanted if any(getattr(t, key, None) is not None for t in trials)]
    ordered = sorted(trials, key=lambda trial: trial.bytes or math.inf)
    return [keys, *([_figure(k, getattr(t, k)) for k in keys] for t in ordered)] if keys else []
