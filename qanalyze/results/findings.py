"""Findings, and their fixes as they were tried."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from qanalyze.errors import OptionError
from qanalyze.results.verdict import Verdict
from qanalyze.shell import command_line


@dataclass(frozen=True, kw_only=True)
class RecipeEdit:
    """What a fix changes. Each field means what the keyword of that name means to `stats`.

    A single value replaces the one that the user gave, and a tuple is added to the user's list.
    An edit that changes nothing is false.
    """

    without: tuple[str, ...] = ()
    """The keywords that are taken out of the user's call, before the other changes are made."""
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
        return bool(self._changes or self.without)

    def __or__(self, other: Self) -> Self:
        """Both edits together. Where both set a single value, `other` wins."""
        without = tuple(dict.fromkeys([*self.without, *other.without]))
        return type(self)(without=without, **other.applied_to(self._changes))

    @property
    def is_for_nodes(self) -> bool:
        """Whether it overrides some nodes, and changes nothing else."""
        return bool(self) and not replace(self, float_activations=(), widen=(), exclude=())

    @property
    def flags(self) -> list[str]:
        """The words that the edit adds to a command line."""
        words = []
        for key, value in self._changes.items():
            for item in value if isinstance(value, tuple) else [value]:
                text = f"{item:g}" if isinstance(item, float) else str(item)
                words += [f"--{key.replace('_', '-')}", text]
        return words

    def applied_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A command's keywords with these changes."""
        edited = {key: value for key, value in options.items() if key not in self.without}
        for key, value in self._changes.items():
            if isinstance(value, tuple):
                given = edited.get(key) or ()
                given = [given] if isinstance(given, str) else given
                value = tuple(dict.fromkeys([*given, *value]))
            edited[key] = value
        return edited

    @property
    def _changes(self) -> dict[str, Any]:
        fields = vars(self).items()
        return {key: value for key, value in fields if key != "without" and value not in (None, ())}


NO_EDIT = RecipeEdit()
Rerun = Callable[[RecipeEdit], Any]
"""Gives the result of `stats` for the model with this edit."""


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """One piece of advice as it is shown: its words, and what to type."""

    text: str
    """A sentence without its full stop."""
    flags: list[str] = field(default_factory=list)
    """What it adds to the user's command."""
    args: list[str] | None = None
    """The whole command after `qanalyze`, if the model and the data are files."""
    _edit: RecipeEdit = field(default=NO_EDIT, compare=False, repr=False)

    @property
    def typed(self) -> list[str]:
        """The whole command if there is one, and else the flags."""
        return self.flags if self.args is None else ["qanalyze", *self.args]

    @property
    def sentence(self) -> str:
        """The text with a full stop, unless it ends in code that is to be copied."""
        return self.text if "=" in self.text or self.text.endswith(".") else f"{self.text}."


@dataclass(frozen=True, kw_only=True)
class FixOption:
    """A fix, and the model that it gave."""

    advice: str = ""
    flags: list[str]
    """What it adds to the user's command. An alternative may also take flags out: see `args`."""
    args: list[str] | None = None
    """The arguments of `qanalyze` that make this model, from the subcommand on and without `-o`.
    None if the model or the data is an object from Python."""
    qsnr: float | None
    """The verdict's."""
    bytes_after: int | None
    speedup: float | None = None
    verdict: Verdict | None = field(default=None, repr=False)
    _edit: RecipeEdit = field(default=NO_EDIT, compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class CombinedFix(FixOption):
    """A way to a better model: a whole alternative, or the best fixes for nodes together."""

    command: str | None = None
    """`args` with a free name for `-o`, as one line for a shell."""
    _rerun: Rerun | None = field(default=None, compare=False, repr=False)

    def apply(self) -> Any:
        """The result of `stats` for this model. It has `.model` and `.save(path)`."""
        return _applied(self._rerun, self)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A cause of error, where it was seen, and what to do about it."""

    cause: str
    nodes: list[str]
    evidence: str
    fix: str
    """One option a line, the best first."""
    suggestions: list[Suggestion] = field(default_factory=list)
    """The same lines, each with its whole command."""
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
        command = fix.command if isinstance(fix, CombinedFix) else None
        how = f"`{command}`" if command else f"again with {command_line(fix.flags)}"
        raise OptionError(f"a result that was loaded or merged has no model. Run {how}.")
    return rerun(fix._edit)
