"""The one way in which hot loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

F = TypeVar("F", bound=Callable[..., Any])


_NEWEST_KNOWN = (0, 68)
"""The last numba whose cache `_LeanCache` is tested with."""


class _LeanCache(FunctionCache):  # type: ignore[misc]
    """Loads machine code without first importing the compiler, which takes half a second."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel(function: F, **options: Any) -> F:
    """Compile with numba, cached on disk and releasing the GIL."""
    try:
        compiled = numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:
        # Neither the install nor the home folder is writable: compile in each process.
        return cast(F, numba.njit(nogil=True, **options)(function))
    if numba.version_info.short <= _NEWEST_KNOWN:
        compiled._cache = _LeanCache(function)
    return cast(F, compiled)


def vector_kernel(function: F) -> F:
    """Like `kernel`, but sums may be reordered so that they vectorise. NaN stays NaN."""
    return kernel(function, fastmath={"reassoc", "nsz", "contract"}, error_model="numpy")
