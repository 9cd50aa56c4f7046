"""Findings, and their fixes as they were tried."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from qanalyze.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class RecipeEdit:
    """What a fix changes. Each field means what the keyword of that name means to `stats`.

    A single value replaces the one that the user gave, and a tuple is added to the user's list.
    An edit that changes nothing is false.
    """

    scheme: str | None = None
    weight_bits: int | None = None
    activation_bits: int | None = None
    storage: str | None = None
    calibrator: str | None = None
    percentile: float | None = None
    calib: str | None = None
    rounding: str | None = None
    repair: tuple[str, ...] = ()
    acc_bits: int | None = None
    """The one change that is to the hardware, and not to the model."""
    float_activations: tuple[str, ...] = ()
    widen: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    """These three are glob patterns for the nodes that get an override."""

    def __bool__(self) -> bool:
        return bool(self._changes)

    def __or__(self, other: Self) -> Self:
        """Both edits together. Where both set a single value, `other` wins."""
        return replace(self, **other.applied_to(self._changes))

    @property
    def is_for_nodes(self) -> bool:
        """Whether it overrides some nodes, and changes nothing else."""
        return bool(self) and not replace(self, float_activations=(), widen=(), exclude=())

    @property
    def flags(self) -> list[str]:
        """The edit as words for the command line."""
        words = []
        for key, value in self._changes.items():
            for item in value if isinstance(value, tuple) else [value]:
                text = f"{item:g}" if isinstance(item, float) else str(item)
                words += [f"--{key.replace('_', '-')}", text]
        return words

    def applied_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A command's keywords with these changes."""
        edited = dict(options)
        for key, value in self._changes.items():
            if isinstance(value, tuple):
                given = options.get(key) or ()
                given = [given] if isinstance(given, str) else given
                value = tuple(dict.fromkeys([*given, *value]))
            edited[key] = value
        return edited

    @property
    def _changes(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value not in (None, ())}


NO_EDIT = RecipeEdit()
Rerun = Callable[[RecipeEdit], Any]
"""Gives the result of `stats` for the model with this edit."""


@dataclass(frozen=True, kw_only=True)
class FixOption:
    """A fix, and the model that it gave."""

    advice: str = ""
    flags: list[str]
    qsnr: float | None
    """The verdict's."""
    bytes_after: int | None
    speedup: float | None = None
    _edit: RecipeEdit = field(default=NO_EDIT, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class CombinedFix(FixOption):
    """The best fixes together."""

    command: str | None = None
    """What writes that model, if the model and the data are files."""
    _rerun: Rerun | None = field(default=None, compare=False, repr=False)

    def apply(self) -> Any:
        """The result of `stats` with these fixes. It has `.model` and `.save(path)`."""
        return _applied(self._rerun, self)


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
    _edit: RecipeEdit = field(default=NO_EDIT, compare=False, repr=False)
    _rerun: Rerun | None = field(default=None, compare=False, repr=False)

    def apply(self, option: int = 0) -> Any:
        """The result of `stats` with one of its fixes. It has `.model` and `.save(path)`.

        After `compare`, that starts from the recipe that repeats the other model.
        """
        fixes: Sequence[FixOption | Finding] = self.options or ([self] if self.flags else [])
        if option not in range(len(fixes)):
            raise OptionError(f"this finding has no option {option!r} to apply. {self.fix}")
        return _applied(self._rerun, fixes[option])


def _applied(rerun: Rerun | None, fix: FixOption | Finding) -> Any:
    if rerun is None:
        flags = " ".join(fix.flags)
        raise OptionError(
            f"a result that was loaded or merged has no model. Run again with {flags}."
        )
    return rerun(fix._edit)
