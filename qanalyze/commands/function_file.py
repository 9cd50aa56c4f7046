"""`FILE.py:FUNCTION`, as `--metric` and `--decode` take it."""

import runpy
from functools import partial
from pathlib import Path
from typing import Any

from qanalyze.errors import OptionError, suggest


class NamedFunction(partial[Any]):
    """A function that remembers how it was named, so that a command can be written down again."""

    text: str


def load_function(flag: str, value: Any) -> Any:
    """The function that `value` names in a file, which is run. Any other value is kept."""
    file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not file.endswith(".py"):
        if isinstance(value, str) and value.endswith(".py"):
            raise OptionError(f"{flag} {value} names no function. Give {value}:FUNCTION.")
        return value
    if not Path(file).is_file():
        raise OptionError(f"{flag}: {file} does not exist. Check the path.")
    try:
        functions = {key: item for key, item in runpy.run_path(file).items() if callable(item)}
    except Exception as error:
        raise OptionError(f"{flag}: running {file} fails: {error!r}.") from error
    if name not in functions:
        raise OptionError(f"{flag}: {file} has no function {name!r}. {suggest(name, functions)}")
    function = NamedFunction(functions[name])
    function.text = value
    return function


def load_decoder(flag: str, value: Any) -> Any:
    """`load_function`, where nothing but a function will do."""
    if not callable(function := load_function(flag, value)):
        raise OptionError(f"{flag} is {value!r}. Name a function, as in decode.py:boxes.")
    return function
