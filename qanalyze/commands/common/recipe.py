"""From the user's quantization flags to a recipe, checked against the model."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx.defs
import onnx_ir as ir

from qanalyze.commands.common.target import in_blocks, is_open, require_overrides
from qanalyze.commands.declare import flag_of
from qanalyze.commands.options import is_default, quant_keys_in
from qanalyze.context.model import ModelContext
from qanalyze.errors import (
    FormatError,
    OptionError,
    QAnalyzeError,
    UnknownNameError,
    listing,
    suggest,
)
from qanalyze.files import PathLike
from qanalyze.graph.fingerprint import fingerprint
from qanalyze.graph.load import load_model
from qanalyze.graph.names import as_list, comma_separated, select
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.quant.adjust import apply_adjustments
from qanalyze.quant.placement import has_weight
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import DEFAULT_OPS, KEEP_FLOAT, Override, Recipe, load_recipe
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES, Scheme, resized, scheme_named
from qanalyze.recipes.targets import Target, stored_target
from qanalyze.recipes.targets.record import words
from qanalyze.records import to_plain
from qanalyze.rewrite.replacement import PART_OF

_EARLIER_TARGET_KEYS = words(
    """name runtime placement storage activations weights weights_only symmetric_activations
    symmetric_weights narrow_weights pow2_scales channel_activations per_channel block_sizes bias
    least_range pairs shared_grid fixed_grids narrow_operands operators only_qdq native_weights
    static_shapes fallback speed"""
)
"""The keys of a target's record, in order, in a recipe of the second edition."""


def sealed(recipe: Recipe, quantized: ir.Model) -> Recipe:
    """`recipe` with the checksum that ties it to the model that it made."""
    digest = hashlib.sha256(fingerprint(quantized).encode())
    plain = to_plain(replace(recipe, checksum=None))
    # Older recipes lack some keys, and must keep their checksums.
    if recipe.edition < 3 and isinstance(recipe.target, Target):
        plain["target"] = {key: plain["target"][key] for key in _EARLIER_TARGET_KEYS}
    if recipe.edition == 1:
        for key in ("edition", "rewrites", "read_ranges"):
            del plain[key]
        for key in ("speed", "pow2_scales") if isinstance(recipe.target, Target) else ():
            del plain["target"][key]
    for part in json.JSONEncoder().iterencode(plain):
        digest.update(part.encode())
    return replace(recipe, checksum=digest.hexdigest()[:16])


def is_recipe_of(recipe: PathLike, model: PathLike) -> bool:
    """Whether a file is the recipe that was written for this quantized model, unedited."""
    with suppress(QAnalyzeError):
        found = load_recipe(recipe)
        return found.checksum == sealed(found, load_model(model).model).checksum
    return False


def refuse_quant_options(options: Mapping[str, Any]) -> None:
    """For a command that was given a second model."""
    if flags := list(map(flag_of, quant_keys_in(options))):
        raise OptionError(
            f"{' and '.join(flags)} would quantize the float model, but a second model was given. "
            "Leave out one or the other."
        )


