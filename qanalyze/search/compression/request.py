"""What `compress_weights` was asked for, checked."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from qanalyze.codecs.fitting import DEFAULT_QSNR, FitOptions, check_bits
from qanalyze.errors import OptionError


@dataclass(frozen=True, kw_only=True)
class CompressionRequest:
    """Either a rule for each tensor (bits, min_qsnr, auto) or a budget for the whole model."""

    bits: int | None
    min_qsnr: float | None
    auto: bool
    force: bool
    no_guard: bool
    max_size: int | float | str | None
    min_output_qsnr: float | None
    max_drop: float | None
    archive: bool
    fit: FitOptions
    free_tables: bool
    """Whether the user gave no width for the tables, so that a budget may choose it."""
    excluded: frozenset[str] = frozenset()
    """The constants that `--exclude` names. Not even a layer's fit may change them."""

    def __post_init__(self) -> None:
        if self.bits is not None:
            check_bits(self.bits)
        given = {
            "--max-size": self.max_size is not None,
            "--min-output-qsnr": self.min_output_qsnr is not None,
            "--max-drop": self.max_drop is not None,
            "--bits": self.bits is not None,
            "--auto": self.auto,
            "--min-qsnr": self.min_qsnr is not None and self.has_budget,
        }
        rules = [flag for flag, present in given.items() if present]
        if len(rules) > 1:
            raise OptionError(f"{rules[0]} and {rules[1]} both choose the widths. Give only one.")
        if self.force and self.bits is None:
            raise OptionError("--force applies --bits to every tensor. Give --bits N with it.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Build the request from the command's keywords."""
        bits = options["table_bits"]
        fit = FitOptions(options["sparse"], 32 if bits is None else bits, options["threshold"])
        given = {field.name: options[field.name] for field in fields(cls) if field.name in options}
        return cls(**given, fit=fit, free_tables=bits is None)

    @property
    def has_budget(self) -> bool:
        return any(x is not None for x in (self.max_size, self.min_output_qsnr, self.max_drop))

    @property
    def is_guarded(self) -> bool:
        """Whether a rule may get channel scales, and more bits where the output needs them."""
        return self.bits is None and not self.no_guard

    @property
    def is_coarse(self) -> bool:
        """Whether the user may have asked for fewer bits than the default rule would give."""
        if self.bits is not None:
            return self.bits < 8
        return self.floor is None or self.floor < DEFAULT_QSNR

    @property
    def floor(self) -> float | None:
        """The QSNR that each compressed tensor must have."""
        if self.min_qsnr is None and self.bits is None and not self.has_budget:
            return DEFAULT_QSNR
        return self.min_qsnr
