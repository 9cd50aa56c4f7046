"""Applying a fix: as a new result of `stats`, or as a command for a shell."""

import os
import shlex
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qanalyze.commands.common.fix_trials import edited_options
from qanalyze.commands.common.quantizing import Repaired
from qanalyze.commands.declare import command, declared, flag_of
from qanalyze.commands.function_file import NamedFunction
from qanalyze.commands.options import QuantizeOptions
from qanalyze.context.cache import is_one_shot
from qanalyze.context.model import ModelContext
from qanalyze.data.folders import short_name
from qanalyze.folder.hub import is_repository
from qanalyze.folder.opening import is_folder
from qanalyze.results.findings import RecipeEdit

_FILES = ("calib", "recipe", "tokenizer", "labels", "classes")


class StatsAgain:
    """What a finding applies itself with. It keeps no session alive, and is not pickled."""

    def __init__(
        self,
        context: ModelContext,
        options: Mapping[str, Any],
        finished: Mapping[RecipeEdit, Repaired],
    ) -> None:
        """`finished` has the recipe of each edit that was tried."""
        self._finished = finished
        model, data = context.sources
        self._model, self._data = (
            _absolute(model),
            context.data if is_one_shot(data) else _absolute(data),
        )
        self._options = {k: _absolute(v) if k in _FILES else v for k, v in options.items()}
        if is_one_shot(options.get("calib")):
            self._options["calib"] = context.calib
        self._folder, self._cache = Path.cwd(), weakref.ref(context.cache)

    def __call__(self, edit: RecipeEdit) -> Any:
        options = edited_options(self._options | {"shard": None}, edit)
        if edit.calib is not None:
            options["calib"] = self._folder / edit.calib
        context = ModelContext(self._model, self._data, options, self._cache())
        tried = self._finished.get(edit)
        if tried is not None and tried.recipe.model != context.fingerprint:
            tried = None  # the model has changed since the trial
        return command("stats")(context, options, tried)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _absolute(source: Any) -> Any:
    is_path = isinstance(source, str | os.PathLike) and not is_repository(source)
    return Path(source).absolute() if is_path else source


def quantize_command(context: ModelContext, options: Mapping[str, Any]) -> str | None:
    """What writes the model of these options. None if one of them is an object from Python."""
    model, data = context.sources
    words = ["qanalyze", "quantize", model, *(() if data is None else ("--data", data))]
    options = {**options, "stand_in": context.has_samples and not context.has_data}
    for key, option in declared(QuantizeOptions).items():
        value = options.get(key)
        value = value.text if isinstance(value, NamedFunction) else value
        if value is None or value is option.default or key in ("quick", "fail_below"):
            continue
        if option.metavar is None:
            words += [flag_of(key)] if value else []
        elif key in ("mean", "std") and isinstance(value, list | tuple):
            words += [flag_of(key), ",".join(map(str, value))]
        elif isinstance(value, Mapping) and option.repeatable:
            pairs = (
                f"{k}:{v if isinstance(v, str) else list(v)}" if key == "shape" else f"{k}={v}"
                for k, v in value.items()
            )
            words += [word for pair in pairs for word in (flag_of(key), pair)]
        else:
            values = value if option.repeatable and isinstance(value, list | tuple) else [value]
            words += [word for item in values for word in (flag_of(key), item)]
    if not all(isinstance(word, str | int | float | os.PathLike) for word in words):
        return None
    out = f"{Path(str(model)).stem}_quantized.onnx"
    if is_folder(model):
        out = f"{short_name(Path(str(model))).removesuffix('.onnx')}_quantized"
    return shlex.join([*map(str, words), "-o", out])
