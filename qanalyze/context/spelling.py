"""Refusing a misspelt name in a target's record, which would switch its rule off unnoticed."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

import onnx.defs

from qanalyze.errors import UnknownNameError, suggest
from qanalyze.graph.operators import OPERATORS
from qanalyze.recipes.targets import TARGETS, Target
from qanalyze.recipes.targets.record import PROPERTIES

_NEARLY_THE_SAME = 0.85
"""A name this similar to a known operator's, as "Sofmax" is, is a typo and not a custom
operator."""


def check_spelling(target: Target) -> None:
    """Refuse unknown operator and property names. Only `operators` may list a custom operator."""
    if target in TARGETS.values():
        return
    schemas = onnx.defs.get_all_schemas_with_history()
    known = {schema.name for schema in schemas} | OPERATORS.keys()
    known |= {name for ours in TARGETS.values() for name in ours.operators or ()}
    in_lower_case = [name.lower() for name in known]

    def require(key: str, names: Iterable[str], among: Collection[str], kind: str) -> None:
        for name in (name for name in names if name not in among):
            raise UnknownNameError(
                f'the target {target.name} has {name!r} in "{key}", but there is no such {kind}. '
                f"{suggest(name, sorted(among))}"
            )

    new = [name for name in target.operators or () if name not in known]
    slips = [n for n in new if get_close_matches(n.lower(), in_lower_case, 1, _NEARLY_THE_SAME)]
    require("operators", slips, known, "operator")
    known.update(new)
    for key in ("per_channel", "shared_grid", "fixed_grids", "narrow_operands"):
        require(key, getattr(target, key) or (), known, "operator")
    for limit in target.limits:
        require("limits", limit.operators or (), known, "operator")
        if not set(new) & set(limit.operators or ()):  # a custom operator may have any attribute
            named = (s for s in schemas if limit.operators is None or s.name in limit.operators)
            properties = {*PROPERTIES, *(name for schema in named for name in schema.attributes)}
            require("limits", [*limit.allows, *limit.where], properties, "property or attribute")
