"""Working on several tensors at once, as far as memory allows."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_SCRATCH_BYTES = 3 << 28


def side_by_side(
    work: Callable[[T], R], items: Sequence[T], workers: int, scratch: Callable[[T], int]
) -> Iterator[R]:
    """Map `work` over `items`, on as many threads as their `scratch` memory leaves room for."""
    largest = sorted(map(scratch, items), reverse=True)[:workers]
    room = sum(held <= _SCRATCH_BYTES for held in accumulate(largest))
    if room < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(room) as pool:
        yield from pool.map(work, items)  # which cancels the rest if this loop is left
