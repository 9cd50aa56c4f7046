"""Turning declared options into click's flags. Defaults are left to the Python functions."""

import gc
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from qanalyze.commands import declare
from qanalyze.commands.declare import Option, declared, flag_of
from qanalyze.errors import ModelError, listing

OWN_PROCESS = "own process"
"""Click's `obj` where the command is all that the process does."""
_LAST_SECTIONS = ("Quantization", "Data and runtime", "Output")
_DATA = Option(
    "Samples: arrays, a table, text, images or sound. Default: generated.",
    "PATH",
    section="Data and runtime",
)


class _Number(click.types.FloatParamType):
    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


class _Flag(click.Option):
    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


class SectionedCommand(click.Command):
    """A command whose help lists its own flags first, and the shared ones under headings."""

    def invoke(self, ctx: click.Context) -> Any:
        for name in (item.name for item in self.params if isinstance(item, click.Argument)):
            if name in ("model", "file") and ctx.params[name] is None:
                ctx.params[name] = _only_model()
        if ctx.obj is OWN_PROCESS and "data" in ctx.params:  # a command that runs a model
            # The libraries' objects never die, and would be most of each garbage collection.
            declare.command(str(self.name).replace("-", "_"))
            gc.freeze()
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) and isinstance(parameter, click.Option):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sorted(sections.items(), key=_section_order):
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


def _section_order(section: tuple[str, Any]) -> int:
    return 1 + _LAST_SECTIONS.index(section[0]) if section[0] in _LAST_SECTIONS else 0


def command(*parameters: click.Parameter) -> Callable[[Callable[..., None]], click.Command]:
    """Make a function a subcommand. A MODEL or FILE left out is the current folder's one model."""
    return click.command(cls=SectionedCommand, params=list(parameters))


def flag(name: str, option: Option, *short: str, required: bool = False) -> click.Option:
    """The flag of one option."""
    value: dict[str, Any] = {"is_flag": True}
    if option.metavar is not None:
        kind = _Number() if option.parse is float else option.parse
        value = {"metavar": option.metavar, "type": kind, "multiple": option.repeatable}
    names = [*short, flag_of(name)]
    return _Flag(names, section=option.section, help=option.help, required=required, **value)


def flags(*kinds: type) -> list[click.Option]:
    """The flags of these TypedDicts, with `--data` where a model runs."""
    options = {name: option for kind in kinds for name, option in declared(kind).items()}
    options = {"data": _DATA} | options if "samples" in options else options
    return [flag(name, option) for name, option in options.items() if not option.python_only]


def out_flag(text: str, metavar: str = "FILE", *, required: bool = True) -> click.Option:
    """The flag `-o`."""
    return flag("out", Option(text, metavar), "-o", required=required)


MODEL = click.Argument(["model"], required=False)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave, as keywords. A repeatable flag gives a list."""
    return {
        key: list(item) if isinstance(item, tuple) else item
        for key, item in flags.items()
        if item is not None and item is not False and item != ()
    }


def _only_model() -> str:
    """The one model in the current folder."""
    found = sorted(f.name for f in Path().iterdir() if f.suffix.lower() == ".onnx" and f.is_file())
    if len(found) != 1:
        held = f"{len(found)}: {listing(found, 20)}" if found else "no .onnx file"
        raise ModelError(f"no model was named, and this folder holds {held}. Name the model.")
    return found[0]
