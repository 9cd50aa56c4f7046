"""Making the quantized model of a recipe: what `stats` measures and `quantize` writes."""

from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import onnx_ir as ir

from qanalyze.calibration.calibration import Calibration, Statistic
from qanalyze.calibration.ranges import RangeStats, Runs, TensorHistogram, TensorRange
from qanalyze.context.cache import snapshot
from qanalyze.context.conversion import check_conversion
from qanalyze.context.model import ModelContext
from qanalyze.data import Dataset
from qanalyze.errors import DataError, FormatError, listing, suggest
from qanalyze.execute.program import Reference
from qanalyze.graph.defaults import defaults
from qanalyze.graph.masks import find_sentinels, mask_tensors
from qanalyze.graph.traverse import all_nodes, labelled_bodies, name_of, values_by_name, written
from qanalyze.graph.weights import is_large
from qanalyze.metrics.figures import Array
from qanalyze.quant.adjust import Rescaled, apply_adjustments, restore_rescaled
from qanalyze.quant.calibrators import calibrated_range, with_headroom
from qanalyze.quant.compact import compacted
from qanalyze.quant.ort_workarounds import gemm_prone, sum_biases
from qanalyze.quant.pairing import with_plain_pairs
from qanalyze.quant.placement import Placement, has_weight
from qanalyze.quant.plan import ActivationQuantizer, QuantPlan
from qanalyze.quant.rewrite import Quantized, WeightCache, quantize_model
from qanalyze.recipes.formats import Format
from qanalyze.recipes.recipe import Range, Recipe
from qanalyze.results.base import Skipped
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.fusion import fold_norms
from qanalyze.rewrite.opset import opset_of, raise_opset


@dataclass(frozen=True)
class Simulation:
    """A quantized model, with the complete recipe that makes it again."""

    recipe: Recipe
    plan: QuantPlan
    quantized: Quantized
    notes: list[str]
    skipped: list[Skipped]
    rescaled: dict[str, Rescaled]
    """The float model's tensors that the recipe's adjustments have replaced."""
    divided: dict[str, tuple[str, Array]]
    """For each tensor that they have added: the float model's tensor, and its divisor."""
    flat: ir.Model
    """The float model with the branches that are quantized inlined."""
    has_calibrated: bool
    """Whether the model had to run on samples to complete the recipe."""

    @cached_property
    def model(self) -> ir.Model:
        """The model to write."""
        if self.recipe.edition == 1:
            return self.loaded
        if self.recipe.edition > 2 and self.recipe.rules.runtime == "litert":
            return with_plain_pairs(self.loaded)
        return compacted(self.loaded, every_constant="float32" in self.recipe.rewrites)

    @property
    def loaded(self) -> ir.Model:
        """The model to measure.

        It computes the same as `model`, without float16 storage or extra pairs.
        """
        return self.quantized.model

    @property
    def branches(self) -> dict[str, bool]:
        """The condition of each If whose branch is quantized."""
        return self.recipe.branches or {}

    def with_float_names(self, wanted: Collection[str] | None = None) -> ir.Model:
        """The model, with the rescaling undone for the `wanted` tensors that it divides."""
        return restore_rescaled(self.loaded, self.rescaled, wanted)


