"""Working on several batches at once, with results that do not depend on timing."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(
    work: Callable[[T, int], R],
    items: Iterable[T],
    workers: int,
    *,
    room: Callable[[], int] = lambda: sys.maxsize,
    cost: Callable[[T], int] = lambda item: 1,
    follows: Callable[[T], bool] = lambda item: False,
    stop: Event | None = None,
) -> Generator[R, None, None]:
    """Yield `work(item, worker)` for each item, in order. Items are read on this thread.

    An item goes to the worker whose items have had the least `cost` so far. That does not depend on
    timing, so a worker's running sums are the same in every run. An item that `follows` the one
    before it goes to the same worker. `room` says how many items may be under way at once. `stop`
    is set when the loop ends, so that long work can give up.
    """
    if workers < 2:
        yield from (work(item, 0) for item in items)
        return
    loads, worker = [0] * workers, 0
    running: deque[Future[R]] = deque()
    with ExitStack() as stack:
        pools = [ThreadPoolExecutor(1) for _ in loads]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
        stack.callback((stop or Event()).set)
        for item in items:
            worker = worker if follows(item) else loads.index(min(loads))
            loads[worker] += cost(item)
            running.append(pools[worker].submit(work, item, worker))
            while len(running) >= max(1, min(room(), 3 * workers)):
                yield running.popleft().result()
        for future in running:
            yield future.result()
