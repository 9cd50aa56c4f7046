"""Working on several tensors at once, as far as memory allows."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

from qanalyze.progress import track

T = TypeVar("T")
R = TypeVar("R")
_SCRATCH_BYTES = 3 << 28


def each(
    work: Callable[[T], R],
    items: Sequence[T],
    label: str,
    workers: int,
    scratch: Callable[[T], int],
) -> list[R]:
    """`work` on every item, showing progress."""
    return list(track(side_by_side(work, items, workers, scratch), label, len(items)))


def side_by_side(
    work: Callable[[T], R], items: Sequence[T], workers: int, scratch: Callable[[T], int]
) -> Iterator[R]:
    """On as many threads as the largest `scratch` needs leave room for."""
    largest = sorted(map(scratch, items), reverse=True)[:workers]
    room = sum(held <= _SCRATCH_BYTES for held in accumulate(largest))
    if room < 2:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(room)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
