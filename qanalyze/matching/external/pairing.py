"""Reading the other model, and matching it to the float one."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from qanalyze.context.model import ModelContext
from qanalyze.errors import DataError, ModelError
from qanalyze.execute.runtime import Runtime
from qanalyze.graph.load import LoadedModel, ModelSource, load_model
from qanalyze.graph.weights import quantized_nodes
from qanalyze.matching.hints import Hints
from qanalyze.matching.interface import pair_outputs, share_inputs
from qanalyze.matching.match import Matching, match_models
from qanalyze.matching.trace import trace_graph
from qanalyze.rewrite.branches import find_branches, inline_branches
from qanalyze.rewrite.packed.archive import is_archive, load_archive
from qanalyze.rewrite.packed.model import unpack_weights
from qanalyze.rewrite.prepare import prepare


@dataclass(frozen=True)
class Pairing:
    """The other model beside the float model."""

    loaded: LoadedModel
    nested: ir.Model
    """The other model, prepared. It keeps its control flow, and takes the float model's feeds."""
    matching: Matching
    outputs: dict[str, ir.Value]
    """The other model's output for each of the float model's outputs that it has."""
    codebooks: Collection[str]
    """The weights that it decodes from codebooks."""


def pair_models(
    context: ModelContext, source: ModelSource, hints: Hints, *, both_quantized: bool = False
) -> Pairing:
    """Match a model to the float model, whose data must not have been opened yet.

    With `both_quantized`, the first model may be quantized if the second is too.
    """
    loaded, model, codebooks = _read(source, context.runtime)
    found = context.quantized_nodes
    both = found and quantized_nodes(loaded.model.graph)
    if found and not (both and both_quantized):
        fix = "Give the model that it was made from" if both else "Swap the two"
        raise ModelError(
            f"the float model comes first, but {context.loaded.name} is quantized: it has the node "
            f"{found[0]!r}. {fix}."
        )
    nested = prepare(model)
    context.inputs = share_inputs(context.nested, nested, hints, _labels(context, loaded))
    return pair_prepared(context, loaded, nested, hints, codebooks)


def pair_prepared(
    context: ModelContext,
    loaded: LoadedModel,
    nested: ir.Model,
    hints: Hints,
    codebooks: Collection[str] = (),
) -> Pairing:
    """Match a prepared model that takes the float model's feeds."""
    batch = next(iter(context.data))
    trace = trace_graph(context.reference, batch)
    try:
        flat = inline_branches(nested, find_branches(nested, [context.data], context.runtime))
        matching = match_models(context.reference, trace, flat, batch, hints)
    except (ModelError, DataError) as error:
        raise type(error)(f"{_labels(context, loaded)[1]}: {error}") from error
    outputs = pair_outputs(matching.alignment, hints)
    return Pairing(loaded, nested, matching, outputs, codebooks)


def _labels(context: ModelContext, loaded: LoadedModel) -> tuple[str, str]:
    names = context.loaded.name, loaded.name
    return ("the float model", "the other model") if names[0] == names[1] else names


def _read(source: ModelSource, runtime: Runtime) -> tuple[LoadedModel, ir.Model, set[str]]:
    """The model, the same with its codebooks decoded, and the names of those weights."""
    if is_archive(source):
        loaded, decoded = load_archive(source)
        return loaded, loaded.model, set(decoded)
    loaded = load_model(source)
    model, decoded = unpack_weights(loaded.model, runtime)
    return loaded, model, set(decoded)
