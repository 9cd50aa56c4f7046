"""Sizes and dB values as users give them."""

import math
from contextlib import suppress
from numbers import Real
from typing import cast

from qanalyze.errors import OptionError


def parse_size(size: int | float | str, whole: int) -> int:
    """The bytes in 1200, 12MB, 1.5 GiB, or 25% of `whole`."""
    import bitmath  # here, as few commands need it and it takes 50 ms to load

    text, amount = str(size).strip().lower().removesuffix("b"), math.nan
    with suppress(ValueError):
        if text.endswith("%"):
            amount = float(text[:-1]) * whole / 100
        else:
            amount = bitmath.parse_string(text, system=bitmath.SI, strict=False).bytes
    if not 0 < amount < math.inf:
        raise OptionError(
            f"--max-size is {size!r}. Give a size above 0, such as 1200, 500kB, 12MB or 25%."
        )
    return int(round(amount, 3))


def check_decibels(
    flag: str, value: object, *, finite: bool = False, above: float | None = None
) -> float:
    """Check that `value` is a QSNR in dB. It may also be "inf" or "-inf", as in our JSON."""
    if value in ("inf", "-inf") or (isinstance(value, Real) and not isinstance(value, bool)):
        qsnr = float(cast(float, value))
        in_range = not math.isnan(qsnr) and (above is None or qsnr > above)
        if in_range and not (finite and math.isinf(qsnr)):
            return qsnr
    wanted = f"a {'finite ' * finite}QSNR in dB" + ("" if above is None else f" above {above:g}")
    raise OptionError(f"{flag} is {value!r}. Give {wanted}, such as 30.")


def check_drop(flag: str, value: object) -> float:
    """Check that `value` is an amount by which a metric may worsen."""
    if isinstance(value, bool) or not (isinstance(value, int | float) and value >= 0):
        raise OptionError(f"{flag} is {value!r}. Give 0 or more: 0.01 is one point.")
    return value


def meets(qsnr: float | None, fail_below: object) -> bool | None:
    """Whether a QSNR passes `--fail-below`, or None if that is not given. A missing QSNR fails."""
    if fail_below is None:
        return None
    return qsnr is not None and qsnr >= check_decibels("--fail-below", fail_below)
