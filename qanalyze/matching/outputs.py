"""A second model of which only the inputs and outputs are paired with the float model's."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qanalyze.context.model import ModelContext, read_model, tensor_of
from qanalyze.errors import ModelError, listing
from qanalyze.graph.inputs import input_specs
from qanalyze.graph.load import ModelSource
from qanalyze.graph.traverse import values_by_name
from qanalyze.matching.interface import share_inputs
from qanalyze.rewrite.prepare import prepare


@dataclass(frozen=True)
class ValidatedModel:
    """A model that takes the subject's feeds."""

    model: ir.Model
    settings: dict[str, Any]
    notes: list[str]
    files: tuple[Path, ...] = ()

    def tensor(self, context: ModelContext, name: str) -> str:
        """Its tensor for the float model's `name`: by name, or by place among the outputs."""
        own, its = context.outputs(), [tensor_of(value) for value in self.model.graph.outputs]
        if name in own and name not in its and len(own) == len(its):
            partner = its[own.index(name)]
            if partner not in own:
                return partner
        if name not in values_by_name(self.model.graph):
            raise ModelError(
                f"{self.settings['candidate']} has no tensor {name!r}: its outputs are "
                f"{listing(its)}. Choose one that both models have with --output."
            )
        return name


def given_model(context: ModelContext, other: ModelSource) -> ValidatedModel:
    """The user's own model. Call it before the subject's data is opened, as it may fix a size."""
    loaded = read_model(other)
    own, its = ([spec.name for spec in input_specs(m.model)] for m in (context.loaded, loaded))
    # A converter may rename a lone input.
    renamed: dict[str, str | None] = {own[0]: its[0]} if len(own) == len(its) == 1 else {}
    if not renamed and len(own) == len(its) and set(own) != set(its):
        raise ModelError(
            f"the models' inputs differ: {context.loaded.name} takes {listing(own)}, but "
            f"{loaded.name} takes {listing(its)}. Give them the same names."
        )
    model = prepare(loaded.model)
    context.inputs = share_inputs(
        context.nested, model, renamed, (context.loaded.name, loaded.name)
    )
    name = loaded.name if loaded.files else "the other model"
    settings = {"candidate": name}
    return ValidatedModel(model, settings, [], loaded.files)
