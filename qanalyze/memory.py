"""Keeping a large model's weights out of memory between their uses."""

import ctypes
import gc
import mmap
import sys
from typing import IO
from weakref import WeakSet

_MOST_RESIDENT = 1 << 26
"""The bytes of mapped weights that may be read before their pages are released."""
_maps: WeakSet[mmap.mmap] = WeakSet()
_touched = 0


def map_file(file: IO[bytes]) -> mmap.mmap:
    """Map a file of weights read-only. `note_read` releases its pages from time to time."""
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(content)
    return content


def note_read(size: int) -> None:
    """Count the bytes of weights that were just read, and release the mapped pages every 64 MiB.

    The system keeps released pages in its cache while it has room, and otherwise reads them from
    the file again.
    """
    global _touched
    _touched += size
    if _touched > _MOST_RESIDENT and hasattr(mmap, "MADV_DONTNEED"):
        _touched = 0
        for content in list(_maps):
            content.madvise(mmap.MADV_DONTNEED)


def release_memory(*, collect: bool = True) -> None:
    """Return unused memory to the system, between the phases of work on a large model.

    Graphs have reference cycles, so only a garbage collection frees them. That is slow, and
    `collect=False` skips it. glibc also keeps the memory that one thread has freed from the other
    threads, until it is asked to trim.
    """
    if collect:
        gc.collect()
    note_read(_MOST_RESIDENT + 1)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
