"""The choices of what to measure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from qanalyze.data import Dataset
from qanalyze.errors import OptionError
from qanalyze.graph.names import as_list

_ACCUMULATOR_BITS = range(8, 65)


@dataclass(frozen=True, kw_only=True)
class MeasureSettings:
    """The choices that `stats` and `compare` share, checked."""

    fail_below: float | None = None
    output: str | Sequence[str] | None = None
    limit: int | None = None
    local: bool = True
    quant_compare: bool = False
    acc_bits: int | None = None
    shard: str | tuple[int, int] | None = None
    quick: bool = False
    show_samples: bool = False

    def __post_init__(self) -> None:
        if self.limit is not None and not (type(self.limit) is int and self.limit >= 0):
            raise OptionError(f"--limit is a step, 0 or more, not {self.limit!r}.")
        bits = self.acc_bits
        if bits is not None and not (type(bits) is int and bits in _ACCUMULATOR_BITS):
            raise OptionError(f"--acc-bits is from 8 to 64, not {bits!r}.")
        _ = self.part

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Build the settings from a command's keywords."""
        given = {field.name: options[field.name] for field in fields(cls)}
        given["local"] = options["local"] and not options["no_local"]
        return cls(**given)

    @property
    def part(self) -> tuple[int, int] | None:
        """The shard's number from 1, and the number of shards. Shard 0 is the last one."""
        if self.shard is None:
            return None
        text = "/".join(map(str, self.shard)) if isinstance(self.shard, tuple) else str(self.shard)
        found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
        index, count = map(int, found.groups()) if found else (1, 0)
        if not count or index > count:
            raise OptionError(f"--shard is {self.shard!r}. Give I/N with I up to N, as in 2/8.")
        return index or count, count

    def share(self, data: Dataset) -> Dataset:
        """The batches that this shard measures, or all of them without `--shard`."""
        if self.part is None:
            return data
        index, count = self.part
        starts = [*data.stream_starts, len(data)]
        if count > (parts := len(starts) - 1):
            what = "batches" if parts == len(data) else "streams"
            raise OptionError(f"--shard asks for {count} parts of only {parts} {what}. Use fewer.")
        return data.subset(range(*(starts[at * parts // count] for at in (index - 1, index))))

    def settings(self) -> dict[str, Any]:
        """The settings that a result records.

        The shard is left out, as it has a field of its own.
        """
        recorded = {key: item for key, item in vars(self).items() if key not in ("shard", "quick")}
        return recorded | {"output": as_list(self.output)}
