"""The program that a `Child` runs: it reads pickled calls on stdin, and replies on stdout."""

import os
import pickle
import signal
from collections.abc import Callable
from typing import Any, Literal

READY = b"qanalyze is ready\n"
"""What the child prints before this line, as a sitecustomize module may, is not a reply."""

Outcome = Literal["returned", "raised", "out of memory", "cannot run"]
"""A call "cannot run" if a module is missing or a value cannot be pickled: no model is at fault."""
Reply = tuple[Outcome, Any]
"""The outcome of a call, with its result or else the message of its exception."""


def answer(
    kept: list[Any], function: Callable[..., Any], arguments: tuple[Any, ...], keep: bool
) -> Reply:
    """Call `function` with the `kept` objects, then the `arguments`. `keep` keeps its result."""
    try:
        result = function(*kept, *arguments)
    except MemoryError:
        return "out of memory", None
    except ImportError as error:
        return "cannot run", str(error)
    except Exception as error:
        return "raised", str(error)
    if keep:
        kept.append(result)
    return "returned", None if keep else result


def _pickled_answer(kept: list[Any], request: bytes) -> bytes:
    try:
        return pickle.dumps(answer(kept, *pickle.loads(request)))
    except MemoryError:
        return pickle.dumps(("out of memory", None))
    except Exception as error:
        return pickle.dumps(("cannot run", f"{type(error).__name__}: {error}"))


def _serve() -> None:
    """Answer requests until the parent closes the pipe."""
    # Ctrl-C reaches this process too. The parent decides whether the work ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    kept: list[Any] = []
    with open(os.dup(1), "wb") as replies, open(0, "rb") as requests:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):  # what a runtime prints must not mix with the replies
            os.dup2(nowhere, stream)
        replies.write(READY)
        replies.flush()
        while requests.peek(1):
            replies.write(_pickled_answer(kept, pickle.load(requests)))
            replies.flush()


if __name__ == "__main__":
    _serve()
