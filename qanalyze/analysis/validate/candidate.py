"""The model that is judged: the user's own, or one made from a scheme or a recipe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qanalyze.analysis.choices import QUANT_KEYS, choose_recipe, quant_settings
from qanalyze.analysis.simulate import Simulator
from qanalyze.analysis.subject import Subject, read_model, tensor_of
from qanalyze.errors import ModelError, OptionError, listing
from qanalyze.graph.inputs import input_specs
from qanalyze.graph.load import ModelSource
from qanalyze.graph.traverse import values_by_name
from qanalyze.quant.recipe import Recipe
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.matching.interface import share_inputs
from qanalyze.rewrite.prepare import prepare


@dataclass(frozen=True)
class Candidate:
    """A model that takes the subject's feeds."""

    model: ir.Model
    settings: dict[str, Any]
    notes: list[str]
    files: tuple[Path, ...] = ()

    def tensor(self, subject: Subject, name: str) -> str:
        """Its tensor for the float model's `name`: by name, or by place among the outputs."""
        own, its = subject.outputs(), [tensor_of(value) for value in self.model.graph.outputs]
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


def given_candidate(subject: Subject, other: ModelSource, options: Mapping[str, Any]) -> Candidate:
    """The user's own model. Call it before the subject's data is opened, as it may fix a size."""
    if flags := [
        f"--{key.replace('_', '-')}" for key in QUANT_KEYS if options.get(key) is not None
    ]:
        raise OptionError(
            f"{' and '.join(flags)} would quantize the float model, but a second model was given. "
            "Leave out one or the other."
        )
    loaded = read_model(other)
    own, its = ([spec.name for spec in input_specs(m.model)] for m in (subject.loaded, loaded))
    # A converter may rename a lone input.
    renamed: dict[str, str | None] = {own[0]: its[0]} if len(own) == len(its) == 1 else {}
    if not renamed and len(own) == len(its) and set(own) != set(its):
        raise ModelError(
            f"the models' inputs differ: {subject.loaded.name} takes {listing(own)}, but "
            f"{loaded.name} takes {listing(its)}. Give them the same names."
        )
    model = prepare(loaded.model)
    subject.inputs = share_inputs(
        subject.nested, model, renamed, (subject.loaded.name, loaded.name)
    )
    name = loaded.name if loaded.files else "the other model"
    settings = dict.fromkeys(quant_settings(Recipe(), {})) | {"candidate": name}
    return Candidate(model, settings, [], loaded.files)


def simulated_candidate(subject: Subject, options: Mapping[str, Any]) -> Candidate:
    """What `quantize` would write."""
    recipe = choose_recipe(subject, options)
    simulator = Simulator(subject, recipe)
    simulation = simulator.simulate(recipe)
    notes = list(simulation.notes)
    if (
        subject.has_data
        and subject.calib is subject.data
        and simulation.recipe.ranges != recipe.ranges
    ):
        notes.append("The ranges were set on the samples that are judged. --calib gives others.")
    source = options.get("recipe")
    files = (Path(source),) if isinstance(source, str | Path) else ()
    name = recipe.default.name if source is None else files[0].name if files else "the recipe"
    model = simulation.model
    if simulator.branches == subject.branches:  # so that --output reaches into them
        model = inline_branches(model, simulator.branches)
    return Candidate(model, quant_settings(recipe, options) | {"candidate": name}, notes, files)
