"""Keeping a large model's weights out of memory between their uses."""

import ctypes
import gc
import mmap
import sys
from typing import IO
from weakref import WeakSet

_MOST_RESIDENT = 1 << 26
_maps: WeakSet[mmap.mmap] = WeakSet()
_touched = 0


def map_file(file: IO[bytes]) -> mmap.mmap:
    """A read-only view of a file of weights, whose pages `note_read` gives back."""
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(content)
    return content


def note_read(size: int) -> None:
    """Count the bytes of weights that were just read. Every few layers, the system gets them back.

    They stay in its cache for as long as it has room, and are otherwise read from the file again.
    """
    global _touched
    _touched += size
    if _touched > _MOST_RESIDENT and hasattr(mmap, "MADV_DONTNEED"):
        _touched = 0
        for content in list(_maps):
            content.madvise(mmap.MADV_DONTNEED)


def release_memory(*, collect: bool = True) -> None:
    """Between the phases of work on a large model.

    Graphs refer to themselves, so only the slow `collect` frees them. And glibc keeps what one
    thread has freed from all the others.
    """
    if collect:
        gc.collect()
    note_read(_MOST_RESIDENT + 1)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
