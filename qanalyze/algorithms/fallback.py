"""Float fallback: dropping 8-bit activations where they cost much accuracy and save little time.

A node that falls back keeps its integer weight, which is decoded at load, and computes in float. On
a target without floats, it gets 16-bit activations.

The times are estimated from the target's `speed`. Nodes that pass integers straight to each other
form a region, which may also fall back as a whole.

- `FreeFallback` takes the regions that integers make no faster.
- `Fallback` measures the output noise that each other node's activation quantizers cause. It takes
  the nodes that save the least time for their noise. It stops when the slowdown is no longer small,
  unless the model would still be broken.
- `FullFallback` takes every node, if integers make the model no faster or it is still broken.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from qanalyze.algorithms.sites import without_rescaling
from qanalyze.algorithms.state import ModelState
from qanalyze.algorithms.step import Proposal, Step
from qanalyze.algorithms.trials import QUICK_SCREEN_WORK, RecipeTrials, gain_from
from qanalyze.data.split import at_most
from qanalyze.errors import listing
from qanalyze.greedy import Upgrade, best_upgrades
from qanalyze.quant.plan import NodeQuantConfig
from qanalyze.recipes.formats import FLOAT, Format
from qanalyze.recipes.recipe import Override, Recipe
from qanalyze.results.steps import Action

BROKEN_DB = 13.0
"""Under this QSNR a model is barely usable, and is rescued whatever that costs in time."""
_LOWER_ON_STAND_INS = 4.0
"""The dB by which `BROKEN_DB` is lowered for generated samples. An output varies less between those
than between real ones, so the same noise gives a lower QSNR."""
_GOOD_ENOUGH_DB = 25.0
_MOST_SINGLES = 20
"""With more candidate nodes than this, stretches of neighbours are measured first."""
_MOST_STRETCHES = 3
"""Only in this many of the noisiest stretches is each node then measured alone."""
_MOST_SAMPLES = 8
"""The most validation samples that a node is measured on."""
_WEIGHTS_ONLY = (
    "8-bit activations are not expected to make this model much faster, so only its weights are "
    "quantized. --ops default keeps them in integers."
)

_Prices = dict[frozenset[str], float]
"""The time that falling back adds, for each set of nodes that may fall back together."""


@dataclass(frozen=True)
class _Option:
    """Some nodes that may fall back together."""

    nodes: frozenset[str]
    removes: frozenset[str]
    """The nodes or tensors whose quantization noise this option removes."""
    times: Mapping[Hashable, float]
    """The time that falling back adds, split into parts. A part that options share is paid once."""


@dataclass(frozen=True, kw_only=True)
class FreeFallback(Step):
    """Gives float activations to the nodes that are no faster in integers."""

    name: ClassVar[str] = "free-fallback"
    action: ClassVar[Action] = "raise"

    min_gain: float = 0.2
    below: float = _GOOD_ENOUGH_DB
    """The step runs only if the model's output QSNR is below this many dB."""

    def propose(self, state: ModelState) -> Proposal | None:
        if state.recipe.placement != "fused" or not _is_below(state, self.below):
            return None
        slower = (nodes for nodes, saved in _region_savings(state).items() if saved <= 0)
        return _falling_back(state, {name for nodes in slower for name in nodes})


