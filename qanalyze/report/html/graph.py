"""A result's nodes and findings, in the form that the page's scripts read."""

import math
from typing import Any

from qanalyze.report.html.details import Details
from qanalyze.report.html.names import blamed_rows
from qanalyze.report.terminal import printable
from qanalyze.results.stats import NodeRow, StatsResult

_LEAST_DECIBELS = -10.0
_MEASURES = {
    "harm_qsnr": "harm, which is the verdict's dB with only that node quantized",
    "local_qsnr": "the local QSNR, which is that of each node's own error",
    "qsnr": "the total QSNR, which is that of all error up to each node",
}
"""What may colour the nodes. The first that was measured does."""


def graph_data(result: StatsResult, details: Details) -> dict[str, Any]:
    """A node with several outputs has the figure of its worst."""
    measured = (k for k in _MEASURES if any(getattr(row, k) is not None for row in result.nodes))
    key = next(measured, "qsnr")

    def figure(row: NodeRow) -> float:
        return math.inf if (value := getattr(row, key)) is None else max(value, _LEAST_DECIBELS)

    rows: dict[str, NodeRow] = {}
    for row in result.nodes:
        rows[row.name] = min(rows.get(row.name, row), row, key=figure)
    index = {name: at for at, row in enumerate(rows.values()) for name in (*row.fused, row.name)}
    return {
        "measure": _MEASURES[key],
        "nodes": [
            {
                "row": details.places_of(row.name)[0],
                "op": printable(row.op),
                "format": printable(row.format or "float"),
                "db": round(figure(row), 1) if figure(row) < math.inf else None,
                "estimated": bool(row.harm_estimated),
                "inputs": [index[name] for name in row.inputs if name in index],
            }
            for row in rows.values()
        ],
    }


def findings_data(result: StatsResult, details: Details) -> list[dict[str, Any]]:
    """Each finding, with the places of its rows in `details`."""
    found: list[dict[str, Any]] = []
    pairs = zip(result.findings, blamed_rows(result), strict=True)
    for rank, (finding, blamed) in enumerate(pairs, start=1):
        rows = dict.fromkeys(row for _, row in blamed if row is not None)
        found.append(
            {
                "rank": rank,
                "title": printable(f"Finding {rank}: {finding.cause}"),
                "evidence": printable(finding.evidence),
                "fix": list(map(printable, finding.fix.split("\n"))),
                "rows": [place for row in rows for place in details.places_of(row)],
                "unmeasured": [printable(name) for name, row in blamed if row is None],
            }
        )
    return found
