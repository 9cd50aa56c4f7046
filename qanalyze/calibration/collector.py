"""Gathering the Hessians of many weights: all at once if they fit, or a few layers at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qanalyze.calibration.hessians import HessianSums, InputHessian, InputRequest, WeightInput
from qanalyze.context.model import ModelContext
from qanalyze.data import Batch, Dataset
from qanalyze.execute.frame import Frame
from qanalyze.execute.layerwise import by_layer
from qanalyze.execute.observer import REFERENCE, Key, Observer
from qanalyze.execute.paired import without_padding
from qanalyze.execute.program import Reference
from qanalyze.memory import release_memory

_GROUPS = 6
"""If the Hessians do not all fit in `held_bytes`, each group gets that budget divided by this."""


@dataclass(eq=False)
class HessianCollector:
    """Gathers the Hessians and the example inputs for the weights of one float model."""

    context: ModelContext
    reference: Reference
    parts: tuple[Dataset, Dataset]
    """The training samples, which give the Hessians, and the validation samples."""
    held_bytes: int
    """If all the results take no more than this, they are kept for later requests."""
    examples: tuple[int, int]
    """The number of example vectors to take from each part."""
    check: Callable[[], None] = lambda: None
    augment: Callable[[Dataset], Iterable[Batch]] = iter
    """A function that yields the batches of a part, and may add more of its own."""

    def __post_init__(self) -> None:
        self._held: dict[Any, InputHessian] = {}
        self._requests: dict[Any, InputRequest] = {}

    def __getitem__(self, request: InputRequest) -> InputHessian:
        """The result for a request that `gather` has just yielded."""
        return self._held[request.key]

    def gather(self, requests: Iterable[InputRequest]) -> Iterator[list[InputRequest]]:
        """Yield the requests in groups, as they become ready. They should be in graph order."""
        listed = list(requests)
        if all(map(self.holds, listed)):
            yield listed
            return
        self._requests = {request.key: request for request in sorted(listed, key=lambda r: r.rows)}
        ordered = [self._requests[key] for key in dict.fromkeys(request.key for request in listed)]
        sizes = [
            request.hessian_bytes + request.example_bytes(sum(self.examples)) for request in ordered
        ]
        fits = sum(sizes) <= self.held_bytes
        groups: list[list[HessianSums]] = []
        room = 0
        for request, size in zip(ordered, sizes, strict=True):
            if not groups or size > room:
                groups.append([])
                room = self.held_bytes if fits else self.held_bytes // _GROUPS
            groups[-1].append(HessianSums(request))
            room -= size
        # The examples alone are often small enough to keep, which saves a later step a run.
        keeps_examples = (
            sum(r.example_bytes(sum(self.examples)) for r in ordered) <= self.held_bytes
        )
        self._held = {}
        runs = [self._run(groups, part) for part in (0, 1)]
        for group, *_ in zip(groups, *runs, strict=True):
            keys = {sums.request.key for sums in group}
            self._held |= {sums.request.key: sums.finish() for sums in group}
            yield [request for request in listed if request.key in keys]
            if not fits:
                lighter = {k: replace(x, covariance=None, rows=0) for k, x in self._held.items()}
                self._held = lighter if keeps_examples and self.examples[0] else {}
                del lighter
                release_memory(collect=False)

    def holds(self, request: InputRequest) -> bool:
        """Whether an earlier request has left all that this one asks for."""
        if request.key not in self._held or not request.rows:
            return request.key in self._held
        earlier = self._requests[request.key]
        is_enough = earlier.rows >= request.rows and earlier.widest >= request.widest
        return is_enough and self[request].rows > 0

    def _run(self, groups: Sequence[Sequence[HessianSums]], part: int) -> Iterator[None]:
        context = self.context
        observers = [
            [self._observer(sums, use, part) for sums in group for use in sums.request.uses]
            for group in groups
        ]

        def frames(data: Dataset) -> Iterator[Frame]:
            made = (Frame(batch, context.padding) for batch in self.augment(data))
            return (without_padding(context.reference, x, context.outputs()) for x in made)

        return by_layer(self.reference, self.parts[part], frames, observers, self.check)

    def _observer(self, sums: HessianSums, use: WeightInput, part: int) -> "_InputObserver":
        batches = len(self.parts[part])
        rows, examples = 0 if part else sums.request.rows, self.examples[part]
        return _InputObserver(sums, use, part, -(-rows // batches), -(-examples // batches))


@dataclass(frozen=True, eq=False)
class _InputObserver(Observer[None]):
    """Adds `rows` vectors of each batch to a Hessian, and keeps `examples` of them."""

    total: HessianSums
    use: WeightInput
    part: int
    rows: int
    examples: int

    @property
    def keys(self) -> Sequence[Key]:
        return [(REFERENCE, self.use.tensor)]

    def start(self) -> None:
        return None

    def add(self, sums: None, values: Sequence[Any], frame: Frame) -> None:
        if not values[0].size:
            return
        found = self.total.request.sample(self.use, values[0], frame, max(self.rows, self.examples))
        if self.rows:
            self.total.add(found)
        if self.examples:
            stride = max(found.shape[1] // self.examples, 1)
            self.total.keep(self.part, found[:, ::stride][:, : self.examples].copy())