@dataclass(frozen=True, kw_only=True)
class Fallback(Step):
    """Gives some nodes float or 16-bit activations."""

    name: ClassVar[str] = "fallback"
    action: ClassVar[Action] = "raise"

    min_gain: float = 0.2
    below: float = _GOOD_ENOUGH_DB
    """The step runs only if the model's output QSNR is below this many dB."""
    enough: float = _GOOD_ENOUGH_DB
    """No more nodes fall back once the model is expected to reach this QSNR, in dB."""
    max_slowdown: float = 0.04
    """The share by which the run time may grow. A broken model has no such limit."""
    decibels_for_time: float = 50.0
    """The price of time in dB. At 50, each 1% of added run time must gain 0.5 dB."""
    min_rescue: float = 0.02
    """In a broken model, a node that causes this share of the noise falls back at any price."""

    def propose(self, state: ModelState) -> Proposal | None:
        if not _is_below(state, self.below):
            return None
        is_fused = state.recipe.placement == "fused"
        return _falling_back(state, self._by_node(state) if is_fused else self._by_tensor(state))

    def _by_node(self, state: ModelState) -> set[str]:
        costs, savings = state.costs, _region_savings(state)
        prices = {nodes: max(saved, 1) for nodes, saved in savings.items()}
        for unit in (unit for unit in state.plan.units if unit.quantizers and unit.weights):
            # A node that leaves the middle of a region adds conversions around itself.
            alone = costs.integer_saving(unit) + costs.conversion_time([unit])
            prices.setdefault(frozenset([unit.name]), alone)
        allowance = state.recipe.rules.speed.allowance * (len(state.plan.units) + 1)
        time = costs.work - sum(savings.values()) + allowance
        if not _is_below(state, BROKEN_DB):
            prices = {n: price for n, price in prices.items() if price <= self.max_slowdown * time}
        if not (names := {name for nodes in prices for name in nodes}):
            return set()
        trials, recipe = _trials(state, len(names)), replace(state.recipe, bias_corrections={})
        units = (u for u in trials.reaching_units(state.plan) if u.name in names and u.quantizers)
        bare = [replace(unit, weights={}) for unit in units]
        if len(bare) > _MOST_SINGLES and not _is_below(state, BROKEN_DB):
            bare = self._in_noisy_stretches(trials, bare, recipe, prices, time)
        noises = _scaled_to_total(trials.each_alone(bare, recipe, "Weighing each node"), state)
        options = [_Option(nodes, nodes, {nodes: price}) for nodes, price in prices.items()]
        return self._worth_it(options, noises, state.evaluation.noise, time)

    def _in_noisy_stretches(
        self,
        trials: RecipeTrials,
        units: Sequence[NodeQuantConfig],
        recipe: Recipe,
        prices: _Prices,
        time: float,
    ) -> list[NodeQuantConfig]:
        """Measure stretches of neighbouring units together, and return those of the noisiest.

        So the number of runs grows only with the square root of the model's depth.
        """
        size = math.isqrt(len(units))
        stretches = [units[at : at + size] for at in range(0, len(units), size)]
        variants = (trials.runner.variant(stretch, recipe) for stretch in stretches)
        noises = trials.screen(dict(enumerate(variants)), "Weighing stretches of nodes")
        trials.runner.sessions.forget()
        found: list[NodeQuantConfig] = []
        for at in sorted(noises, key=lambda at: -noises[at])[:_MOST_STRETCHES]:
            members = {unit.name for unit in stretches[at]}
            price = min(price for nodes, price in prices.items() if nodes & members)
            if self._pays(noises[at] / (sum(noises.values()) or 1), price / time):
                found += stretches[at]
        return found

    def _pays(self, noise: float, time: float) -> bool:
        """Whether removing this share of the noise is worth this share of the time."""
        return gain_from(1.0, noise) >= self.decibels_for_time * time

    def _by_tensor(self, state: ModelState) -> set[str]:
        """Choose the nodes tensor by tensor, for a device on which every tensor is quantized.

        A tensor's noise is removed only if all the nodes that quantize it fall back.
        """
        trials = _trials(state, len(state.plan.units))
        holders: dict[str, list[NodeQuantConfig]] = defaultdict(list)
        for unit in (unit for unit in state.plan.units if trials.runner.reaches(unit.name)):
            for source in dict.fromkeys(quantizer.source for quantizer in unit.quantizers):
                holders[source].append(unit)

        def only(unit: NodeQuantConfig, source: str) -> NodeQuantConfig:
            inputs = {index: q for index, q in unit.inputs.items() if q.source == source}
            outputs = [quantizer for quantizer in unit.outputs if quantizer.source == source]
            return replace(unit, inputs=inputs, outputs=outputs, weights={}, operands={})

        recipe = replace(state.recipe, bias_corrections={})
        alone = {source: (only(units[0], source), recipe) for source, units in holders.items()}
        noises = _scaled_to_total(trials.alone(alone, "Weighing each tensor"), state)
        times = {unit.name: state.costs.time(unit.name) + 1 for unit in state.plan.units}
        options = [
            _Option(
                frozenset(unit.name for unit in units),
                frozenset([source]),
                {unit.name: times[unit.name] for unit in units},
            )
            for source, units in holders.items()
        ]
        return self._worth_it(options, noises, state.evaluation.noise, sum(times.values()))

    def _worth_it(
        self, options: Sequence[_Option], noises: dict[str, float], noise: float, time: float
    ) -> set[str]:
        """Pick options greedily by the noise that they remove for their time. Return their nodes.

        `noise` and `time` are the whole model's. `noises` has the part of each node or tensor.
        """
        chosen: set[str] = set()
        paid: set[Hashable] = set()
        room = self.max_slowdown * time

        def is_rescue(saved: float) -> bool:
            return noise > 10 ** (-BROKEN_DB / 10) and saved >= self.min_rescue * noise

        def offers(option: _Option) -> Iterator[Upgrade[_Option]]:
            saved = sum(noises.get(name, 0) for name in option.removes)
            added = sum(price for part, price in option.times.items() if part not in paid) or 1.0
            if is_rescue(saved) or added <= room:
                yield Upgrade(option, saved, added)

        for upgrade in best_upgrades(options, offers):
            if noise <= 10 ** (-self.enough / 10):
                break
            if not (
                self._pays(upgrade.gain / noise, upgrade.price / time) or is_rescue(upgrade.gain)
            ):
                break
            noise, room = max(noise - upgrade.gain, 0.01 * noise), room - upgrade.price
            noises = {name: x for name, x in noises.items() if name not in upgrade.choice.removes}
            chosen |= upgrade.choice.nodes
            paid |= upgrade.choice.times.keys()
        return chosen


