"""A second model of which only the inputs and outputs are paired with the float model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qanalyze.context.model import ModelContext, read_model, tensor_of
from qanalyze.errors import ModelError, listing
from qanalyze.graph.inputs import input_specs
from qanalyze.graph.load import ModelSource
from qanalyze.graph.names import Names
from qanalyze.graph.traverse import values_by_name
from qanalyze.matching.integer_io import output_qparams
from qanalyze.matching.interface import share_inputs
from qanalyze.recipes.recipe import Recipe
from qanalyze.rewrite.prepare import prepare


@dataclass(frozen=True)
class ValidatedModel:
    """A model that takes the float model's feeds."""

    model: ir.Model
    settings: dict[str, Any]
    notes: list[str]
    size: int
    files: tuple[Path, ...] = ()
    recipe: Recipe | None = None
    """Where we quantized it. Its tensors then have the float model's names."""

    def pairs(self, context: ModelContext) -> dict[str, str]:
        """Its output for each of the float model's: by name, or else by place."""
        wanted, given = context.outputs(), [tensor_of(v) for v in self.model.graph.outputs]
        placed = zip(wanted, given, strict=True) if len(wanted) == len(given) else ()
        pairs = {name: partner for name, partner in placed if partner not in wanted}
        return pairs | {name: name for name in wanted if name in given}

    def tensor(self, context: ModelContext, name: str) -> str:
        """Its tensor for the float model's `name`."""
        found = self.pairs(context).get(name, name)
        if found not in values_by_name(self.model.graph):
            given = listing(map(tensor_of, self.model.graph.outputs))
            raise ModelError(
                f"{self.settings['candidate']} has no tensor {name!r}: its outputs are {given}. "
                "Choose one that both models have with --output."
            )
        return found


def given_model(context: ModelContext, other: ModelSource) -> ValidatedModel:
    """Read the user's model. Call it before `context` opens the data, as it may fix a size."""
    loaded = read_model(other)
    wanted, given = (
        [spec.name for spec in input_specs(m.model) if spec.default is None]
        for m in (context.loaded, loaded)
    )
    # A converter may rename a lone input.
    renamed: dict[str, str | None] = {wanted[0]: given[0]} if len(wanted) == len(given) == 1 else {}
    if not renamed and len(wanted) == len(given) and set(wanted) != set(given):
        raise ModelError(
            f"the models' inputs differ: {context.loaded.name} takes {listing(wanted)}, but "
            f"{loaded.name} takes {listing(given)}. Give them the same names."
        )
    model = prepare(loaded.model)
    context.inputs = share_inputs(
        context.nested, model, renamed, (context.loaded.name, loaded.name)
    )
    _decode_outputs(model.graph)
    settings = {"candidate": loaded.name if loaded.files else "the other model"}
    return ValidatedModel(model, settings, [], loaded.size, loaded.files)


def _decode_outputs(graph: ir.Graph) -> None:
    """Let each output that is quantized integers give the real values, under the same name."""
    names = Names(graph)
    for at, value in enumerate(list(graph.outputs)):
        if qparams := output_qparams(value):
            real = ir.Value(name=value.name, type=ir.TensorType(ir.DataType.FLOAT))
            value.name = names.fresh(f"{value.name}:stored")
            graph.append(
                ir.node("DequantizeLinear", [value, *qparams], outputs=[real], name=value.name)
            )
            graph.outputs[at] = real
