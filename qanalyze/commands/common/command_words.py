"""A call in Python, as the arguments that make the same call in a shell."""

import os
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from qanalyze.commands.declare import Option, declared, flag_of
from qanalyze.commands.function_file import NamedFunction
from qanalyze.commands.options import QuantizeOptions, StatsOptions, TuneOptions
from qanalyze.data.folders import short_name
from qanalyze.folder.hub import is_repository
from qanalyze.folder.opening import is_folder

_OPTIONS: dict[str, type] = {
    "quantize": QuantizeOptions,
    "stats": StatsOptions,
    "tune": TuneOptions,
}
_LEFT_OUT = ("quick", "fail_below", "shard")
"""These say how one run is judged, and do not change the model."""


def arguments(
    command: str, sources: tuple[Any, Any], options: Mapping[str, Any]
) -> list[str] | None:
    """The subcommand and its arguments, without `-o`. None if one is an object from Python.

    `sources` are the model and the data, as the user gave them.
    """
    model, data = map(_unlike_a_flag, sources)
    words = [command, model, *(() if data is None else ("--data", data))]
    for key, option in declared(_OPTIONS[command]).items():
        value = options.get(key)
        value = value.text if isinstance(value, NamedFunction) else value
        if not (value is None or value is option.default or key in _LEFT_OUT):
            words += _flag_words(key, option, value)
    if not all(isinstance(word, str | int | float | os.PathLike) for word in words):
        return None
    return list(map(str, words))


def _unlike_a_flag(source: Any) -> Any:
    if isinstance(source, str | os.PathLike) and os.fspath(source).startswith("-"):
        return os.path.join(os.curdir, source)
    return source


def _flag_words(key: str, option: Option, value: Any) -> Iterator[Any]:
    if key == "local":  # it is on unless a flag turns it off
        yield from () if value else ["--no-local"]
        return
    if option.metavar is None:
        yield from [flag_of(key)] if value else ()
        return
    if key in ("mean", "std") and isinstance(value, list | tuple):
        values = [",".join(map(str, value))]
    elif key == "shape" and isinstance(value, Mapping):
        values = [f"{k}:{v if isinstance(v, str) else list(v)}" for k, v in value.items()]
    elif option.repeatable and isinstance(value, Mapping):
        values = [f"{k}={v}" for k, v in value.items()]
    elif option.repeatable and isinstance(value, list | tuple):
        values = list(value)
    else:
        values = [value]
    for item in values:
        yield from (flag_of(key), item)


def free_output(model: Any) -> str:
    """A name for `-o` that no file in the working folder has, so that pasting it loses nothing."""
    if not isinstance(model, str | os.PathLike):
        return "quantized.onnx"
    stem, suffix = Path(model).stem, ".onnx"
    if is_folder(model) or (is_repository(model) and not str(model).endswith(".onnx")):
        stem, suffix = short_name(Path(model)).removesuffix(".onnx"), ""
    names = (f"{stem}_quantized{f'_{number}' if number > 1 else ''}{suffix}" for number in count(1))
    return str(_unlike_a_flag(next(name for name in names if not os.path.lexists(name))))
