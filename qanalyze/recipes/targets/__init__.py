"""Targets: what a runtime or a chip accepts, as records. No other code tests a target's name."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from qanalyze.errors import FormatError, OptionError, listing
from qanalyze.files import PathLike
from qanalyze.recipes.targets.cpu import CPU
from qanalyze.recipes.targets.full_int8 import FULL_INT8
from qanalyze.recipes.targets.openvino import EARLIER_OPENVINO, OPENVINO
from qanalyze.recipes.targets.qnn import EARLIER_QNN, QNN
from qanalyze.recipes.targets.record import Storage, Target
from qanalyze.recipes.targets.tensorrt import EARLIER_TENSORRT, TENSORRT
from qanalyze.records import from_plain, read_json, to_plain

__all__ = ["CPU", "TARGETS", "Storage", "Target", "TargetSource", "load_target", "stored_target"]

TARGETS = {target.name: target for target in (CPU, OPENVINO, QNN, TENSORRT, FULL_INT8)}
_EARLIER = {target.name: target for target in (EARLIER_OPENVINO, EARLIER_QNN, EARLIER_TENSORRT)}
"""The records for recipes of editions 1 and 2, which must still give the models that they gave."""
TargetSource = Target | Mapping[str, Any] | PathLike


def load_target(source: TargetSource | None, edition: int | None = None) -> Target:
    """Load a target from its name, a JSON file or a mapping. The key `like` names a base target.

    `edition` is that of the recipe for which the target is loaded.
    """
    known = TARGETS | _EARLIER if edition in (1, 2) else TARGETS
    if source is None or isinstance(source, Target):
        return source or CPU
    if isinstance(source, str) and source in TARGETS:
        return known[source]
    data, where = source, "the target"
    if isinstance(source, str | os.PathLike):
        if not (Path(source).suffix or Path(source).is_file()):
            raise OptionError(
                f"there is no target {os.fspath(source)!r}. Choose from {listing(TARGETS)}, or "
                "give a .json file. For TFLite, LiteRT and CMSIS-NN, choose 'full-int8'."
            )
        data, where = read_json(source, "target"), f"the target {source}"
        if isinstance(data, Mapping) and isinstance(data.get("target"), Mapping):
            data = data["target"]  # a recipe holds the whole record of a user's own target
    if not isinstance(data, Mapping) or "name" not in data:
        raise FormatError(f'{where} is not a JSON object with a "name".')
    like = data.get("like")
    if like is not None and not (isinstance(like, str) and like in TARGETS):
        raise FormatError(f'{where}: "like" is {like!r:.40}. Choose from {listing(TARGETS)}.')
    given = {key: to_plain(value) for key, value in data.items() if key != "like"}
    base = to_plain(replace(known[like], advisory=[])) if like else {}
    if base.get("runtime") == "litert":  # many chips have its number formats, but not its kernels
        base["runtime"] = "none"
    return from_plain(Target, base | given, where)


def stored_target(target: Target) -> Target | str:
    """The form in which a target is saved: a built-in one's name, or else the whole record."""
    is_ours = target in (TARGETS.get(target.name), _EARLIER.get(target.name))
    return target.name if is_ours else target
