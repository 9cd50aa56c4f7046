"""Progress events. Analyses print nothing; a listener, or a notebook, draws the bar."""

import html
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")
Listener = Callable[[str, int | None], AbstractContextManager[Callable[[], None]]]
"""Takes a task's label and number of steps, and gives a function to call after each step."""

_listener: ContextVar[Listener | None] = ContextVar("qanalyze_progress")
_remark: ContextVar[Callable[[], str]] = ContextVar("qanalyze_remark", default=str)
_REDRAW_SECONDS = 0.4
"""In a notebook, a task shows a bar once it has taken this long, and redraws it this often."""


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send the progress of all work inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def remarking(remark: Callable[[], str]) -> Iterator[None]:
    """Add what `remark` gives to the label of each task that starts inside the block."""
    token = _remark.set(remark)
    try:
        yield
    finally:
        _remark.reset(token)


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, reporting one step of the task `label` after each."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with waiting(label, total) as advance:
        for item in items:
            yield item
            advance()


def waiting(label: str, total: int | None = None) -> AbstractContextManager[Callable[[], None]]:
    """Report a block as the task `label`. It need not count steps, as when it is one long call."""
    listener = _listener.get(_notebook_bar if _kernel_shell() else None)
    if listener is None:
        return nullcontext(lambda: None)
    return listener(label + _remark.get()(), total)


def _kernel_shell() -> Any:
    """IPython's shell, if this is the main thread of a Jupyter kernel. Nothing is imported."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    in_main = threading.current_thread() is threading.main_thread()
    return shell if in_main and hasattr(shell, "kernel") else None


@dataclass
class _Cell:
    """The display that all progress bars of one notebook cell share."""

    display: Any = None
    busy: bool = False

    def show(self, markup: str, text: str) -> None:
        from IPython.display import display

        bundle = {"text/html": markup, "text/plain": text}
        if self.display is not None:
            self.display.update(bundle, raw=True)
        elif text:
            self.display = display(bundle, raw=True, display_id=True)


@lru_cache(maxsize=1)
def _cell(execution_count: int) -> _Cell:
    return _Cell()


@contextmanager
def _notebook_bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """A plain HTML bar, which needs no widget extension, and is gone when the task ends."""
    cell = _cell(_kernel_shell().execution_count)
    if cell.busy:  # nested tasks draw no bars
        yield lambda: None
        return

    done, drawn_at = 0, time.monotonic()

    def advance() -> None:
        nonlocal done, drawn_at
        done += 1
        if time.monotonic() - drawn_at >= _REDRAW_SECONDS:
            drawn_at = time.monotonic()
            filled = f' value="{done}" max="{total}"' if total else ""
            text = f"{label}: {done:,}" + (f" of {total:,}" if total else "")
            cell.show(f"<progress{filled}></progress> {html.escape(text)}", text)

    cell.busy = True
    try:
        yield advance
    finally:
        cell.busy = False
        cell.show("", "")
