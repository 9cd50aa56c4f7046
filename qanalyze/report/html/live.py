"""What makes a page work offline: its styles, its scripts, and the data that they read."""

from collections.abc import Iterable
from importlib import resources
from typing import Any

from markupsafe import Markup

from qanalyze.report.html.details import Details
from qanalyze.report.html.graph import findings_data, graph_data
from qanalyze.report.html.names import blamed_rows
from qanalyze.results.base import Result
from qanalyze.results.stats import StatsResult

_STYLES = ("page", "tables", "charts", "graph", "samples", "print")
_SCRIPTS = ("dom", "places", "copy", "charts", "details", "table", "print")
_GRAPH_SCRIPTS = ("folds", "layout", "viewport", "boxes", "side", "view")
"""The scripts are joined in this order into one module, which `start.js` ends."""


def assets(names: Iterable[str]) -> Markup:
    """The text of some files of this package, one after another."""
    folder = resources.files(__package__)
    return Markup("\n".join(folder.joinpath(name).read_text("utf-8") for name in names))


class LiveParts:
    """Those of one page."""

    def __init__(self, result: Result) -> None:
        self._stats = result if isinstance(result, StatsResult) else None
        self.details = Details(result)
        self.has_graph = bool(self._stats and self._stats.nodes)
        self.blamed = blamed_rows(self._stats) if self._stats else []
        self.style = assets(f"styles/{name}.css" for name in _STYLES)

    @property
    def script(self) -> Markup:
        """Our own scripts."""
        for_graph = [f"graph/{name}" for name in _GRAPH_SCRIPTS] if self.has_graph else []
        return assets(f"scripts/{name}.js" for name in (*_SCRIPTS, *for_graph, "start"))

    @property
    def dagre(self) -> Markup:
        """The library that lays the graph out, with its licence."""
        licence = Markup("/* {} */\n").format(assets(["vendor/dagre.LICENSE"]))
        return licence + assets(["vendor/dagre.min.js"])

    def data(self) -> dict[str, Any]:
        """What the scripts know as `pageData`. Call it once the tables have listed their rows."""
        graph = graph_data(self._stats, self.details) if self._stats and self.has_graph else None
        findings = findings_data(self._stats, self.details) if self._stats else []
        return {"graph": graph, "findings": findings, "rows": self.details.to_plain()}
