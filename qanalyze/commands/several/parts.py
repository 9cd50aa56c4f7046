"""What the commands on several models share: the options for each part, and the joined result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import onnx
import onnx_ir as ir

from qanalyze.commands.declare import flag_of
from qanalyze.context.trial import MadeModel
from qanalyze.errors import ModelError, OptionError, OutputError, UnknownNameError
from qanalyze.files import PathLike, staging
from qanalyze.graph.names import as_list
from qanalyze.graph.traverse import all_nodes, name_of, values_by_name
from qanalyze.progress import remarking
from qanalyze.results.parts import PartRow
from qanalyze.units import parse_size

WEIGHTS_ONLY = "w8"
"""The scheme of a decoder that makes one token at a time. It is limited by reading its weights,
so quantizing its activations would add error and gain no speed."""
_FOR_ONE_MODEL = ("recipe", "labels", "classes", "decode", "match", "shard", "limit", "metric")
_GLOBS = ("exclude", "float_activations", "widen", "include", "output")
_CHOOSE_A_SCHEME = ("scheme", "plain", "repair", "weight_bits", "activation_bits", "target", "ops")


class RunOne(Protocol):
    """Runs the command on one model."""

    def __call__(
        self, name: str, model: Any, data: Any, options: Mapping[str, Any], **arguments: Any
    ) -> Any: ...


@dataclass(frozen=True)
class Call:
    """One call of a command, as the user made it."""

    command: str
    model: Any
    data: Any
    options: Mapping[str, Any]
    """The keywords that were given, not yet checked."""
    arguments: Mapping[str, Any]
    """The command's other arguments, such as a second model."""
    run_one: RunOne

    def get(self, key: str) -> Any:
        """An option that was given, or else None."""
        return self.options.get(key)

    @property
    def leaves_scheme_open(self) -> bool:
        """Whether it quantizes, and leaves it to us to choose a scheme for each part."""
        quantizes = self.command in ("quantize", "stats", "validate", "sensitivity")
        is_given = any(self.get(key) for key in _CHOOSE_A_SCHEME)
        return quantizes and not is_given and self.arguments.get("other") is None

    def check(self, example: str) -> None:
        """Refuse commands and options that need a single model. The message suggests `example`."""
        fix = f"Name one, as in {example}."
        if self.command in ("inspect", "dump", "split"):
            raise ModelError(f"{self.command} takes one model, and this folder has several. {fix}")
        for key in (key for key in _FOR_ONE_MODEL if self.get(key) is not None):
            raise OptionError(f"{flag_of(key)} is for one model, and there are several. {fix}")
        if len(as_list(self.get("scheme"))) > 1:
            raise OptionError(f"several schemes are compared for one model at a time. {fix}")

    def run(self, part: str, model: Any, data: Any, options: Mapping[str, Any], **more: Any) -> Any:
        """The command's result for one part."""
        with remarking(partial(" ({})".format, Path(part).name)):
            return self.run_one(self.command, model, data, options, **{**self.arguments, **more})


def names_in(model: ir.Model) -> set[str]:
    """The names of all the nodes and tensors, which a glob could select."""
    return {*map(name_of, all_nodes(model.graph)), *values_by_name(model.graph)}


def divided_options(
    options: Mapping[str, Any], names: Mapping[str, set[str]], sizes: Mapping[str, int]
) -> dict[str, dict[str, Any]]:
    """The options of each part: the globs that match in it, and its share of a size."""
    divided = {part: dict(options) for part in sizes}
    for key in (key for key in _GLOBS if options.get(key)):
        for part in sizes:
            divided[part][key] = [g for g in as_list(options[key]) if _matches(g, names[part])]
        for glob in as_list(options[key]):
            if not any(glob in each[key] for each in divided.values()):
                raise UnknownNameError(f"{flag_of(key)} {glob!r} matches nothing in any model.")
    if options.get("max_size") is not None:
        whole = sum(sizes.values())
        most = parse_size(options["max_size"], whole)
        for part, size in sizes.items():
            divided[part]["max_size"] = f"{most * size // whole}B"
    return divided


def has_globs(options: Mapping[str, Any]) -> bool:
    """Whether `divided_options` needs the names in each model."""
    return any(options.get(key) for key in _GLOBS)


def _matches(glob: str, names: set[str]) -> bool:
    return glob in names or any(fnmatchcase(name, glob) for name in names)


def part_row(name: str, size: int, result: Any) -> PartRow:
    """Make a part's row from the command's result for that part."""
    row = PartRow(
        name=name,
        scheme=result.settings.get("scheme"),
        bytes_before=size,
        bytes_after=getattr(result, "bytes_after", None),
    )
    if (verdict := getattr(result, "verdict", None)) is None:
        return row
    return replace(row, grade=verdict.grade, qsnr=verdict.qsnr, speedup=verdict.speedup)


def joined_fields(
    call: Call, title: str, rows: Sequence[PartRow], results: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of a `PartsResult` that follow from its parts alone."""
    used = [row for row in rows if row.skipped is None]
    sizes = [row.bytes_after for row in used if row.bytes_after is not None]
    made = [getattr(result, "_model", None) for result in results.values()]
    gates = [getattr(result, "target_met", None) for result in results.values()]
    missed = (f"{name}: {r.missed}" for name, r in results.items() if getattr(r, "missed", None))
    return {
        "settings": {"model": title, "command": call.command.replace("_", "-")},
        "environment": next((result.environment for result in results.values()), {}),
        "bytes_before": sum(row.bytes_before for row in used),
        "bytes_after": sum(sizes) if len(sizes) == len(used) else None,
        "target_met": None if set(gates) <= {None} else False not in gates,
        "missed": next(missed, None),
        "parts": list(rows),
        "results": dict(results),
        "_model": MadeParts(made) if made and None not in made else None,  # type: ignore[arg-type]
        "_inputs": tuple(file for result in results.values() for file in result._inputs),
    }


@dataclass(frozen=True)
class MadeParts:
    """Several models, which are saved into one folder together or not at all."""

    models: Sequence[MadeModel]

    def to_proto(self) -> onnx.ModelProto:
        raise ModelError("this result holds several models. Take one, as result[NAME].model.")

    def place(self, path: PathLike, inputs: Iterable[PathLike]) -> PathLike:
        if not self.models[0].destination.is_folder(path):
            raise OutputError(f"there are several models, and {path} is one file. Name a folder.")
        read = list(inputs)
        first, *_ = (model.place(path, read) for model in self.models)
        return first

    def check(self, path: PathLike) -> None:
        for model in self.models:
            model.check(path)

    def save(self, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
        with staging(inputs):
            for model in self.models:
                model.save(path)
