"""Findings, their fixes as they were tried, and the samples that suffer most."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from qanalyze.errors import OptionError

Rerun = Callable[[Sequence[str]], Any]
"""Runs `stats` again, with these flags added."""


@dataclass(frozen=True, kw_only=True)
class FixOption:
    """A fix, and the model that it gave."""

    advice: str = ""
    flags: list[str]
    qsnr: float | None
    """The verdict's."""
    bytes_after: int | None
    speedup: float | None = None


@dataclass(frozen=True, kw_only=True)
class CombinedFix(FixOption):
    """The best fixes together."""

    command: str | None = None
    """What writes that model, if the model and the data are files."""
    _rerun: Rerun | None = field(default=None, compare=False, repr=False)

    def apply(self) -> Any:
        """The result of `stats` with these fixes. It has `.model` and `.save(path)`."""
        return _applied(self._rerun, self.flags)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A cause of error, where it was seen, and what to do about it."""

    cause: str
    nodes: list[str]
    evidence: str
    fix: str
    """One option a line, the best first."""
    flags: list[str] = field(default_factory=list)
    """The first option that is flags, as words to add to `stats` or `quantize`."""
    exclude: list[str] = field(default_factory=list)
    """The nodes of the float model to keep in float, if that is the way chosen."""
    tool_exclude: list[str] = field(default_factory=list)
    """In `compare`: the same, under the names that the other tool will see."""
    options: list[FixOption] = field(default_factory=list)
    """The fixes that helped when they were tried, best first."""
    tried: bool = False
    _rerun: Rerun | None = field(default=None, compare=False, repr=False)

    def apply(self, option: int = 0) -> Any:
        """The result of `stats` with one of its fixes. It has `.model` and `.save(path)`.

        After `compare`, that starts from the recipe that repeats the other model.
        """
        known = [tried.flags for tried in self.options] or [self.flags] * bool(self.flags)
        if option not in range(len(known)):
            raise OptionError(f"this finding has no option {option!r} to apply. {self.fix}")
        return _applied(self._rerun, known[option])


def _applied(rerun: Rerun | None, flags: Sequence[str]) -> Any:
    if rerun is None:
        raise OptionError(
            f"a result that was loaded or merged has no model. Run again with {' '.join(flags)}."
        )
    return rerun(flags)


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """A tensor of one sample, in words or as a picture."""

    text: str = ""
    png: str = field(default="", repr=False)
    """In base64."""


@dataclass(frozen=True, kw_only=True)
class WorstSample:
    """One of the verdict's samples, with what both models make of it."""

    index: int
    file: str | None = None
    qsnr: float
    input: Exhibit | None = None
    reference: Exhibit | None = None
    quantized: Exhibit | None = None
    """These three show the user's data, so they are kept only under `--show-samples`."""
