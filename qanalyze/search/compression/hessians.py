"""The Hessian of each weight that is compressed, also of a table and without any samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from qanalyze.calibration.collector import HessianCollector
from qanalyze.calibration.hessians import MOST_INPUTS, InputHessian, InputRequest, WeightInput
from qanalyze.codecs.coded import CHUNK
from qanalyze.context.model import ModelContext
from qanalyze.data import Batch
from qanalyze.data.split import DataSplit
from qanalyze.graph.traverse import name_of
from qanalyze.metrics.figures import Array
from qanalyze.search.compression.weights import WeightSite, input_name

HELD_BYTES = 3 << 28
_BATCH_ROWS = 1024  # input vectors that each batch adds to a Hessian
_EXAMPLE_ROWS = 768  # input vectors from the validation samples, for judging a coding
_VOCABULARY = 4096  # an input that indexes a table this long is taken for tokens
_SWAPPED_SHARE = 0.3
# A token is frequent if it makes up this share of all tokens, and occurs this many times.
_FREQUENT_SHARE = 0.0015
_FREQUENT_COUNT = 8
_MOST_FREQUENT = 1 / 512
"""At most this share of a table's rows count as frequent."""


class SiteHessians:
    """Hands out the Hessians of some sites, a group at a time."""

    def __init__(self, context: ModelContext, split: DataSplit | None) -> None:
        self._context, self._split = context, split
        self._requests: dict[str, InputRequest] = {}

    def of(self, sites: Sequence[WeightSite]) -> Iterator[Sequence[WeightSite]]:
        """Yield the sites in groups. `self[site]` works for the group that was yielded last."""
        if self._split is None:
            yield sites
            return
        rows = _BATCH_ROWS * len(self._split.fit)
        observed = sorted((site for site in sites if site.uses), key=self._depth)
        for site in observed:
            uses = tuple(WeightInput(input_name(u), u.node, u.position) for u in site.uses)
            self._requests[site.weight.name] = InputRequest(uses, site.view, rows)
        others = [site for site in sites if not site.uses]
        for ready in self._collector.gather(self._requests[s.weight.name] for s in observed):
            yield [*others, *(s for s in observed if self._requests[s.weight.name] in ready)]
            others = []

    @cached_property
    def _collector(self) -> HessianCollector:
        assert self._split is not None
        context, parts = self._context, (self._split.fit, self._split.validation)
        # A language model's text is long enough as it is.
        augment = iter if context.language else self._augmented
        return HessianCollector(
            context, context.reference, parts, HELD_BYTES, (0, _EXAMPLE_ROWS), augment=augment
        )

    def __getitem__(self, site: WeightSite) -> InputHessian:
        groups, inputs, _ = site.view.sizes
        is_table = site.is_table and self._split is not None
        request = self._requests.get(site.weight.name)
        hessian = request and self._collector[request]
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
        """The rows of the tokens that any text is full of, such as separators and articles."""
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


def _of_table(site: WeightSite) -> InputHessian:
    """For an embedding, Σrrᵀ over its rows r: errors matter most where the rows vary most."""
    columns = site.view.matrices(site.weight.array)[0]
    hessian = np.zeros((len(columns), len(columns)), np.float32)
    step = max(CHUNK // len(columns), _BATCH_ROWS)
    for start in range(0, columns.shape[1], step):
        part = columns[:, start : start + step].astype(np.float32)
        hessian += part @ part.T
    return InputHessian(np.ones((1, len(columns))), hessian[None])
