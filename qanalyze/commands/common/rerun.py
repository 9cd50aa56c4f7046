"""Applying a fix, as a new result of `stats`."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qanalyze.commands.common.fix_trials import edited_options
from qanalyze.commands.common.quantizing import Repaired
from qanalyze.commands.declare import command
from qanalyze.context.cache import is_one_shot
from qanalyze.context.model import ModelContext
from qanalyze.folder.hub import is_repository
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