class Simulator:
    """Quantizes one model by many recipes, which share the first one's branches and adjustments.

    Its calibration, converted models and encoded weights are kept in the context's cache.
    """

    def __init__(self, context: ModelContext, recipe: Recipe, calib: Dataset | None = None) -> None:
        """`calib` sets the ranges in place of the context's calibration data."""
        self.context, self._calib, cached = context, calib, context.cache.get
        self.branches = context.branches if recipe.branches is None else recipe.branches
        self.adjustments = recipe.adjustments
        source = context.nested, snapshot(self.adjustments)
        adjusted = cached("adjusted", source, lambda: apply_adjustments(*source))
        self.rescaled, self.divided = adjusted.rescaled, adjusted.divided
        self.model = adjusted.model
        """The float model that is quantized."""
        free = context.has_branches and recipe.branches is not None
        same_nodes = not free or (context.has_data and context.branches == self.branches)
        if same_nodes and not self.adjustments:
            self.reference = context.reference
        else:
            self.reference = cached(
                "adjusted reference",
                (self.model, dict(self.branches)),
                lambda: Reference(inline_branches(self.model, self.branches), context.runtime),
            )
        planned = self.reference, self.model if recipe.subgraphs else None
        self.placement = cached("placement", planned, partial(Placement, *planned))
        self.weights = cached("weights", self.model, WeightCache)
        self.weights.trim(self.model)
        self.padding = None if recipe.placement == "everything" else context.padding
        """The padding to leave out of the ranges. If every tensor is quantized, they must include
        it."""
        self.has_calibrated = False
        known = values_by_name(self.model.graph)
        for name in (*recipe.ranges, *(recipe.masks or ())):
            if name not in known:
                raise FormatError(
                    f"the recipe names the tensor {name!r}, which {context.loaded.name} does not "
                    f"have. {suggest(name, known)}"
                )

    def simulate(self, recipe: Recipe, only: Collection[str] | None = None) -> Simulation:
        """Calibrate what `recipe` lacks and rewrite the model, or just the units in `only`."""
        context = self.context
        with ThreadPoolExecutor(1) as pool:
            if context.has_data and context.runtime.workers > 1 and not is_large(self.model):
                # Converting is mostly Python and calibrating mostly onnxruntime, so they overlap.
                _ = context.sample_feed  # open the data here, not on both threads
                pool.submit(self.converted, self._plan(recipe, only).opset)
            recipe, plan = self.complete(recipe, only)
        model, notes = self.converted(plan.opset)
        make = partial(self._rewritten, model, plan, recipe)
        quantized = context.cache.get("quantized", (model, plan, snapshot(recipe)), make)
        skipped = skipped_masks(plan) + [
            Skipped(name=name, reason="a weight that holds NaN or infinity, left in float")
            for name in quantized.nonfinite
        ]
        notes = [*notes, *plan_notes(plan), *self._branch_notes(recipe), *_weight_notes(quantized)]
        source, kept = context.loaded.model, set(map(name_of, model.graph.inputs))
        gone = [name for name in map(name_of, source.graph.inputs) if name not in kept]
        if gone and source.ir_version > 3:  # up to IR version 3, every weight had to be an input
            notes.append(
                f"Weights that were listed as inputs are now constants: {listing(gone, 2)}."
            )
        return Simulation(
            recipe,
            plan,
            quantized,
            notes,
            skipped,
            self.rescaled,
            self.divided,
            self.reference.model,
            self.has_calibrated,
        )

    def _branch_notes(self, recipe: Recipe) -> list[str]:
        """A note that names the branches with weights which no sample reached."""
        if not (recipe.subgraphs and self.context.has_samples):
            return []
        labels = [f"{n}/{'else' if taken else 'then'}_branch" for n, taken in self.branches.items()]
        bodies = {k: g for node in self.model.graph for k, g in labelled_bodies(node).items()}
        named = [
            label
            for label in (*labels, *(recipe.unreached or ()))
            if label in bodies and any(map(has_weight, all_nodes(bodies[label])))
        ]
        note = f"No sample reached {listing(named, 3)}. Only the weights are quantized there."
        return [note] if named else []

    def folded(self, plan: QuantPlan, model: ir.Model | None = None) -> ir.Model:
        """The float model, or else `model`, with the BatchNormalizations of `plan` folded in."""
        source = model or self.model
        names = {unit.name for unit in (*plan.units, *plan.unmeasured) if unit.weights}

        def fold() -> ir.Model:
            copy = source.clone()
            fold_norms(copy, names)
            return copy

        return self.context.cache.get(f"folded at {opset_of(source)}", (source, names), fold)

    def _rewritten(self, model: ir.Model, plan: QuantPlan, recipe: Recipe) -> Quantized:
        quantized = quantize_model(self.folded(plan, model), plan, recipe, self.weights)
        products = {u.name for u in plan.units if u.op == "MatMul" and u.inputs and u.weights}
        if recipe.placement == "fused" and products:
            source = self.context.nested
            prone = self.context.cache.get("gemm prone", source, partial(gemm_prone, source))
            sum_biases(quantized.model, products & prone)
        return quantized

    def complete(
        self, recipe: Recipe, only: Collection[str] | None = None
    ) -> tuple[Recipe, QuantPlan]:
        """Fill in a recipe's masks, branches and missing ranges. Return it with its plan."""
        graph = self.reference.model.graph
        maybe_masks = find_sentinels(graph) if recipe.masks is None else {}
        masks = sorted(mask_tensors(graph)) if recipe.masks is None else recipe.masks
        recipe = replace(recipe, masks=masks, branches=dict(self.branches))
        recipe = self._with_unreached(recipe)
        if self.context.has_samples and self._unranged(recipe, only):
            recipe = self._with_zero_inputs(recipe, only)
        quantizers, missing = self._plan(recipe, only).quantizers, self._unranged(recipe, only)
        if missing and recipe.ranges and not self.context.has_samples:
            raise DataError(
                f"the recipe has no range for {listing(q.tensor for q in missing)}. Pass "
                "samples with --data, so that they can be calibrated."
            )
        to_check = [quantizer.tensor for quantizer in quantizers if quantizer.tensor in maybe_masks]
        tensors = [quantizer.tensor for quantizer in missing]
        ranged = tensors + to_check if self.context.has_samples else tensors
        statistics: list[Statistic[Any]] = [*map(TensorRange, ranged)]
        statistics += map(TensorHistogram, tensors if recipe.calibrator != "minmax" else ())
        sums = self.calibration.gather(statistics) if statistics else {}
        self.has_calibrated |= bool(sums)
        found = {n for n in to_check if sums.get(TensorRange(n), RangeStats()).has_sentinels}
        ranges = dict(recipe.ranges)
        formats: dict[str, list[Format]] = defaultdict(list)
        for quantizer in sorted(missing, key=lambda quantizer: quantizer.format.bits):
            formats[quantizer.tensor].append(quantizer.format)
        for name in (name for name in formats if name not in found):
            narrowest, widest = formats[name][0], formats[name][-1]
            chosen = seen = sums[TensorRange(name)].range
            if histogram := sums.get(TensorHistogram(name)):
                choice = recipe.calibrator, recipe.percentile
                chosen = calibrated_range(histogram, narrowest, *choice)
            roomy = with_headroom(seen, widest)
            if narrowest.bits < widest.bits and roomy != (seen.low, seen.high):
                chosen = replace(chosen, bits=narrowest.bits, seen=roomy)
            elif chosen.seen is None and roomy != (seen.low, seen.high):
                chosen = Range(*roomy)
            ranges[name] = chosen
        is_calibrated = len(ranges) > len(recipe.ranges)
        is_allowed = self.context.given.get("stand_in")
        if is_calibrated and (self.data.random or (self.data.stand_in and not is_allowed)):
            recipe = replace(recipe, random_ranges=True)
        if is_calibrated and not self.data.random:
            recipe = replace(recipe, seen=self.context.holdout.seen(recipe.seen, self.data))
        recipe = replace(recipe, masks=[*masks, *sorted(found)], ranges=ranges)
        return recipe, self._plan(recipe, only)

    def _with_unreached(self, recipe: Recipe) -> Recipe:
        if not recipe.subgraphs or recipe.unreached is not None:
            return recipe
        reference = self.reference
        bodies = {
            k: g for node in reference.nodes for k, g in reference.bodies.graphs(node).items()
        }
        probes = {k: Runs(name_of(made[0])) for k, g in bodies.items() if (made := written(g))}
        if not (probes and (self.context.has_samples or recipe.default.activations.needs_range)):
            return replace(recipe, unreached=[])
        runs = self.calibration.gather(probes.values(), "Following the branches")
        return replace(
            recipe, unreached=[k for k, probe in probes.items() if not runs[probe].count]
        )

    def _unranged(self, recipe: Recipe, only: Collection[str] | None) -> list[ActivationQuantizer]:
        quantizers = self._plan(recipe, only).quantizers
        return [q for q in quantizers if q.format.needs_range and q.tensor not in recipe.ranges]

    def _with_zero_inputs(self, recipe: Recipe, only: Collection[str] | None) -> Recipe:
        """Record the inputs that are always zero, if a missing range depends on them."""
        fed = {spec.name for spec in self.data.inputs}
        unfed = {n: x for n, x in defaults(self.model.graph).items() if n not in fed}
        zeros = [n for n, x in unfed.items() if x.dtype.kind == "f" and x.size and not x.any()]
        zeros += self.context.holdout.index(self.data)[0].zero_inputs
        tensors = {quantizer.tensor for quantizer in self._unranged(recipe, only)} if zeros else ()
        zeros = [
            name for name in zeros if not self.placement.downstream_of([name]).isdisjoint(tensors)
        ]
        return replace(recipe, zero_inputs=sorted({*recipe.zero_inputs, *zeros}))

    @property
    def data(self) -> Dataset:
        """The samples that set the ranges."""
        return self._calib or self.context.fit

    @cached_property
    def calibration(self) -> Calibration:
        """The statistics of the float model's tensors."""
        source = self.reference, self.data, self.padding
        return self.context.cache.get("calibration", source, lambda: Calibration(*source))

    def at_opset(self, opset: int) -> ir.Model:
        """The float model at `opset` or later."""
        if opset <= opset_of(self.model):
            return self.model
        convert = partial(raise_opset, self.model, opset)
        return self.context.cache.get(f"opset {opset}", self.model, convert)

    def converted(self, opset: int) -> tuple[ir.Model, list[str]]:
        """Like `at_opset`, but checked against the original. It also returns notes for the user."""
        context, model = self.context, self.at_opset(opset)
        if model is self.model:
            return model, []
        # Adjustments add no operator whose conversion could go wrong, so one check serves them all.
        key = context.nested, context.calib if context.has_samples else context.options
        check = partial(check_conversion, context, self.model, model)
        return model, [context.cache.get(f"opset {opset} check", key, check)]

    def plan(self, recipe: Recipe) -> QuantPlan:
        """What `recipe` would quantize, as far as that shows without calibrating."""
        masks = (
            sorted(mask_tensors(self.reference.model.graph))
            if recipe.masks is None
            else recipe.masks
        )
        recipe = self._with_unreached(replace(recipe, masks=masks))
        return self._plan(self._with_zero_inputs(recipe, None), None)

    def _plan(self, recipe: Recipe, only: Collection[str] | None) -> QuantPlan:
        plan = self.placement.plan(recipe)
        if only is None:
            return plan
        return replace(plan, units=[u for u in plan.units if u.name in only], unmeasured=[])


