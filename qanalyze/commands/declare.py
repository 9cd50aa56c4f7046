"""Declaring an option once, for Python's signature, its help, and the command line.

A command's options are a TypedDict whose keys are `Annotated[type, Option(...)]`. Nothing here may
import numpy or onnx, as `--help` reads it.
"""

import gc
import inspect
import textwrap
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar, cast

from qanalyze.errors import OptionError, suggest
from qanalyze.installation import check_onnxruntime

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    """One keyword, and the flag of the same name."""

    help: str
    metavar: str | None = None
    """What the flag takes. Without one it is a switch."""
    parse: type = str
    """The type of the flag's value."""
    default: Any = None
    repeatable: bool = False
    check: Callable[[str, Any], Any] | None = None
    """Takes the flag and a value that is not None. Gives the value to use, or raises."""
    section: str = "Options"
    """Its heading in `--help`."""
    python_only: bool = False


def declared(kind: type) -> dict[str, Option]:
    """The declaration of each of a command's options."""
    return {name: typing.get_args(hint)[1] for name, hint in kind.__annotations__.items()}


def flag_of(name: str) -> str:
    """The flag of a keyword."""
    return f"--{name.replace('_', '-')}"


def resolve(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option's checked value, or its default. An unknown keyword is refused."""
    options = declared(kind)
    for name in given.keys() - options.keys():
        raise OptionError(f"there is no option {name!r}. {suggest(name, options)}")
    values = {}
    for name, option in options.items():
        value = given.get(name)
        if type(value).__module__ == "numpy" and not hasattr(value, "__len__"):
            value = cast(Any, value).item()
        if value is not None and option.check is not None:
            value = option.check(flag_of(name), value)
        values[name] = option.default if value is None else value
    return values


def with_keywords(kind: type) -> Callable[[F], F]:
    """Spell a function's `**options` out in its signature and its docstring."""

    def decorate(function: F) -> F:
        signature, options = inspect.signature(function), declared(kind)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            for name, option in options.items()
        ]
        entries = (
            textwrap.fill(
                f"{name}: {option.help}", 88, initial_indent=" " * 4, subsequent_indent=" " * 8
            )
            for name, option in options.items()
        )
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *keywords])
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *entries])
        return function

    return decorate


def command(name: str) -> Callable[..., Any]:
    """A command's function. Its module, and with that numpy and onnx, is imported on first use."""
    check_onnxruntime()
    collecting = gc.isenabled()
    gc.disable()  # imports make no garbage, and looking for it takes a sixth of their time
    try:
        return cast(Callable[..., Any], import_module(f"qanalyze.commands.{name}").run)
    finally:
        if collecting:
            gc.enable()
