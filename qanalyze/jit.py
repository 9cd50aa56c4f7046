"""The one way in which hot loops are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def _compile(function: F, **options: Any) -> F:
    try:
        return cast(F, numba.njit(cache=True, nogil=True, **options)(function))
    except RuntimeError:
        # Neither the install nor the home folder is writable: compile in each process.
        return cast(F, numba.njit(nogil=True, **options)(function))


def kernel(function: F) -> F:
    """Compile with numba, cached on disk and releasing the GIL."""
    return _compile(function)


def vector_kernel(function: F) -> F:
    """Like `kernel`, but sums may be reordered so that they vectorise. NaN stays NaN."""
    return _compile(function, fastmath={"reassoc", "nsz", "contract"}, error_model="numpy")
