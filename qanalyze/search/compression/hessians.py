"""The Hessian of each weight: all at once if they fit in memory, or else a few layers at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from qanalyze.calibration.hessians import (
    MOST_INPUTS,
    MOST_ROWS,
    HessianSums,
    InputHessian,
    LayerInputs,
)
from qanalyze.codecs.coded import CHUNK
from qanalyze.context.model import ModelContext
from qanalyze.data import Batch, Dataset
from qanalyze.data.split import DataSplit
from qanalyze.execute.layerwise import by_layer
from qanalyze.graph.traverse import name_of
from qanalyze.memory import release_memory
from qanalyze.metrics.figures import Array
from qanalyze.search.compression.weights import WeightSite, input_name

HELD_BYTES = 3 << 28
"""If all take more than this, an eighth of it is gathered at a time, and none is kept."""
_EXAMPLE_ROWS = 768
_VOCABULARY = 4096  # an input that indexes a table this long is taken for tokens
_SWAPPED_SHARE = 0.3
_FREQUENT_SHARE, _FREQUENT_COUNT, _MOST_FREQUENT = 0.0015, 8, 1 / 512
"""Of all tokens, their number, and the share of a table's rows."""


class HessianCollector:
    """Hands out the Hessians of some sites, a group at a time."""

    def __init__(self, context: ModelContext, split: DataSplit | None) -> None:
        self._context, self._split = context, split
        self._held: dict[str, InputHessian] = {}

    def of(self, sites: Sequence[WeightSite]) -> Iterator[Sequence[WeightSite]]:
        """Yield the sites in groups. `self[site]` works for those of the group in hand."""
        observed = [site for site in sites if site.uses and self._split is not None]
        if all(site.weight.name in self._held for site in observed):
            yield sites
            return
        self._held = {}
        readers: dict[tuple[Any, ...], list[WeightSite]] = {}
        for site in sorted(observed, key=self._depth):
            readers.setdefault(_input_key(site), []).append(site)
        fits = sum(_held_bytes(same[0]) for same in readers.values()) <= HELD_BYTES
        room = HELD_BYTES if fits else HELD_BYTES // 8
        groups: list[list[WeightSite]] = []
        for first, *_ in readers.values():
            if not groups or sum(map(_held_bytes, [*groups[-1], first])) > room:
                groups.append([])
            groups[-1].append(first)
        others = [site for site in sites if not site.uses]
        for found in self._gather(groups):
            self._held = {site.weight.name: found[key] for key in found for site in readers[key]}
            yield [*others, *(site for key in found for site in readers[key])]
            others = []
            if not fits:
                self._held = {}
                found.clear()
                release_memory()

    def __getitem__(self, site: WeightSite) -> InputHessian:
        groups, inputs, _ = site.view.sizes
        is_table = site.is_table and self._split is not None
        hessian = self._held.get(site.weight.name)
        if hessian is None and is_table and inputs <= MOST_INPUTS:
            hessian = _of_table(site)
        hessian = hessian or InputHessian(np.ones((groups, inputs)))
        return replace(hessian, frequent=self._frequent(site)) if is_table else hessian

    def _depth(self, site: WeightSite) -> int:
        return max(self._places[input_name(use)] for use in site.uses)

    @cached_property
    def _places(self) -> dict[str, int]:
        nodes = self._context.reference.nodes
        return defaultdict(int, {name_of(v): at for at, n in enumerate(nodes) for v in n.outputs})

    def _frequent(self, site: WeightSite) -> Array | None:
        """The rows of a vocabulary that any text is full of, such as separators and articles."""
        assert self._split is not None
        rows = site.view.sizes[2]
        names = [spec.name for spec in self._context.inputs if spec.index_limit == rows]
        if rows < _VOCABULARY or not names:
            return None
        counts = np.zeros(rows, np.int64)
        for ids in (batch.feed[name] for batch in self._split.fit for name in names):
            counts += np.bincount(np.ravel(ids).astype(np.intp) % rows, minlength=rows)
        most = np.argsort(-counts, kind="stable")[: int(_MOST_FREQUENT * rows)]
        return np.asarray(
            most[counts[most] >= max(_FREQUENT_SHARE * counts.sum(), _FREQUENT_COUNT)]
        )

    def _gather(
        self, groups: Sequence[Sequence[WeightSite]]
    ) -> Iterator[dict[tuple[Any, ...], InputHessian]]:
        assert self._split is not None
        context, rng = self._context, np.random.default_rng(0)
        sums = {_input_key(site): HessianSums(site.view) for group in groups for site in group}

        def inputs(group: Sequence[WeightSite], examples: int) -> list[LayerInputs]:
            return [
                LayerInputs(
                    input_name(u), u.node, u.position, s.view, sums[_input_key(s)], rng, examples
                )
                for s in group
                for u in s.uses
            ]

        def sweep(data: Dataset, examples: int) -> Iterator[None]:
            observers = [inputs(group, examples) for group in groups]
            return by_layer(context.reference, data, context.padding, observers, augment=augment)

        # A language model's text is long enough as it is.
        augment = iter if context.language else self._augmented
        fit, validation = self._split.fit, self._split.validation
        rows = max(_EXAMPLE_ROWS // sum(1 for _ in augment(validation)), 1)
        for group, *_ in zip(groups, sweep(fit, 0), sweep(validation, rows), strict=True):
            yield {key: sums[key].finish() for key in map(_input_key, group)}

    def _augmented(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Each batch, and then a copy with some tokens swapped for random ones.

        A few samples of one kind of text leave most of the vocabulary unseen, and feedback would
        push errors into just the directions that other text uses.
        """
        limits = {spec.name: spec.index_limit or 0 for spec in self._context.inputs}
        rng = np.random.default_rng(0)
        for batch in batches:
            yield batch
            swapped = {}
            for name, ids in batch.feed.items():
                if limits[name] >= _VOCABULARY and isinstance(ids, np.ndarray):
                    other = rng.integers(limits[name], size=ids.shape).astype(ids.dtype)
                    swapped[name] = np.where(rng.random(ids.shape) < _SWAPPED_SHARE, other, ids)
            if swapped:
                yield replace(batch, feed=batch.feed | swapped)


def _held_bytes(site: WeightSite) -> int:
    groups, inputs, _ = site.view.sizes
    rows = (inputs if inputs <= MOST_INPUTS else 0) + MOST_ROWS + _EXAMPLE_ROWS
    return 4 * groups * inputs * rows


def _of_table(site: WeightSite) -> InputHessian:
    """For an embedding, Σrrᵀ over its rows r: errors matter most where the rows vary most."""
    columns = site.view.matrices(site.weight.array)[0]
    hessian = np.zeros((len(columns), len(columns)), np.float32)
    step = max(CHUNK // len(columns), MOST_ROWS)
    for start in range(0, columns.shape[1], step):
        part = columns[:, start : start + step].astype(np.float32)
        hessian += part @ part.T
    return InputHessian(np.ones((1, len(columns))), hessian[None])


def _input_key(site: WeightSite) -> tuple[Any, ...]:
    """Equal for weights that multiply the same vectors, such as those of queries and keys."""
    if all(use.node.op_type == "MatMul" for use in site.uses):
        return tuple((input_name(use), use.position) for use in site.uses)
    return (site.weight.name,)
