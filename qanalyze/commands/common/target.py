"""Refusing options and models that the target would not take."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from qanalyze.commands.common.tflite import require_kernels
from qanalyze.context.conversion import check_lowering
from qanalyze.context.model import ModelContext
from qanalyze.errors import ModelError, OptionError
from qanalyze.recipes.recipe import KEEP_FLOAT, Recipe
from qanalyze.recipes.schemes import Scheme, resized
from qanalyze.recipes.targets import CPU, Target


def is_open(target: Target) -> bool:
    """Whether it runs any model, and so leaves the choice of a placement to the options."""
    return target == CPU


def in_blocks(scheme: Scheme, target: Target) -> Scheme:
    """With the target's first size of block in place of the usual one."""
    sizes = target.block_sizes if scheme.weights.block_size else None
    return resized(scheme, None, None, sizes[0]) if sizes else scheme


def require_overrides(recipe: Recipe, scheme: Scheme, target: Target, excluded: Any) -> None:
    if excluded and target.placement == "everything":
        raise OptionError(
            f"the target {target.name} leaves nothing in float, so no node can be excluded. "
            "`qanalyze tune` widens nodes where it can."
        )
    for name, override in (recipe.op_overrides | recipe.node_overrides).items():
        if override != KEEP_FLOAT or target.placement == "everything":
            target.require(override.over(scheme), f", which the recipe has for {name!r}")


def check_target(context: ModelContext, model: ir.Model | None = None) -> None:
    """Refuse a float model that the target has no operators for, or our `model` if it would."""
    if is_open(context.target):
        return
    from qanalyze.quant.rules import require_accepted

    if model is None and context.target.placement == "everything" and context.reference.has_float16:
        raise ModelError(
            f"the target {context.target.name} takes QDQ around float32 operators, and "
            f"{context.loaded.name} computes in float16. Export it in float32."
        )
    if model is None:
        check_lowering(context)
    target = context.target
    # LiteRT's own rule is applied below, as only the data tells the shapes that it needs.
    general = replace(target, runtime="none") if target.runtime == "litert" else target
    require_accepted(model or context.nested, general, None if model else "operator")
    if model is None and target.runtime == "litert" and context.edition > 2:
        require_kernels(context)
