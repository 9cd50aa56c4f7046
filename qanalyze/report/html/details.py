"""The rows of a page that can be opened, each with its figures, charts and neighbours."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from qanalyze.report.html.charts import charts
from qanalyze.report.html.facts import facts, trials_table
from qanalyze.report.html.names import other_names
from qanalyze.report.terminal import printable
from qanalyze.report.view import Column
from qanalyze.report.views.stats import NODE_COLUMNS
from qanalyze.results.stats import StatsResult

_ALL_BARS = 120_000
"""The bars in all charts of one page. This keeps the page of a large model small."""
_FEWEST_BARS, _MOST_BARS = 24, 384


class Details:
    """The details of a page's rows, in the form that `details.js` reads.

    A row is known by its place in that list. A node has one row for each of its outputs.
    """

    def __init__(self, result: Any) -> None:
        rows = getattr(result, "cuts", None) or getattr(result, "tensors", None) or result._rows()
        self._unlisted: dict[str, deque[Any]] = defaultdict(deque)
        for row in rows:
            self._unlisted[getattr(row, "shown_name", getattr(row, "name", ""))].append(row)
        self._rows: list[tuple[str, Any, Sequence[Column]]] = []
        self._places: dict[str, list[int]] = {}
        self._result = result

    def add(self, name: str, columns: Sequence[Column] = ()) -> int | None:
        """List the next row of this name, and give its place. `columns` are those of its table."""
        if not self._unlisted.get(name):
            return None
        if isinstance(self._result, StatsResult):
            columns = NODE_COLUMNS  # with those that the table shows only on request
        self._places.setdefault(name, []).append(len(self._rows))
        self._rows.append((name, self._unlisted[name].popleft(), columns))
        return len(self._rows) - 1

    def places_of(self, name: str) -> list[int]:
        """Those of the rows with this name. The first is listed now, if none was."""
        if name not in self._places:
            self.add(name)
        return self._places.get(name, [])

    def to_plain(self) -> list[dict[str, Any]]:
        """One entry for each row that was listed."""
        sources = [
            [self._places[name][0] for name in getattr(row, "inputs", ()) if name in self._places]
            for _, row, _ in self._rows
        ]
        targets: list[list[int]] = [[] for _ in self._rows]
        for place, producers in enumerate(sources):
            for source in producers:
                targets[source].append(place)
        bars = min(max(_ALL_BARS // max(len(self._rows), 1), _FEWEST_BARS), _MOST_BARS)
        aliases = other_names(self._result) if isinstance(self._result, StatsResult) else {}
        entries = []
        for place, (name, row, columns) in enumerate(self._rows):
            links = {"reads from": sources[place], "feeds": targets[place]}
            entry = {
                "name": printable(name),
                "aliases": list(map(printable, aliases.get(name, ()))),
                "facts": list(facts(row, columns)),
                "charts": list(charts(self._result, row, bars)),
                "table": trials_table(getattr(row, "codecs", ())),
                "links": links if hasattr(row, "inputs") else {},
            }
            if rank := self._places[name].index(place):  # each row needs an address of its own
                entry |= {"name": f"{printable(name)} ({rank + 1})", "node": printable(name)}
            entries.append(entry)
        return entries
