"""An even sample of a stream of calls whose length is not known, shared by many processes.

The calls of a process play a knockout tournament that coin flips decide: call 0 against call 1, 2
against 3, then the winners against each other, and so on. A call's rank is the number of rounds
that it wins, plus a random fraction. The sample is the calls of the highest ranks.

- Each block of 2^n calls has one call that wins n rounds, so the sample covers the whole run.
- That call is anywhere in its block. Taking every nth call would instead lock onto a period, and
  could see only the first step of each of a decoder's sentences, or never see it.
- Every call has the same chance in any process, so their samples merge by rank.
- The next call that can enter the sample is computed ahead, so the others are only counted.

The very first call is always kept. It may be the only one that takes a branch of the model, as
the step before a decoder has a cache.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .tally import Tally

_MOST_ROUNDS = 62
_FIRST_CALL_RANK = _MOST_ROUNDS + 1.0
_PRUNING_SHARE = 1 / 4
"""A process prunes the sample whenever it has written this share of either limit."""


class SpooledFeed(NamedTuple):
    """What the name of a feed's file says of it."""

    rank: float
    nanoseconds: int
    """The time of the call, which orders the calls of all processes."""
    call: int
    size: int

    @property
    def name(self) -> str:
        return "_".join(map(repr, self))


def ranked(folder: Path, samples: int, max_bytes: int) -> tuple[list[SpooledFeed], int]:
    """The feeds in a folder from the highest rank down, and how many of them are in the limits."""
    names = (name.split("_") for name in os.listdir(folder) if not name.startswith("."))
    feeds = [SpooledFeed(float(r), int(t), int(call), int(size)) for r, t, call, size in names]
    feeds.sort(reverse=True)
    size = 0
    for count, feed in enumerate(feeds):
        size += feed.size
        if count and (count == samples or size > max_bytes):
            return feeds, count
    return feeds, len(feeds)


class Sampler(Tally):
    """Chooses among one process's calls of a model."""

    def __init__(self, model_folder: Path, samples: int, max_bytes: int) -> None:
        super().__init__(model_folder)
        self.folder = model_folder / "feeds"
        self.folder.mkdir(exist_ok=True)
        self._limits = samples, max_bytes
        self._least_rank = 0.0
        self.calls = itertools.count()
        """Numbers the calls. Threads can share it without a lock."""
        self.next_call = 0
        """No call before this one can enter the sample."""
        self._prune()

    def choose(self, call: int) -> SpooledFeed | None:
        """If the feed of this call should be kept, describe it, still without its size."""
        if call < self.next_call:
            return None
        rounds = int(min(self._least_rank, _MOST_ROUNDS))
        winner = self._winner(rounds, call >> rounds)
        self.next_call = winner if winner > call else self._winner(rounds, (call >> rounds) + 1)
        rank = self._rank(call)
        return SpooledFeed(rank, time.time_ns(), call, 0) if rank >= self._least_rank else None

    def add(self, feed: SpooledFeed, staged: str) -> None:
        """Move a feed's file into the sample."""
        os.rename(staged, os.path.join(self.folder, feed.name))
        samples, max_bytes = self._limits
        self._written_share += max(1 / samples, feed.size / max_bytes)
        if self._written_share >= _PRUNING_SHARE:
            self._prune()

    def _prune(self) -> None:
        """Delete the feeds beyond the limits, except for the best of them.

        Its rank tells every process which rank a new feed has to beat.
        """
        self._written_share = 0.0
        feeds, count = ranked(self.folder, *self._limits)
        if count < len(feeds):
            self._least_rank = feeds[count].rank
        for feed in feeds[count + 1 :]:
            with suppress(FileNotFoundError):  # another process was faster
                os.unlink(os.path.join(self.folder, feed.name))

    def _winner(self, rounds: int, block: int) -> int:
        """The call that wins a block of 2^rounds calls."""
        for played in reversed(range(rounds)):
            block = 2 * block + self._random(played, block) % 2
        return block

    def _rank(self, call: int) -> float:
        if call == self.process == 0:
            return _FIRST_CALL_RANK
        won = 0
        while self._random(won, call >> won + 1) % 2 == (call >> won) % 2:
            won += 1
        return won + self._random(-1, call) / 2**32

    def _random(self, played: int, block: int) -> int:
        """32 random bits that are the same whenever they are asked for."""
        key = b"%d %d %d" % (self.process, played, block)
        return int.from_bytes(hashlib.blake2s(key, digest_size=4).digest(), "little")
