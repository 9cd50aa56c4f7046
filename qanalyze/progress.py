"""Progress events. Analyses print nothing; whoever listens may draw a bar."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int | None], AbstractContextManager[Callable[[], None]]]
"""Takes a task's label and length, and gives the function that advances it by one."""

_listener: ContextVar[Listener | None] = ContextVar("qanalyze_progress", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send the progress of all work inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def is_heard() -> bool:
    """Whether anything listens to progress now."""
    return _listener.get() is not None


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, reporting one step of the task `label` after each."""
    listener = _listener.get()
    if listener is None:
        yield from items
        return
    if total is None and isinstance(items, Sized):
        total = len(items)
    with listener(label, total) as advance:
        for item in items:
            yield item
            advance()
