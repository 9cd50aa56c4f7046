"""Compiling hot loops with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F, **options: Any) -> F:
    """Compile with numba, cached on disk and releasing the GIL."""
    try:
        return cast(F, numba.njit(cache=True, nogil=True, **options)(function))
    except RuntimeError:
        # Neither the install nor the home folder is writable: compile in each process.
        return cast(F, numba.njit(nogil=True, **options)(function))


def vector_kernel(function: F) -> F:
    """Like `kernel`, but sums may be reordered so that they vectorise. NaN stays NaN."""
    return kernel(function, fastmath={"reassoc", "nsz", "contract"}, error_model="numpy")