def choose_recipe(
    context: ModelContext, options: Mapping[str, Any], *, fused: bool = True
) -> Recipe:
    """The recipe given, or the default one, as the other flags change it.

    Without `fused`, the default one has the plain placement.
    """
    get = options.get
    recipe, target = context.recipe or Recipe(), context.target
    if recipe.model not in (None, context.fingerprint):
        raise FormatError(
            f"the recipe is for another model: it has the fingerprint {recipe.model!r}, and "
            f"{context.loaded.name} has {context.fingerprint!r}. Calibrate anew, or delete "
            'its "model" key to apply it even so.'
        )
    names = as_list(get("scheme"))
    if len(names) > 1:
        raise OptionError(
            f"only `stats` takes several schemes, but got {listing(names)}. Keep one."
        )
    scheme = scheme_named(names[0]) if names else recipe.default
    if scheme.name == DEFAULT_SCHEME or (
        scheme.name == "w4" and target.runs(in_blocks(scheme, target))
    ):
        scheme = target.nearest(in_blocks(scheme, target))
    scheme = resized(scheme, get("weight_bits"), get("activation_bits"), get("block_size"))
    scheme = target.with_its_scales(scheme)
    changes = {
        key: get(key) for key in ("calibrator", "percentile", "storage") if get(key) is not None
    }
    activations = scheme.activations
    narrow = activations.type == "int" and activations.bits <= 8 and not activations.pow2
    has_kernels = scheme.weights.type == "int" and (narrow or activations == FLOAT)
    if not is_open(target):
        target.require(scheme)
        require_overrides(recipe, scheme, target, get("exclude"))
        changes = {"placement": target.placement, "storage": target.storage} | changes
    elif fused and has_kernels and is_default(options):
        changes = {"placement": target.placement, "storage": target.storage} | changes
    if is_default(options):
        is_native = changes.get("storage") == "mixed" and changes.get("placement") == "fused"
        changes |= {"native": is_native and target.native_weights}
        changes |= {"subgraphs": target.placement != "everything"}
    if get("rounding") == "nearest":
        changes["weight_scales"] = {
            n: replace(s, rounding="") for n, s in recipe.weight_scales.items()
        }
    if "percentile" in changes and changes.setdefault("calibrator", "percentile") != "percentile":
        raise OptionError("--percentile is for --calibrator percentile. Leave one of them out.")
    is_redone = get("calib") is not None or (get("stand_in") and recipe.random_ranges)
    if "calibrator" in changes or is_redone:
        changes |= {"ranges": {}, "zero_inputs": [], "random_ranges": False, "unreached": None}
        changes |= {"read_ranges": {}}
        changes |= {} if recipe.adjustments or recipe.bias_corrections else {"seen": ""}
    if get("ops") is not None:
        changes["ops"] = _operator_types(context, options["ops"])
    adjusted = [kept for kept in recipe.adjustments if kept.kind == "gate"]  # they add nodes
    nodes = list(all_nodes(apply_adjustments(context.nested, adjusted).model.graph))
    known = [name_of(node) for node in nodes]
    select(recipe.node_overrides, known, "the recipe's node override")
    select(recipe.bias_corrections, known, "the recipe's bias correction")
    select(recipe.op_overrides, [n.op_type for n in nodes], "the recipe's override", "operator")
    excluded = exceptions(context, options, scheme)
    if not is_open(target):
        require_overrides(replace(recipe, node_overrides=excluded), scheme, target, None)
    return replace(
        recipe,
        model=context.fingerprint,
        checksum=None,
        target=stored_target(target),
        shapes=context.shapes,
        edition=context.edition,
        rewrites=context.rewrites,
        scheme=scheme.name if scheme.name in SCHEMES else scheme,
        node_overrides={**recipe.node_overrides, **excluded},
        **changes,  # type: ignore[arg-type]
    )


def exceptions(
    context: ModelContext, options: Mapping[str, Any], scheme: Scheme
) -> dict[str, Override]:
    """The overrides that the flags ask for. Where they name one node, the widest wins."""
    known = list(map(name_of, all_nodes(context.nested.graph)))
    weighted = filter(has_weight, all_nodes(context.nested.graph)) if context.rewrites else ()
    wholes = {name_of(node): node.meta.get(PART_OF) for node in weighted}
    wanted = {"widen": _wider(scheme), "float_activations": Override(activations=FLOAT)}
    found: dict[str, Override] = {}
    for key, override in (wanted | {"exclude": KEEP_FLOAT}).items():
        named = select(options.get(key), known, flag_of(key))
        for name in (*named, *(part for part, whole in wholes.items() if whole in named)):
            if override is None:
                raise OptionError(f"--widen is for integers of 8 bits or fewer, not {scheme.name}.")
            earlier = found.get(name, Override()).weights if key != "exclude" else None
            found[name] = replace(override, weights=override.weights or earlier)
    return found


def _wider(scheme: Scheme) -> Override | None:
    weights, activations = scheme.weights, scheme.activations
    if weights.type == "int" and weights.bits < 8:
        per = "channel" if weights.per == "block" else weights.per
        return Override(weights=replace(weights, bits=8, per=per, block_size=None))
    if activations.is_static_int and activations.bits < 16:
        return Override(activations=replace(activations, bits=16))
    is_narrow = weights.type == "int" and weights.bits < 16
    return Override(weights=replace(weights, bits=16)) if is_narrow else None


def _operator_types(context: ModelContext, given: str | Sequence[str]) -> list[str]:
    """A standard operator that this model lacks is no mistake, unless it lacks them all."""
    wanted = list(filter(None, comma_separated(given)))
    known = [*(node.op_type for node in all_nodes(context.nested.graph)), DEFAULT_OPS]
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
        "target": recipe.target,
        "scheme": scheme.name,
        "weight_bits": scheme.weights.bits,
        "activation_bits": scheme.activations.bits,
        "block_size": scheme.weights.block_size,
        "calibrator": recipe.calibrator,
        "percentile": recipe.percentile if recipe.calibrator == "percentile" else None,
        "ops": recipe.ops,
        "exclude": as_list(options.get("exclude")),
        **{
            key: as_list(options[key]) for key in ("float_activations", "widen") if options.get(key)
        },
        "storage": recipe.storage,
        "plain": not is_default(options),
        "rounding": options.get("rounding"),
        "repair": as_list(options.get("repair")),
        "from_recipe": options.get("recipe") is not None,
    }
