"""From the user's quantization flags to a recipe, checked against the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import onnx.defs

from qanalyze.analysis.subject import RunOptions, Subject, check_keywords
from qanalyze.data import DataSource
from qanalyze.errors import FormatError, OptionError, UnknownNameError, listing, suggest
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import as_list, select
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.quant.recipe import (
    DEFAULT_OPS,
    KEEP_FLOAT,
    Recipe,
    RecipeSource,
    fingerprint,
    load_recipe,
)
from qanalyze.quant.schemes import SCHEMES, resized, scheme_named
from qanalyze.records import python_number


class QuantOptions(RunOptions, total=False):
    """The keywords of every function that quantizes."""

    scheme: str | Sequence[str] | None
    weight_bits: int | None
    activation_bits: int | None
    block_size: int | None
    calib: DataSource
    calibrator: str | None
    percentile: float | None
    ops: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    storage: str | None
    recipe: RecipeSource | None


QUANT_KEYS = tuple(
    key for key in QuantOptions.__annotations__ if key not in RunOptions.__annotations__
)


def open_subject(model: ModelSource, data: DataSource, options: Mapping[str, Any]) -> Subject:
    """The float model of a function that takes `QuantOptions`."""
    check_keywords(options, QuantOptions)
    run = cast(RunOptions, {key: item for key, item in options.items() if key not in QUANT_KEYS})
    subject = Subject(model, data, run, calib=options.get("calib"))
    subject.require_float()
    return subject


def choose_recipe(subject: Subject, options: Mapping[str, Any]) -> Recipe:
    """The recipe given, or the default one, as the other flags change it."""
    get = {key: python_number(item) for key, item in options.items()}.get
    recipe = Recipe() if get("recipe") is None else load_recipe(options["recipe"])
    own = fingerprint(subject.loaded.model)
    if recipe.model not in (None, own):
        raise FormatError(
            f"the recipe is for another model: it has the fingerprint {recipe.model!r}, and "
            f'{subject.loaded.name} has {own!r}. Calibrate anew, or delete its "model" key to '
            "apply it even so."
        )
    names = as_list(get("scheme"))
    if len(names) > 1:
        raise OptionError(
            f"only `stats` takes several schemes, but got {listing(names)}. Keep one."
        )
    scheme = scheme_named(names[0]) if names else recipe.default
    scheme = resized(scheme, get("weight_bits"), get("activation_bits"), get("block_size"))
    changes = {
        key: get(key) for key in ("calibrator", "percentile", "storage") if get(key) is not None
    }
    if "percentile" in changes and changes.setdefault("calibrator", "percentile") != "percentile":
        raise OptionError("--percentile is for --calibrator percentile. Leave one of them out.")
    if "calibrator" in changes or get("calib") is not None:
        changes["ranges"] = {}
    if get("ops") is not None:
        changes["ops"] = _operator_types(subject, options["ops"])
    nodes = list(all_nodes(subject.nested.graph))
    known = [name_of(node) for node in nodes]
    select(recipe.node_overrides, known, "the recipe's node override")
    select(recipe.bias_corrections, known, "the recipe's bias correction")
    select(recipe.op_overrides, [n.op_type for n in nodes], "the recipe's override", "operator")
    excluded = dict.fromkeys(select(get("exclude"), known, "--exclude"), KEEP_FLOAT)
    return replace(
        recipe,
        model=own,
        scheme=scheme.name if scheme.name in SCHEMES else scheme,
        node_overrides={**recipe.node_overrides, **excluded},
        **changes,  # type: ignore[arg-type]
    )


def _operator_types(subject: Subject, given: str | Sequence[str]) -> list[str]:
    """A standard operator that this model lacks is no mistake, unless it lacks them all."""
    wanted = [part.strip() for item in as_list(given) for part in item.split(",") if part.strip()]
    known = [*(node.op_type for node in all_nodes(subject.nested.graph)), DEFAULT_OPS]
    absent = [name for name in wanted if name not in known]
    for name in absent:
        if absent == wanted or not onnx.defs.has(name):
            raise UnknownNameError(f"--ops {name!r} matches no node. {suggest(name, known)}")
    if not wanted:
        raise OptionError("--ops is empty. List operator types, as in Conv,Gemm.")
    return wanted


def quant_settings(recipe: Recipe, options: Mapping[str, Any]) -> dict[str, Any]:
    """What a result records about the choices."""
    scheme = recipe.default
    return {
        "scheme": scheme.name,
        "weight_bits": scheme.weights.bits,
        "activation_bits": scheme.activations.bits,
        "block_size": scheme.weights.block_size,
        "calibrator": recipe.calibrator,
        "percentile": recipe.percentile if recipe.calibrator == "percentile" else None,
        "ops": recipe.ops,
        "exclude": as_list(options.get("exclude")),
        "storage": recipe.storage,
        "from_recipe": options.get("recipe") is not None,
    }
