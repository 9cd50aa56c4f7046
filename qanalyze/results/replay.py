"""The result of `replay`."""

from dataclasses import dataclass, field, replace

from qanalyze.files import PathLike
from qanalyze.results.base import Result


@dataclass(frozen=True, kw_only=True)
class ChangedLine:
    """A printed line that differs. Each side is None where that run lacks the line."""

    line: int | None
    """Its number in the float run, counted from 1."""
    quantized_line: int | None
    text: str | None = None
    quantized_text: str | None = None


@dataclass(frozen=True, kw_only=True)
class ReplayRow:
    """One model that the program opened."""

    name: str
    replacement: str | None
    """The file that stood for it. None if it stayed in float."""
    float_calls: int
    float_seconds: float
    calls: int
    seconds: float
    """The time of all its calls in the quantized run."""
    speedup: float | None
    """The time of a call in the float runs, over that in the quantized run."""
    lines_identical: float | None = None
    wer: float | None = None
    exit_code: int | None = None
    """These three are of the run in which it alone was swapped, with `one_at_a_time`."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ReplayResult(Result):
    """How a program's printed lines and its time change with quantized models."""

    kind: str = "replay"
    lines_identical: float | None
    """The share of lines that the two runs have in common. None if there was none to compare."""
    wer: float | None
    """The words that were replaced, lost or added, over the words of the float run."""
    speedup: float | None
    """The time in all the models in the float runs, over that in the quantized run."""
    lines: int
    """How many lines the float run printed."""
    lines_varying: int = 0
    """How many of them differ between two float runs, and so count in part or not at all."""
    lines_changed: int
    exit_code: int
    """Of the quantized run. That of a float run is always 0."""
    runs: int
    float_seconds: float
    seconds: float
    models: list[ReplayRow]
    unused: list[str] = field(default_factory=list)
    """The quantized files that stand for none of the program's models."""
    changes: list[ChangedLine] = field(default_factory=list)
    """The first 1,000 changed lines. They have their text only with `show_samples`."""
    _changes_with_text: list[ChangedLine] | None = field(default=None, compare=False)
    """For the terminal and a notebook. The text is the user's data, so no file gets it unasked."""
    _last_words: str = field(default="", compare=False)
    """What the quantized run last wrote to stderr, as a sentence. Likewise for the terminal."""
    _table = "models"

    def to_html(self, path: PathLike | None = None) -> str:
        """A report that needs no network, also written to `path` if one is given."""
        return Result.to_html(replace(self, _changes_with_text=None), path)
