"""The result of a command on several models: an encoder with its decoder, or a recording."""

from dataclasses import dataclass, field
from typing import Any

from qanalyze.files import PathLike
from qanalyze.results.base import ModelResult, look_up
from qanalyze.results.findings import Suggestion
from qanalyze.results.verdict import Verdict, unfit_to_ship


@dataclass(frozen=True, kw_only=True)
class PartRow:
    """One of the models."""

    name: str
    """Its file inside the folder."""
    scheme: str | None = None
    bytes_before: int
    bytes_after: int | None = None
    grade: str | None = None
    qsnr: float | None = None
    speedup: float | None = None
    """These three are of its own outputs, on what the float models feed it."""
    changes_alone: int | None = None
    """Of the generated outputs that change: how many do with only this model swapped."""
    skipped: str | None = None
    """Why the command left it out."""


@dataclass(frozen=True, kw_only=True)
class ChangedText:
    """One output that differs. It is kept only with `show_samples`."""

    expected: str
    found: str


@dataclass(frozen=True, kw_only=True, repr=False)
class PartsResult(ModelResult):
    """Indexing by a model's name gives the command's whole result for that model."""

    kind: str = "parts"
    verdict: Verdict | None = None
    """On the generated text. For a recording, it is that of `worst_part`."""
    worst_part: str | None = None
    bytes_before: int
    bytes_after: int | None = None
    target_met: bool | None = None
    missed: str | None = None
    """Why a target was not reached."""
    parts: list[PartRow]
    changed: list[ChangedText] = field(default_factory=list)
    suggestions: list[Suggestion] = field(default_factory=list)
    """What to do next, if the whole falls short."""
    results: dict[str, Any] = field(default_factory=dict)
    _table = "parts"

    def __getitem__(self, name: str) -> Any:
        return look_up(self.results, name, "result for the model")

    @property
    def passed(self) -> bool:
        """For `check`: whether every model passes."""
        return all(getattr(result, "passed", True) for result in self.results.values())

    def _refusal(self, path: PathLike) -> str | None:
        if self.verdict is not None and self.verdict.task == "generation":
            # The text decides, whatever a part's own outputs show.
            recipes = [getattr(result, "recipe", None) for result in self.results.values()]
            reasons = [unfit_to_ship(self.verdict, recipe) for recipe in recipes]
        else:
            found = {name: result._refusal(path) for name, result in self.results.items()}
            reasons = [f"of {name}, {reason}" for name, reason in found.items() if reason]
        return next(filter(None, reasons), None) or self._missed(path, self.target_met)
