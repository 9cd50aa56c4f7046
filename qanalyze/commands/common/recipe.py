"""From the user's quantization flags to a recipe, checked against the model."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import onnx.defs
import onnx_ir as ir

from qanalyze.commands.common.target import check_target, in_blocks, is_open, require_overrides
from qanalyze.commands.declare import flag_of
from qanalyze.commands.options import quant_keys_in
from qanalyze.context.cache import snapshot
from qanalyze.context.model import ModelContext
from qanalyze.errors import (
    FormatError,
    OptionError,
    QAnalyzeError,
    UnknownNameError,
    listing,
    suggest,
)
from qanalyze.evaluate.evaluator import decision_of
from qanalyze.evaluate.objectives import default_evaluator, search_evaluator
from qanalyze.files import PathLike
from qanalyze.graph.fingerprint import fingerprint
from qanalyze.graph.load import load_model
from qanalyze.graph.names import as_list, select
from qanalyze.graph.traverse import all_nodes, name_of
from qanalyze.memory import release_memory
from qanalyze.quant.protect import protected
from qanalyze.quant.simulate import Simulation, Simulator
from qanalyze.recipes.formats import FLOAT
from qanalyze.recipes.recipe import DEFAULT_OPS, KEEP_FLOAT, Override, Recipe, load_recipe
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES, Scheme, resized, scheme_named
from qanalyze.recipes.targets import stored_target
from qanalyze.records import to_plain

if TYPE_CHECKING:
    from qanalyze.algorithms.default import Steps


def repaired_recipe(context: ModelContext, options: Mapping[str, Any]) -> tuple[Recipe, list[str]]:
    """The recipe that the options choose for a float model, with its repairs, and notes on them."""
    context.require_float()
    recipe = choose_recipe(context, options)
    check_target(context)
    notes: list[str] = []
    if names := _comma_separated(options.get("repair")):
        from qanalyze.algorithms.pipeline import REPAIRS, apply_repairs

        for name in set(names) - REPAIRS.keys():
            raise OptionError(f"there is no repair {name!r}. Choose from {listing(REPAIRS)}.")
        if not context.has_data:
            raise OptionError("--repair measures what helps, so it needs samples. Pass --data.")
        evaluator = search_evaluator(context)
        recipe, notes = apply_repairs(evaluator, replace(recipe, branches=None), names)
    if _widens(context, recipe, options) and context.language is not None:
        recipe = with_wide_head(context, recipe, options)
        notes.append("The head has 8 bits, as 4 cost much perplexity. --weight-bits 4 gives it 4.")
    if is_default(options) and not context.has_data and _needs_no_data(recipe):
        recipe, more = protected(context.nested, recipe)
        notes += more
    if (steps := default_steps(context, recipe, options)) is None:
        return recipe, notes
    from qanalyze.algorithms.default import make_default

    # Whatever is excluded, the rest stays as it is, so that `sensitivity` can foretell the gain.
    excluded, start = exceptions(context, options, recipe.default), recipe
    if is_default(options):
        start = with_wide_head(context, replace(recipe, node_overrides={}), options)

    def make() -> tuple[Recipe, list[str]]:
        made = make_default(default_evaluator(context), start, context.fit, steps)
        return made.recipe, made.notes

    source = context.reference, context.fit, context.padding
    made, more = context.cache.recent("default", source, (snapshot(start), steps), make)
    made = snapshot(made)
    if context.is_sizeable:
        release_memory()
    excluded = {
        n: o
        for n, o in excluded.items()
        if o.activations is None or o.activations == FLOAT or n not in made.node_overrides
    }
    return replace(made, node_overrides=made.node_overrides | excluded), [*notes, *more]


def is_default(options: Mapping[str, Any]) -> bool:
    """Whether the options leave it to us to make the best model."""
    return not options.get("plain") and options.get("recipe") is None and not options.get("repair")


def _needs_no_data(recipe: Recipe) -> bool:
    """Whether the recipe changes weights, and gives a model that can be written without samples."""
    return recipe.default.weights != FLOAT and not recipe.default.activations.needs_range


def default_steps(
    context: ModelContext, recipe: Recipe, options: Mapping[str, Any]
) -> "Steps | None":
    """The steps of the default pipeline that the options ask for. None if there are none."""
    rounding, scheme = options.get("rounding"), recipe.default
    if rounding not in (None, "nearest", "gptq"):
        raise OptionError(f"--rounding is {rounding!r}. Choose nearest or gptq.")
    if rounding == "gptq" and not context.has_data:
        raise OptionError(
            "--rounding gptq learns from the inputs, so it needs samples. Pass --data."
        )
    if rounding == "gptq" and scheme.weights.type != "int":
        raise OptionError(
            f"--rounding gptq is for integer weights, not {scheme.name}. Leave it out."
        )
    repairs = is_default(options) and scheme.weights.type == "int" and context.has_data
    if not (repairs or rounding == "gptq") or not decision_of(context).tensors:
        return None
    from qanalyze.algorithms.default import Steps

    clipping = repairs and options.get("calibrator") is None and options.get("percentile") is None
    usual = scheme == context.target.nearest(SCHEMES[DEFAULT_SCHEME]) and options.get("ops") is None
    fallback = clipping and usual and context.target.fallback is not None
    widening = repairs and _widens(context, recipe, options)
    return Steps(repairs, clipping, fallback, rounding, widening)


def _widens(context: ModelContext, recipe: Recipe, options: Mapping[str, Any]) -> bool:
    """Whether some weights may get more bits than their scheme has."""
    scheme, is_free = recipe.default, is_default(options) and options.get("weight_bits") is None
    is_narrow = scheme.activations == FLOAT and scheme.weights.bits <= 4
    return is_free and is_narrow and context.target.runs(SCHEMES["w8"])


def with_wide_head(context: ModelContext, recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    """`recipe` with 8 bits for the head of a 4-bit language model."""
    if not _widens(context, recipe, options) or context.language is None:
        return recipe
    from qanalyze.algorithms.widening import WIDE, head_nodes

    wide = dict.fromkeys(head_nodes(context.nested, context.language.logits), WIDE)
    return replace(recipe, node_overrides=wide | recipe.node_overrides)


def simulate(
    context: ModelContext, options: Mapping[str, Any], only: Collection[str] | None = None
) -> tuple[Simulator, Simulation]:
    """The quantized model that the options ask for, or just its units in `only`."""
    recipe, notes = repaired_recipe(context, options)
    simulator = Simulator(context, recipe)
    simulation = simulator.simulate(recipe, only)
    if only is None:
        check_target(context, simulation.model)
    recipe = sealed(simulation.recipe, simulation.model)
    return simulator, replace(simulation, recipe=recipe, notes=[*notes, *simulation.notes])


def sealed(recipe: Recipe, quantized: ir.Model) -> Recipe:
    """`recipe` with the checksum that ties it to the model that it made."""
    digest = hashlib.sha256(fingerprint(quantized).encode())
    plain = to_plain(replace(recipe, checksum=None))
    if not recipe.wide_joins:
        del plain["wide_joins"]  # so that the recipes of releases without it keep their checksums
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
    if "calibrator" in changes or get("calib") is not None:
        changes |= {"ranges": {}, "zero_inputs": [], "random_ranges": False, "unreached": None}
        changes |= {} if recipe.adjustments or recipe.bias_corrections else {"seen": ""}
    if get("ops") is not None:
        changes["ops"] = _operator_types(context, options["ops"])
    nodes = list(all_nodes(context.nested.graph))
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
        wide_joins=context.wide_joins,
        scheme=scheme.name if scheme.name in SCHEMES else scheme,
        node_overrides={**recipe.node_overrides, **excluded},
        **changes,  # type: ignore[arg-type]
    )


def exceptions(
    context: ModelContext, options: Mapping[str, Any], scheme: Scheme
) -> dict[str, Override]:
    """The overrides that the flags ask for. Where they name one node, the widest wins."""
    known = list(map(name_of, all_nodes(context.nested.graph)))
    wanted = {"widen": _wider(scheme), "float_activations": Override(activations=FLOAT)}
    found: dict[str, Override] = {}
    for key, override in (wanted | {"exclude": KEEP_FLOAT}).items():
        for name in select(options.get(key), known, flag_of(key)):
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


def _comma_separated(given: str | Sequence[str] | None) -> list[str]:
    return [part.strip() for item in as_list(given) for part in item.split(",")]


def _operator_types(context: ModelContext, given: str | Sequence[str]) -> list[str]:
    """A standard operator that this model lacks is no mistake, unless it lacks them all."""
    wanted = list(filter(None, _comma_separated(given)))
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
