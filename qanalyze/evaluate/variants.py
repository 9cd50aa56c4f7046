"""Running many variants of a model for the price of the parts in which they differ.

Each quantized node is a stage of the resuming executor, and so is each stretch between two. A
variant says what runs in some of the stages. For each batch the base variant runs once, and each
other variant branches off at the first stage where it differs.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from threading import Event

from qanalyze.errors import OptionError, listing
from qanalyze.evaluate.evaluation import Evaluation
from qanalyze.evaluate.references import ReferenceBatch, ReferenceOutputs
from qanalyze.evaluate.sessions import NodeSessions
from qanalyze.execute.resuming import NodeSession, ResumingExecutor, Stages
from qanalyze.graph.traverse import ancestors, name_of, written
from qanalyze.parallel import in_parallel
from qanalyze.progress import track
from qanalyze.quant.plan import NodeQuantConfig, QuantPlan
from qanalyze.quant.simulate import Simulator
from qanalyze.recipes.recipe import Recipe
from qanalyze.rewrite.fusion import foldable_norm

Variant = Mapping[str, NodeSession]
"""By node name, what runs in that node's stage. Every other stage runs in float."""

_MOST_NODES = 128
"""The most nodes in one stage."""


class VariantRunner:
    """Measures variants of a simulator's float model."""

    def __init__(
        self,
        simulator: Simulator,
        nodes: Collection[str],
        outputs: Sequence[str],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`nodes` get stages of their own. `check` is called often, and may raise to stop a run."""
        self.sessions = NodeSessions(simulator, outputs)
        self.check = check
        reference = simulator.reference
        self._workers = simulator.context.weight_workers
        self._stage_of: dict[str, int] = {}
        self._owner = {name: name_of(top) for name, top in simulator.placement.holder.items()}
        """The If, Loop or Scan that each inner node lies in. The node runs in that one's stage."""
        nodes = {self._owner.get(name, name) for name in nodes}
        needed = set(ancestors(reference.values[name] for name in outputs))
        units = enumerate(unit for unit in simulator.placement.units if unit.head in needed)
        cuts: list[list[str]] = []
        for key, run in groupby(
            units, lambda at: at[1].name if at[1].name in nodes else at[0] // _MOST_NODES
        ):
            members = dict.fromkeys(node for _, unit in run for node in unit.nodes)
            if isinstance(key, str):
                self._stage_of[key] = len(cuts)
            made = written(members)
            used = (v for v in made if v.name in outputs or set(v.consumers()) - members.keys())
            cuts.append(list(map(name_of, used)))
        self.executor = ResumingExecutor.with_cuts(
            reference.model, reference.runtime, cuts, outputs
        )

    def reaches(self, node: str) -> bool:
        """Whether a node can affect the outputs."""
        return self._owner.get(node, node) in self._stage_of

    def stage_of(self, node: str) -> int:
        """The stage in which a node runs."""
        return self._stage_of[self._owner.get(node, node)]

    def span(self, variant: Variant) -> tuple[int, int]:
        """The first and the last stage that a variant changes."""
        stages = [self._stage_of[name] for name in variant]
        return min(stages), max(stages)

    def variant(self, units: Sequence[NodeQuantConfig], recipe: Recipe) -> Variant:
        """The variant in which just these units are quantized."""
        self.check()
        staged = defaultdict(list)
        for unit in (unit for unit in units if self.reaches(unit.name)):
            staged[self._owner.get(unit.name, unit.name)].append(unit)
        made = in_parallel(
            lambda name, _: self.sessions.of_units(name, staged[name], recipe),
            staged,
            self._workers if len(staged) > 1 else 1,
        )
        return dict(zip(staged, made, strict=True))

    def measure(
        self,
        base: Variant,
        variants: Sequence[Variant],
        references: ReferenceOutputs,
        label: str,
        padding_check: Variant | None = None,
    ) -> list[Evaluation]:
        """The evaluation of each variant. They should differ little from `base`.

        A batch loses its trailing padding if that changes no figure of the variant `padding_check`.
        """
        executor, base_stages, by_batch = self.executor, self.stages(base), len(variants) == 1
        branches: dict[int, list[tuple[int, Stages]]] = defaultdict(list)
        for index, stages in enumerate(map(self.stages, variants)):
            differing = (at for at, stage in enumerate(stages) if stage != base_stages[at])
            branches[next(differing, len(stages))].append((index, stages))
        stop, sizes = Event(), list[int]()

        def run(batch: ReferenceBatch, worker: int) -> dict[int, Evaluation]:
            if padding_check is not None:
                references.check_padding(
                    batch, partial(executor.run, stages=self.stages(padding_check))
                )
            feed = references.feed(batch)
            values, reached, found, size = executor.start(feed), 0, {}, 0
            for cut in sorted(branches):
                values, reached = executor.resume(values, reached, cut, base_stages), cut
                size = max(size, sum(getattr(value, "nbytes", 0) for value in values.values()))
                for index, stages in branches[cut]:
                    self.check()
                    if not stop.is_set():
                        outputs = executor.resume(values, cut, stages=stages)
                        found[index] = references.compare(batch, outputs, by_batch=by_batch)
            sizes[:] = [size]
            return found

        def room() -> int:
            return (
                references.evaluator.context.runtime.parallel_bytes // (2 * sizes[0] + 1)
                if sizes
                else 2
            )

        totals = [references.evaluator.start(by_batch=by_batch) for _ in variants]
        done = in_parallel(run, references, executor.workers, room=room, stop=stop)
        with closing(done):
            if variants:
                for found in track(done, label, len(references)):
                    for index, evaluation in found.items():
                        totals[index].merge(evaluation)
        return totals

    def stages(self, variant: Variant) -> Stages:
        """The session that runs in each stage under a variant."""
        changed = {self._stage_of[name]: session for name, session in variant.items()}
        return [changed.get(at, session) for at, session in enumerate(self.executor.stages)]


def require_kept(simulator: Simulator, plan: QuantPlan, names: Sequence[str]) -> None:
    """Refuse to judge a tensor that the quantized model does not have."""
    weighted = {unit.name for unit in plan.units if unit.weights}
    heads = (unit.head for unit in simulator.placement.units if unit.name in weighted)
    folded = {name_of(head.outputs[0]) for head in heads if foldable_norm(head)}
    if lost := [n for n in names if n in folded or n not in simulator.reference.values]:
        raise OptionError(
            f"--output picks {listing(lost, 3)}, which the quantized model folds away, rescales or "
            "does not reach. Pick a later tensor."
        )
