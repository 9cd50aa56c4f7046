"""The output's QSNR with chosen nodes, or groups of them, quantized."""

import re
from collections.abc import Mapping, Sequence

from qanalyze.data.split import evenly_spaced
from qanalyze.errors import UnknownNameError, suggest
from qanalyze.evaluate.evaluator import Evaluator
from qanalyze.evaluate.references import ReferenceOutputs
from qanalyze.evaluate.screening import estimate_noises
from qanalyze.evaluate.variants import VariantRunner
from qanalyze.progress import track
from qanalyze.quant.adjust import restore_rescaled
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.rewrite import quantize_model
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe
from qanalyze.rewrite.branches import inline_branches

Units = Sequence[NodeQuantConfig]
_SCREENED_BATCHES = 8
_PART = re.compile(r"[/.]*[^/.]+")
_DEPTH = re.compile(r"(?:prefix[:=])?([1-9]\d{0,3})")


class UnitTrials:
    """Runs only the stages that differ, or each model whole if stages would change its values."""

    def __init__(
        self,
        simulator: Simulator,
        recipe: Recipe,
        plan: QuantPlan,
        evaluator: Evaluator,
        *,
        exact: bool,
    ) -> None:
        """Stages round a float16 model's tensors more often.

        With `exact`, such a model runs whole.
        """
        self._simulator, self._recipe, self._evaluator = simulator, recipe, evaluator
        context, reference = simulator.context, simulator.reference
        whole = (
            (exact and reference.has_float16)
            or simulator.branches != context.branches
            or not simulator.rescaled.keys().isdisjoint(evaluator.tensors)
        )
        nodes = {unit.name for unit in plan.units}
        self._runner = None if whole else VariantRunner(simulator, nodes, evaluator.tensors)
        self._references = ReferenceOutputs(evaluator, context.data, keep=False)

    def measure(self, base: Units, variants: Sequence[Units], label: str) -> list[float | None]:
        """The worst output's QSNR under each variant. They should differ little from `base`."""
        if (runner := self._runner) is None:
            return [self._whole(units) for units in track(variants, label)]
        made = [runner.variant(units, self._recipe) for units in variants]
        trunk = runner.variant(base, self._recipe)
        evaluations = runner.measure(trunk, made, self._references, label, trunk or None)
        return [evaluation.qsnr for evaluation in evaluations]

    @property
    def can_estimate(self) -> bool:
        return self._runner is not None

    def estimate(self, variants: Mapping[str, Units]) -> dict[str, float]:
        """The output noise with just these units quantized, as screening estimates it."""
        runner = self._runner
        assert runner is not None
        made = {
            k: runner.variant(units, self._recipe)
            for k, units in track(variants.items(), "Planning")
        }
        some = self._references.subset(evenly_spaced(len(self._references), _SCREENED_BATCHES))
        return estimate_noises(runner, made, some)

    def _whole(self, units: Units) -> float | None:
        simulator, context = self._simulator, self._simulator.context
        plan = QuantPlan(list(units), [])
        source = simulator.at_opset(plan.opset)
        model = quantize_model(source, plan, self._recipe, simulator.weights).model
        flat = inline_branches(model, context.branches)
        flat = restore_rescaled(flat, simulator.rescaled, self._evaluator.tensors)
        return self._evaluator.measure(flat, context.data, optimize=False).qsnr


def group_nodes(
    units: Sequence[NodeQuantConfig], rules: Sequence[str]
) -> dict[str, list[NodeQuantConfig]]:
    """Group units by `rules`.

    Without a rule, or outside the given prefixes, each is its own group.
    """
    names = [unit.name for unit in units]
    rule = rules[0] if len(rules) == 1 else ""
    if rule in ("op", "type"):
        keys = [unit.op for unit in units]
    elif rule == "prefix":
        keys = [_block(name) for name in names]
    elif depth := _DEPTH.fullmatch(rule):
        keys = ["".join(_PART.findall(name)[: int(depth[1])]) or name for name in names]
    else:
        prefixes = sorted((given.rstrip("*") for given in rules), key=len, reverse=True)
        for prefix in prefixes:
            if not any(_starts(name, prefix) for name in names):
                raise UnknownNameError(
                    f"--group {prefix!r} is not op, prefix or prefix:N, and no quantized node's "
                    f"name starts with it. {suggest(prefix, map(_block, names))}"
                )
        keys = [next((p for p in prefixes if _starts(name, p)), name) for name in names]
    groups: dict[str, list[NodeQuantConfig]] = {}
    for key, unit in zip(keys, units, strict=True):
        groups.setdefault(key, []).append(unit)
    return groups


def _starts(name: str, prefix: str) -> bool:
    """Whether a name starts with a prefix, where layer.1 is no prefix of layer.10."""
    joint = name[len(prefix) - 1 : len(prefix) + 1]
    return name.startswith(prefix) and not (len(joint) == 2 and joint.isdigit())


def _block(name: str) -> str:
    """A name up to its first numbered part, as /encoder/layer.0, or else its first part."""
    parts = _PART.findall(name) or [name]
    numbered = (at for at, part in enumerate(parts[:-1]) if any(map(str.isdigit, part)))
    return "".join(parts[: next(numbered, 0) + 1])
