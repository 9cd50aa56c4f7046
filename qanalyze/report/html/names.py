"""The names by which a row is found, and the addresses of the places in a report."""

from collections import defaultdict
from urllib.parse import quote

from qanalyze.report.terminal import printable
from qanalyze.results.stats import StatsResult


def address(name: str | int, kind: str) -> str:
    """The link to a place. `places.js` reads it."""
    return f"#{kind}={quote(printable(str(name)))}"


def other_names(result: StatsResult) -> dict[str, list[str]]:
    """For each node with a row: its fused nodes, outputs, quantized inputs and weights."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for row in result.nodes:
        quantized = (result.quantizers[at].tensor for at in row.quantizers)
        found[row.name] |= dict.fromkeys([*row.fused, row.tensor, *quantized])
    for weight in result.weights:
        for node in found.keys() & weight.nodes:
            found[node][weight.name] = None
    return {node: [name for name in names if name != node] for node, names in found.items()}


def blamed_rows(result: StatsResult) -> list[list[tuple[str, str | None]]]:
    """For each finding: the nodes that it names, each with the name of its row if it has one."""
    row_of = {name: row.name for row in result.nodes for name in row.fused}
    row_of |= {row.name: row.name for row in result.nodes}
    return [[(name, row_of.get(name)) for name in finding.nodes] for finding in result.findings]
