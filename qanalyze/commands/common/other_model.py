"""Finding, in a model that is judged by its outputs, the inner tensors that decide them."""

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.graph.deciding import Decision
from qanalyze.graph.load import LoadedModel
from qanalyze.matching.external.candidate import expose_tensors
from qanalyze.matching.external.pairing import pair_prepared
from qanalyze.matching.outputs import ValidatedModel


def with_inner_tensors(
    context: ModelContext,
    candidate: ValidatedModel,
    decision: Decision,
    pairs: dict[str, str] | None = None,
) -> tuple[ir.Model, dict[str, str]]:
    """The candidate with its value for each deciding tensor, as far as it has them.

    `pairs` are the values that are known already, by default its outputs.
    """
    pairs = candidate.pairs(context) if pairs is None else pairs
    model, inner = candidate.model, {tensor.name for tensor in decision.tensors} - pairs.keys()
    if candidate.recipe is not None or not inner:
        return model, pairs | {name: name for name in inner}
    loaded = LoadedModel(model, candidate.settings["candidate"], (), candidate.size)
    model, found = expose_tensors(context, pair_prepared(context, loaded, model, {}), inner)
    return model, pairs | found
