"""Running many variants of a model for the price of the parts in which they differ.

The graph is a row of slots: one for each quantized node, and one for each stretch between two. A
variant says what runs in some of the slots. For each batch the base variant runs once, and each
other variant branches off at the first slot where it differs.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from threading import Event
from typing import Any

from qanalyze.analysis.outputs import as_array
from qanalyze.analysis.sensitivity.cases import Case, Cases, Outcome
from qanalyze.analysis.sensitivity.padding import needed_tokens, shortened
from qanalyze.analysis.sensitivity.pieces import Piece, Pieces
from qanalyze.analysis.simulate import Simulator
from qanalyze.errors import DataError
from qanalyze.execute.program import Program
from qanalyze.execute.segment import is_random
from qanalyze.graph.traverse import ancestors, name_of, writes
from qanalyze.graph.weights import constant
from qanalyze.metrics.sums import ErrorSums
from qanalyze.progress import track
from qanalyze.quant.placement import Placed
from qanalyze.quant.recipe import Recipe

Variant = Mapping[str, Sequence[Piece]]
"""By node name, what runs in that node's slot. Every other slot runs in float."""

_PARALLEL_BYTES = 1 << 30
_MOST_NODES = 128
"""In one slot."""


class Bench:
    """The float model of a simulator, in slots."""

    def __init__(
        self,
        simulator: Simulator,
        nodes: Collection[str],
        outputs: Sequence[str],
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`nodes` get slots of their own. `check` is called often, and may raise to stop a run."""
        self.pieces = Pieces(simulator, outputs)
        self._check = check
        reference = simulator.reference
        self._random = any(map(is_random, reference.nodes))
        self._workers = 1 if self._random else reference.runtime.workers
        self._floats: list[tuple[Piece, ...]] = []
        self._slots: dict[str, int] = {}
        program = Program(reference.model, reference.runtime)
        program.fold(outputs)
        stored = {name: constant(reference.values[name]) for name in outputs}
        self._constants = program.constants | {n: a for n, a in stored.items() if a is not None}
        needed = set(ancestors(reference.values[name] for name in outputs))
        units = [unit for unit in simulator.placement.units if unit.head in needed]
        slots = groupby(
            enumerate(units), lambda at: at[1].name if at[1].name in nodes else at[0] // _MOST_NODES
        )
        for key, run in slots:
            members = [node for _, unit in run for node in unit.nodes]
            inside = set(members)
            wanted = [
                name_of(value)
                for node in members
                for value in writes(node)
                if value.name in outputs or not inside.issuperset(value.consumers())
            ]
            if (segment := program.extend(wanted, only=True)) is not None:
                if isinstance(key, str):
                    self._slots[key] = len(self._floats)
                self._floats.append((Piece(segment),))
        last = {
            name: slot
            for slot, (piece,) in enumerate(self._floats)
            for name in (*piece.segment.inputs, *piece.segment.outputs)
        }
        self._drops: list[list[str]] = [[] for _ in self._floats]
        for name in last.keys() - set(outputs):
            self._drops[last[name]].append(name)

    def reaches(self, node: str) -> bool:
        """Whether a node can affect the outputs."""
        return node in self._slots

    def in_float(self, node: str) -> Sequence[Piece]:
        """What runs in a node's slot if a variant says nothing."""
        return self._floats[self._slots[node]]

    def variant(self, units: Sequence[Placed], recipe: Recipe) -> Variant:
        """The variant in which just these units are quantized."""
        self._check()
        return {u.name: (self.pieces.placed(u, recipe),) for u in units if self.reaches(u.name)}

    def measure(
        self,
        base: Variant,
        variants: Sequence[Variant],
        cases: Cases,
        label: str,
        witness: Variant | None = None,
    ) -> list[Outcome]:
        """The outcome of each variant. They should differ little from `base`.

        Where `witness` gives the very same figures without a batch's trailing padding, that batch
        runs without it from then on.
        """
        trunk = self._row(base)
        branches: dict[int, list[tuple[int, list[tuple[Piece, ...]]]]] = defaultdict(list)
        for index, row in enumerate(map(self._row, variants)):
            differing = (slot for slot, own in enumerate(row) if own != trunk[slot])
            branches[next(differing, len(row))].append((index, row))
        stop = Event()

        def one(case: Case) -> tuple[dict[int, list[ErrorSums]], int]:
            first = case.frame.batch.first
            if witness is not None and first not in cases.lengths:
                cases.lengths[first] = self._length(self._row(witness), case, cases)
            length = cases.lengths.get(first)
            values = {**self._constants, **shortened(case.frame, length)}
            if self._random:  # the truth must come from the same draws
                made = self._run(self._floats, dict(values), 0)
                truth = {name: as_array(made[name]) for name in case.truth}
                case = replace(case, truth=truth)
            found, most = {}, 0
            for slot in range(max(branches) + 1):
                for index, row in branches.get(slot, ()):
                    self._check()
                    if stop.is_set():
                        return {}, 0
                    found[index] = cases.compare(case, self._run(row, dict(values), slot), length)
                self._run(trunk[: slot + 1], values, slot)
                if slot in branches:
                    most = max(most, sum(getattr(own, "nbytes", 0) for own in values.values()))
            return found, most

        totals = [[ErrorSums(per_channel=False) for _ in cases.names] for _ in variants]
        errors: list[list[float]] = [[] for _ in variants]
        done = track(self._each(one, iter(cases), stop), label, len(cases)) if variants else ()
        for found in done:
            for index, sums in found.items():
                if len(variants) == 1:
                    errors[index].append(sum(own.noise for own in sums))
                for total, own in zip(totals[index], sums, strict=True):
                    total.merge(own)
        return list(map(Outcome, totals, errors))

    def _length(self, row: Sequence[Sequence[Piece]], case: Case, cases: Cases) -> int | None:
        def noises(length: int | None) -> list[tuple[float, float | None]]:
            values = self._run(row, {**self._constants, **shortened(case.frame, length)}, 0)
            return [(sums.noise, sums.qsnr) for sums in cases.compare(case, values, length)]

        if (length := needed_tokens(case.frame)) is None or self._random:
            return None
        try:
            return length if noises(length) == noises(None) else None
        except DataError:  # the model needs its full length
            return None

    def _row(self, variant: Variant) -> list[tuple[Piece, ...]]:
        row = list(self._floats)
        for name, pieces in variant.items():
            row[self._slots[name]] = tuple(pieces)
        return row

    def _run(
        self, row: Sequence[Sequence[Piece]], values: dict[str, Any], start: int
    ) -> dict[str, Any]:
        for slot in range(start, len(row)):
            for piece in row[slot]:
                values.update(piece.run(values))
            for name in self._drops[slot]:
                values.pop(name, None)
        return values

    def _each(
        self, one: Callable[[Case], tuple[Any, int]], cases: Iterator[Case], stop: Event
    ) -> Iterator[Any]:
        """The results in order. Batches run side by side as far as their live tensors allow."""
        running: deque[Future[tuple[Any, int]]] = deque()
        room = min(self._workers, 2)
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                for case in cases:
                    running.append(pool.submit(one, case))
                    while len(running) >= room:
                        found, size = running.popleft().result()
                        room = max(1, min(2 * self._workers, _PARALLEL_BYTES // (2 * size + 1)))
                        yield found
                while running:
                    yield running.popleft().result()[0]
            finally:
                stop.set()
