"""What a search hands back, whether it followed a rule or a budget."""

from __future__ import annotations

from dataclasses import dataclass, field

from qanalyze.analysis.compress.build import Build
from qanalyze.analysis.compress.choice import Choice
from qanalyze.analysis.compress.result import CurvePoint
from qanalyze.analysis.outputs import OutputRow


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The choice for each tensor, the file that they make, and what was measured on it."""

    choices: dict[str, Choice]
    build: Build
    outputs: list[OutputRow] = field(default_factory=list)
    samples: int = 0
    search_samples: int = 0
    max_size: int | None = None
    missed: str | None = None
    curve: list[CurvePoint] = field(default_factory=list)
    curve_of: str | None = None
    notes: list[str] = field(default_factory=list)
