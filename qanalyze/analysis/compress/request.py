"""What `compress_weights` was asked for, checked."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from qanalyze.codecs.fitting import DEFAULT_QSNR, FitOptions, check_bits
from qanalyze.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class Request:
    """Either a rule for each tensor (bits, min_qsnr, auto) or a budget for the whole model."""

    bits: int | None
    min_qsnr: float | None
    auto: bool
    force: bool
    max_size: int | float | str | None
    min_output_qsnr: float | None
    archive: bool
    fit: FitOptions
    free_tables: bool
    """No width was given for the tables, so a budget may choose it."""

    def __post_init__(self) -> None:
        if self.bits is not None:
            check_bits(self.bits)
        _check_decibels("--min-qsnr", self.min_qsnr)
        _check_decibels("--min-output-qsnr", self.min_output_qsnr)
        given = {
            "--max-size": self.max_size is not None,
            "--min-output-qsnr": self.min_output_qsnr is not None,
            "--bits": self.bits is not None,
            "--auto": self.auto,
            "--min-qsnr": self.min_qsnr is not None and self.has_budget,
        }
        rules = [flag for flag, present in given.items() if present]
        if len(rules) > 1:
            raise OptionError(f"{rules[0]} and {rules[1]} both choose the widths. Give only one.")
        if self.force and self.bits is None:
            raise OptionError("--force applies --bits to every tensor. Give --bits N with it.")

    @property
    def has_budget(self) -> bool:
        return self.max_size is not None or self.min_output_qsnr is not None

    @property
    def floor(self) -> float | None:
        """The QSNR that each compressed tensor must have."""
        if self.min_qsnr is None and self.bits is None and not self.has_budget:
            return DEFAULT_QSNR
        return self.min_qsnr


def _check_decibels(flag: str, value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise OptionError(f"{flag} is {value!r}. Give a QSNR in dB above 0, such as 30.")
    if flag != "--min-qsnr" and math.isinf(value):
        raise OptionError(f"{flag} is {value!r}. Give a finite QSNR in dB, such as 30.")
