"""The rewrites of the float model that come before quantizing, and which of them a call gets."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from qanalyze.graph.names import as_list
from qanalyze.recipes.recipe import Rewrite
from qanalyze.recipes.schemes import DEFAULT_SCHEME, SCHEMES, Scheme
from qanalyze.recipes.targets import Target
from qanalyze.rewrite.balancing import balance_groups
from qanalyze.rewrite.float32 import in_float32
from qanalyze.rewrite.unfusing import unfuse

_REWRITES = {"unfuse": unfuse, "float32": in_float32, "balance-groups": balance_groups}


def wanted_rewrites(options: Mapping[str, Any], target: Target, *, on_cpu: bool) -> list[Rewrite]:
    """The rewrites for a call without a recipe. A command that quantizes nothing gets none."""
    if "plain" not in options:
        return []
    if options["plain"] or options.get("repair"):
        return ["unfuse"]
    has_integers = any(scheme.activations.type == "int" for scheme in asked_schemes(options))
    is_narrowed = options.get("activation_bits") is not None
    if on_cpu and target.placement == "fused" and (has_integers or is_narrowed):
        return ["unfuse", "float32", "balance-groups"]
    return ["unfuse", "balance-groups"]


def asked_schemes(options: Mapping[str, Any]) -> list[Scheme]:
    """The schemes that a call without a recipe asks for. An unknown name is refused elsewhere."""
    names = map(str, as_list(options.get("scheme")) or [DEFAULT_SCHEME])
    return [SCHEMES[name] for name in names if name in SCHEMES]


def rewritten(model: ir.Model, rewrites: Sequence[Rewrite]) -> tuple[ir.Model, list[Rewrite]]:
    """Apply rewrites to a prepared model. Return it, with the rewrites that changed something."""
    applied = []
    for name in rewrites:
        if (changed := _REWRITES[name](model)) is not model:
            model = changed
            applied.append(name)
    return model, applied
