"""Replacing an operator that a chip lacks, or would round badly, by others that it has.

Each substitute is a function that writes the operator's formula with a `Formula`. It returns None
for a node that it cannot express, which then stays as it is and is refused by name.
"""

from collections.abc import Callable
from functools import cache, partial

import onnx_ir as ir

from qanalyze.graph.names import Names
from qanalyze.graph.operators import is_op
from qanalyze.graph.shapes import inferred_values
from qanalyze.recipes.targets import Target
from qanalyze.rewrite.replacement import Results
from qanalyze.rewrite.substitutes import arithmetic, norms, recurrent
from qanalyze.rewrite.substitutes.formula import Formula

_Substitute = Callable[[ir.Node, Formula], Results]
_IF_LACKING: dict[str, _Substitute] = {
    **arithmetic.SUBSTITUTES,
    **norms.SUBSTITUTES,
    **recurrent.SUBSTITUTES,
}


def substitute(model: ir.Model, target: Target) -> bool:
    """Change the model in place, and return whether any node was replaced.

    The new node that gives the result keeps the old node's name.
    """
    substitutes, names = _substitutes_for(target), Names(model.graph)
    inferred = cache(partial(inferred_values, model))
    has_changed = False
    for node in list(model.graph):
        if is_op(node, *substitutes):
            formula = Formula(model, node, names, inferred)
            if (results := substitutes[node.op_type](node, formula)) is not None:
                formula.install(results)
                has_changed = True
    return has_changed


def _substitutes_for(target: Target) -> dict[str, _Substitute]:
    if (operators := target.operators) is None:
        return {}
    found = {op: replace for op, replace in _IF_LACKING.items() if op not in operators}
    found["Div"] = arithmetic.multiply_by_inverse
    mean_has_own_scale = "ReduceMean" in operators and "ReduceMean" not in target.shared_grid
    if mean_has_own_scale and "GlobalAveragePool" in target.shared_grid:
        found["GlobalAveragePool"] = arithmetic.global_mean
    return found