def skipped_masks(plan: QuantPlan) -> list[Skipped]:
    """The tensors that stay in float because they are masks."""
    return [Skipped(name=name, reason="a mask, left in float") for name in plan.masks]


def plan_notes(plan: QuantPlan) -> list[str]:
    """What to tell the user about a placement."""
    notes = []
    if plan.enclosed:
        notes.append(
            f"Nodes inside a Loop, a Scan or an If that differs between samples stay in float: "
            f"{listing(plan.enclosed, 3)}. The default model quantizes them."
        )
    elif not (plan.units or plan.unmeasured):
        notes.append(
            "There is nothing to quantize: no float Conv, ConvTranspose, Gemm, MatMul or "
            "embedding is left to act on. --ops selects other operators."
        )
    if plan.passed_over:
        types = ",".join(plan.passed_over)
        notes.append(f"The weights of {types} stay in float. --ops default,{types} quantizes them.")
    if plan.joins:
        formats = " or ".join(dict.fromkeys(format.label for format in plan.joins.values()))
        notes.append(
            f"Tensors whose ranges differ too much to share an 8-bit scale are joined in "
            f"{formats}: {listing(plan.joins, 3)}."
        )
    if plan.masks:
        notes.append(
            f"Masks stay in float, or a sentinel would set their scale: {listing(plan.masks, 3)}."
        )
    return notes


def _weight_notes(quantized: Quantized) -> list[str]:
    notes = []
    if quantized.nonfinite:
        notes.append(
            f"Weights with NaN or infinity were left in float: {listing(quantized.nonfinite)}."
        )
    if widened := [row.name for row in quantized.weights if row.widened]:
        notes.append(
            f"Weight scales were widened so that the bias fits in int32: {listing(widened, 3)}."
        )
    return notes
