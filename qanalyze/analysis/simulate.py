"""Making the quantized model of a recipe: what `stats` measures and `quantize` writes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from qanalyze.analysis.calibrate import Seen, watch
from qanalyze.analysis.conversion import check_conversion
from qanalyze.analysis.result import Skipped
from qanalyze.analysis.subject import Subject
from qanalyze.data import Dataset
from qanalyze.errors import DataError, FormatError, listing, suggest
from qanalyze.execute.program import Reference
from qanalyze.graph.masks import mask_tensors, may_hold_sentinels
from qanalyze.graph.traverse import values_by_name
from qanalyze.quant.adjust import Rescaled, apply_adjustments
from qanalyze.quant.placement import Placement, Plan
from qanalyze.quant.recipe import Recipe
from qanalyze.quant.rewrite import Quantized, WeightCache, quantize_model
from qanalyze.rewrite.branches import inline_branches
from qanalyze.rewrite.opset import opset_of, raise_opset


@dataclass(frozen=True)
class Simulation:
    """A quantized model, with the complete recipe that makes it again."""

    recipe: Recipe
    plan: Plan
    quantized: Quantized
    notes: list[str]
    skipped: list[Skipped]
    rescaled: dict[str, Rescaled]
    """The float model's tensors that the recipe's adjustments have replaced."""

    @property
    def model(self) -> ir.Model:
        """The model to write."""
        return self.quantized.model


class Simulator:
    """Quantizes one model by many recipes, which share the first one's branches and adjustments.

    Ranges, converted models and encoded weights are kept from one recipe to the next.
    """

    def __init__(self, subject: Subject, recipe: Recipe, calib: Dataset | None = None) -> None:
        """`calib` sets the ranges in place of the subject's calibration data."""
        self.subject, self._calib = subject, calib
        self.branches = subject.branches if recipe.branches is None else recipe.branches
        adjusted = apply_adjustments(subject.nested, recipe.adjustments)
        self.rescaled = adjusted.rescaled
        self.model = adjusted.model
        """The float model that is quantized."""
        free = subject.has_branches and recipe.branches is not None
        same_nodes = not free or (subject.has_data and subject.branches == self.branches)
        self.reference = (
            subject.reference
            if same_nodes and not recipe.adjustments
            else Reference(inline_branches(self.model, self.branches), subject.runtime)
        )
        self.placement = Placement(self.reference)
        self.seen: dict[str, Seen] = {}
        self._converted: dict[int, tuple[ir.Model, list[str]]] = {}
        self.weights = WeightCache()
        known = values_by_name(self.model.graph)
        for name in (*recipe.ranges, *(recipe.masks or ())):
            if name not in known:
                raise FormatError(
                    f"the recipe names the tensor {name!r}, which {subject.loaded.name} does not "
                    f"have. {suggest(name, known)}"
                )

    def simulate(self, recipe: Recipe, only: Collection[str] | None = None) -> Simulation:
        """Calibrate what `recipe` lacks and rewrite the model, or just the units in `only`."""
        recipe, plan = self.complete(recipe, only)
        model, notes = self.converted(plan.opset)
        quantized = quantize_model(model, plan, recipe, self.weights)
        skipped = [Skipped(name=name, reason="a mask, left in float") for name in plan.masks]
        skipped += [
            Skipped(name=name, reason="a weight that holds NaN or infinity, left in float")
            for name in quantized.nonfinite
        ]
        notes = [*notes, *plan_notes(plan), *_weight_notes(quantized)]
        return Simulation(recipe, plan, quantized, notes, skipped, self.rescaled)

    def complete(self, recipe: Recipe, only: Collection[str] | None = None) -> tuple[Recipe, Plan]:
        """`recipe` with its masks, its branches and every range that it needs, and its plan."""
        graph = self.reference.model.graph
        suspects = may_hold_sentinels(graph) if recipe.masks is None else set()
        masks = sorted(mask_tensors(graph)) if recipe.masks is None else recipe.masks
        recipe = replace(recipe, masks=masks, branches=self.branches)
        taps = self._plan(recipe, only).taps
        missing = [t for t in taps if t.format.needs_range and t.tensor not in recipe.ranges]
        if missing and recipe.ranges and not self.subject.has_data:
            raise DataError(
                f"the recipe has no range for {listing(tap.tensor for tap in missing)}. Pass "
                "samples with --data, so that they can be calibrated."
            )
        doubtful = [tap.tensor for tap in taps if tap.tensor in suspects]
        wanted = [tap.tensor for tap in missing] + (doubtful if self.subject.has_data else [])
        self.watch(wanted, histograms=recipe.calibrator != "minmax")
        found = {name for name in doubtful if name in self.seen and self.seen[name].has_sentinels}
        ranges = dict(recipe.ranges)
        for tap in sorted(missing, key=lambda tap: tap.format.bits):
            if tap.tensor not in ranges and tap.tensor not in found:
                seen = self.seen[tap.tensor]
                ranges[tap.tensor] = seen.range(tap.format, recipe.calibrator, recipe.percentile)
        recipe = replace(recipe, masks=[*masks, *sorted(found)], ranges=ranges)
        return recipe, self._plan(recipe, only)

    def watch(self, tensors: Sequence[str], *, histograms: bool) -> None:
        """Put these tensors in `seen`, with one pass over the calibration data if any is new."""
        known = {n for n, seen in self.seen.items() if seen.histogram is not None or not histograms}
        if new := [name for name in tensors if name not in known]:
            calib, mask = self._calib or self.subject.calib, self.subject.mask
            self.seen |= watch(self.reference, new, calib, mask, histograms=histograms)

    def converted(self, opset: int) -> tuple[ir.Model, list[str]]:
        """The float model at `opset` or later, and what to tell the user about that."""
        if opset <= opset_of(self.model):
            return self.model, []
        if opset not in self._converted:
            model = raise_opset(self.model, opset)
            self._converted[opset] = model, [check_conversion(self.subject, self.model, model)]
        return self._converted[opset]

    def _plan(self, recipe: Recipe, only: Collection[str] | None) -> Plan:
        plan = self.placement.plan(recipe)
        return (
            plan if only is None else replace(plan, units=[u for u in plan.units if u.name in only])
        )


def plan_notes(plan: Plan) -> list[str]:
    """What to tell the user about a placement."""
    notes = []
    if plan.enclosed:
        notes.append(
            f"Nodes inside a Loop, a Scan or an If that differs between samples stay in float: "
            f"{listing(plan.enclosed, 3)}. For an If, pass samples that all take one branch. "
            "compress-weights reaches weights at any depth."
        )
    elif not plan.units:
        notes.append(
            "There is nothing to quantize: no float Conv, ConvTranspose, Gemm, MatMul or "
            "embedding is left to act on. --ops selects other operators."
        )
    if plan.passed_over:
        types = ",".join(plan.passed_over)
        notes.append(f"The weights of {types} stay in float. --ops default,{types} quantizes them.")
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