@dataclass(frozen=True, kw_only=True)
class FullFallback(Step):
    """Gives every node float or 16-bit activations."""

    name: ClassVar[str] = "full-fallback"
    action: ClassVar[Action] = "raise"

    min_gain: float = -3.0
    """Leaving quantizers out adds no error, though on so few samples it may seem to."""
    below: float = -math.inf
    """If this is set, the step runs whenever the output QSNR is below it, whatever the slowdown."""
    min_speedup: float = 1.1
    """Without `below`, the step runs if integers are expected to give less speed-up than this. On a
    CPU without VNNI, such a model is slower than float."""
    least_time: float = 5e7
    """A model with less work than this, in multiply-accumulates, keeps its integers. It runs in
    microseconds, which is too short for the speed estimate. The cost of calling each node
    counts."""

    def propose(self, state: ModelState) -> Proposal | None:
        every = {unit.name for unit in state.plan.units}
        if self.below > -math.inf:
            return _falling_back(state, every) if _is_below(state, self.below) else None
        recipe, costs = state.recipe, state.costs
        is_known = costs.work + recipe.rules.speed.call * len(costs.runs) >= self.least_time
        if not (is_known and recipe.placement == "fused" and recipe.rules.runtime == "onnxruntime"):
            return None
        regions = list(_regions([unit for unit in state.plan.units if unit.quantizers]))
        if costs.speedup(regions) >= self.min_speedup:
            return None
        return replace(_falling_back(state, every), note=_WEIGHTS_ONLY)


def _falling_back(state: ModelState, chosen: set[str]) -> Proposal:
    recipe, wide = state.recipe, _wide_format(state)
    narrow = (u for u in state.plan.units if any(q.format != wide for q in u.quantizers))
    # With the fused placement, nodes without weights follow their layers into float by themselves.
    named = (unit.name for unit in narrow if unit.weights or recipe.placement != "fused")
    names = [name for name in named if name in chosen]
    if wide == FLOAT and not (recipe.weight_scales or recipe.bias_corrections):
        recipe = without_rescaling(state.context.nested, recipe, names)
    overrides = dict.fromkeys(names, Override(activations=wide)) | recipe.node_overrides
    raised = [name for name, override in overrides.items() if override.activations == wide]
    note = (
        "Where 8-bit activations would cost much accuracy and gain little time, they are "
        f"{wide.label}: {listing(raised, 2)}. --plain makes no such exception."
    )
    changed = replace(recipe, node_overrides=overrides)
    return Proposal(changed, names, f"{wide.label} activations", note)


def _wide_format(state: ModelState) -> Format:
    recipe = state.recipe
    is_float = recipe.rules.fallback == "float"
    return FLOAT if is_float else replace(recipe.default.activations, bits=16)


def _is_below(state: ModelState, decibels: float) -> bool:
    """Whether the model's QSNR is below `decibels`, allowing for generated samples."""
    if state.context.data.stand_in and decibels <= BROKEN_DB:
        decibels -= _LOWER_ON_STAND_INS
    return state.is_below(decibels)


def _trials(state: ModelState, nodes: int) -> RecipeTrials:
    """Set up trials on as many validation samples as are affordable for this number of nodes."""
    affordable = math.ceil(2 * QUICK_SCREEN_WORK / (state.costs.work * nodes + 1))
    most = min(affordable, _MOST_SAMPLES if nodes < 24 else 2)
    return state.trials(at_most(state.samples.validation, most))


def _scaled_to_total(noises: dict[str, float], state: ModelState) -> dict[str, float]:
    """Scale the noises down so that they add up to no more than the whole model's noise."""
    scale = min(state.evaluation.noise / (sum(noises.values()) or 1), 1)
    return {name: scale * noise for name, noise in noises.items()}


def _region_savings(state: ModelState) -> _Prices:
    """The time that integers save in each region, after the conversions at its edge."""
    costs = state.costs
    return {
        frozenset(unit.name for unit in region): sum(map(costs.integer_saving, region))
        - costs.conversion_time(region)
        for region in _regions([unit for unit in state.plan.units if unit.quantizers])
    }


def _regions(units: Sequence[NodeQuantConfig]) -> Iterator[list[NodeQuantConfig]]:
    """The sets of nodes that pass integers to each other."""
    found: dict[str, list[NodeQuantConfig]] = {}
    giver: dict[str, str] = {}
    for unit in units:
        sources = (found[giver[q.source]] for q in unit.inputs.values() if q.source in giver)
        upstream = {id(region): region for region in sources}
        region = [*(member for part in upstream.values() for member in part), unit]
        found |= dict.fromkeys((member.name for member in region), region)
        giver |= dict.fromkeys((quantizer.source for quantizer in unit.outputs), unit.name)
    yield from {id(region): region for region in found.values()}.values()
