"""The heat map of block against layer role, for an architecture that repeats itself."""

import math
import re
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes

from qanalyze.report.plots import canvas
from qanalyze.report.plots.canvas import SMALL, Plot
from qanalyze.report.view import ESTIMATE_MARK
from qanalyze.results.stats import StatsResult

_NUMBERED = re.compile(r"(.*?\D)?(\d+)([/.].+)")
_LEAST_BLOCKS, _MOST_ROLES, _MOST_LABELLED, _SPAN = 2, 14, 32, 24.0
Cells = dict[str, dict[str, tuple[float, bool]]]
"""By role, and then by block: a figure, and whether it is an estimate."""


def _cells(result: StatsResult) -> Cells:
    """A block is a name up to its first number, and a role the rest. Each has its worst figure."""
    measured = result.has_harm
    found: Cells = defaultdict(dict)
    for row in result.nodes:
        figure, parts = row.harm_qsnr if measured else row.local_qsnr, _NUMBERED.fullmatch(row.name)
        if parts and figure is not None and figure < math.inf:
            block = (parts[1] or "") + parts[2]
            role = re.sub(r"^([/.]\w*?\.?\d+(?=[/.]))+", "", parts[3]).lstrip("/.")
            cell = figure, bool(row.harm_estimated)
            found[role][block] = min(cell, found[role].get(block, cell))
    repeated = [role for role, blocks in found.items() if len(blocks) >= _LEAST_BLOCKS]
    kept = sorted(repeated, key=lambda role: min(found[role].values()))[:_MOST_ROLES]
    return {role: found[role] for role in repeated if role in kept}


def _heat_map(ax: Axes, result: StatsResult) -> None:
    cells = _cells(result)
    order = {
        row.name[: m.end(2)]: None for row in result.nodes if (m := _NUMBERED.fullmatch(row.name))
    }
    blocks = [block for block in order if any(block in row for row in cells.values())]
    both = np.array([[row.get(b, (np.nan, False)) for b in blocks] for row in cells.values()])
    table, estimated = both[..., 0].clip(-10), both[..., 1]
    least = float(np.nanmin(table))
    most = min(max(float(np.nanmax(table)), least + 1), least + _SPAN)
    ax.pcolormesh(
        np.ma.masked_invalid(table), cmap="magma", vmin=least - 3, vmax=most, edgecolors="face"
    )
    for (row, column), figure in np.ndenumerate(table) if len(blocks) <= _MOST_LABELLED else ():
        if np.isfinite(figure):
            ink = "white" if figure < least + 0.55 * (most - least) else "black"
            ax.text(
                column + 0.5,
                row + 0.5,
                f"{ESTIMATE_MARK if estimated[row, column] else ''}{figure:.0f}",
                color=ink,
                ha="center",
                va="center",
                fontsize=SMALL,
            )
    shown = range(0, len(blocks), math.ceil(len(blocks) / _MOST_LABELLED))
    labels = [
        canvas.short(
            re.split("/", blocks[at])[-1]
            if len(blocks) < 13
            else re.findall(r"\d+", blocks[at])[-1],
            14,
        )
        for at in shown
    ]
    ax.set_xticks([at + 0.5 for at in shown], labels)
    ax.set_yticks(np.arange(len(cells)) + 0.5, canvas.shorten(list(cells), 36))
    ax.invert_yaxis()
    ax.grid(visible=False)
    measured = result.has_harm
    what = "The verdict's dB with only that node quantized" if measured else "Each node's local dB"
    subtitle = f"{what}. Darker is worse."
    if estimated.any():
        marked = f" {ESTIMATE_MARK} marks an estimate."
        subtitle += marked if len(blocks) <= _MOST_LABELLED else " Some figures are estimates."
    title = f"{'Harm' if measured else 'Error'} by block and role"
    canvas.finish(ax, title, subtitle, x="block", y="role")


BLOCKS = Plot(_heat_map, wide=True, has=_cells, lacking="No blocks with numbered names repeat.")
