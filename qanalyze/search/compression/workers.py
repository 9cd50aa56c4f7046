"""Working on several tensors at once, as far as memory allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from qanalyze.progress import track

T = TypeVar("T")
R = TypeVar("R")
_SCRATCH_BYTES = 3 << 28


def each(
    work: Callable[[T], R], items: Sequence[T], label: str, workers: int, scratch: Sequence[int]
) -> list[R]:
    """`work` on every item, on as many threads as the largest `scratch` needs leave room for."""
    room = held = 0
    for need in sorted(scratch, reverse=True)[:workers]:
        held += need
        room += held <= _SCRATCH_BYTES
    if room < 2:
        return [work(item) for item in track(items, label)]
    pool = ThreadPoolExecutor(room)
    try:
        return list(track(pool.map(work, items), label, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
