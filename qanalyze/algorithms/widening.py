"""Giving more bits to the weights that need them most: by default, 8 bits to 4-bit weights.

1. A language model's head always gets 8 bits, and so does a table that is tied to it. Its noise is
   white, so it reaches the likely tokens in full and costs far more perplexity than its dB suggest.
2. Estimate the noise that each other weight causes at the output.
3. Widen the weights that remove the most noise per added byte. Stop when they no longer beat the
   average clearly, or when the narrow weights together would grow by more than a ninth.

A layer whose activations are quantized gets no more than 8 bits, to keep its integer kernel.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import onnx_ir as ir

from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.algorithms.trials import sharing_groups
from qanalyze.data.split import thinned
from qanalyze.errors import listing
from qanalyze.evaluate.cost import stored_bits
from qanalyze.graph.operators import multiplies
from qanalyze.graph.traverse import all_nodes, name_of, subgraphs
from qanalyze.greedy import Upgrade, best_upgrades
from qanalyze.quant.placement import has_weight
from qanalyze.quant.sharing import Sharing
from qanalyze.recipes.recipe import Override, Recipe
from qanalyze.recipes.schemes import SCHEMES
from qanalyze.results.steps import Action
from qanalyze.rewrite.fusion import Unit

WIDE = Override(weights=SCHEMES["w8"].weights)
_SCREENED_BATCHES = 2


def head_nodes(model: ir.Model, logits: str) -> list[str]:
    """The last layers before the logits, and the nodes that share their weights."""
    pending = [value for value in model.graph.outputs if value.name == logits]
    seen: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None or node in seen:
            continue
        seen.add(node)
        if node.op_type == "If":
            pending += [branch.outputs[value.index() or 0] for branch in subgraphs(node)]
        elif not (multiplies(node) or node.op_type == "Shape"):
            pending += filter(None, node.inputs)
    weighted = list(filter(has_weight, all_nodes(model.graph)))
    sharing = Sharing([Unit((node,)) for node in weighted])
    heads = (name_of(node) for node in weighted if node in seen)
    return list(dict.fromkeys(name for head in heads for name in sharing.group(head)))


@dataclass(frozen=True, kw_only=True)
class Widening(Step):
    """Gives some weights more bits."""

    name: ClassVar[str] = "widening"
    action: ClassVar[Action] = "raise"

    min_gain: float = 0.2
    bits: int = 8
    """What a widened weight gets: 8 or 16."""
    max_growth: float = 1 / 9
    """The share by which the weights that have fewer bits may grow together."""
    min_worth: float = 1.5
    """A weight must remove this many times as much noise for each added byte as the average."""

    def propose(self, state: ModelState) -> Proposal | None:
        recipe, simulator = state.recipe, state.simulator
        groups = sharing_groups(simulator, [unit for unit in state.plan.units if unit.weights])
        if self.bits > 8:
            groups = [group for group in groups if not any(unit.quantizers for unit in group)]

        def bits(overrides: dict[str, Override]) -> list[float]:
            planned = simulator.placement.plan(replace(recipe, node_overrides=overrides))
            configs = {unit.name: unit for unit in planned.units}
            return [
                sum(
                    state.costs.weight_values(unit.name, at)
                    * stored_bits(format, half_scales=unit.half_scales)
                    for at, format in unit.weights.items()
                )
                for unit in (configs[first.name] for first, *_ in groups)
            ]

        now = bits(recipe.node_overrides)
        every = self._widened(recipe, (unit.name for group in groups for unit in group))
        added = [wide - had for wide, had in zip(bits(every), now, strict=True)]
        room = self.max_growth * sum(had for had, more in zip(now, added, strict=True) if more > 0)
        if not any(0 < more <= room for more in added):
            return None
        trials = state.trials(thinned(state.samples.validation, _SCREENED_BATCHES))
        units = (unit for group in groups for unit in group)
        alone = trials.estimate({u.name: trials.runner.variant([u], recipe) for u in units})
        noises = [sum(alone[unit.name] for unit in group) for group in groups]
        upgrades = [Upgrade(at, noises[at], more) for at, more in enumerate(added) if more > 0]
        usual = sum(noises) / sum(added)
        offers = {u.choice: [u] for u in upgrades if u.worth > self.min_worth * usual}
        names = []
        for upgrade in best_upgrades(offers, offers.__getitem__, room):
            offers[upgrade.choice] = []
            names += [unit.name for unit in groups[upgrade.choice]]
        narrow = recipe.default.weights.bits
        note = (
            f"Weights that lose most at {narrow} bits have {self.bits}: those of "
            f"{listing(names, 2)}. --weight-bits {narrow} makes no such exception."
        )
        changed = replace(recipe, node_overrides=self._widened(recipe, names))
        return Proposal(changed, names, f"int{self.bits} weights", note)

    def _widened(self, recipe: Recipe, names: Iterable[str]) -> dict[str, Override]:
        """The recipe's overrides, with wide weights for the nodes that it gives no format."""
        overrides = dict(recipe.node_overrides)
        wide = replace(SCHEMES["w8"].weights, bits=self.bits)
        for name in names:
            given = overrides.get(name, Override())
            if given.scheme is None and given.weights is None:
                overrides[name] = replace(given, weights=wide)
        return overrides
