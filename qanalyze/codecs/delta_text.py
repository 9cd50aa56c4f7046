"""Series of numbers as short ASCII text, in the wire format of the `numcompress` package.

>>> compress([145.7834, 127.5989, 135.2569], precision=4)
'Csi~wAhdbJgqtC'
>>> decompress('Csi~wAhdbJgqtC')
[145.7834, 127.5989, 135.2569]
"""

import inspect
import math
import numbers
import re
import sys
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from qanalyze.codecs.frame import LIMIT, too_large
from qanalyze.errors import FormatError, OptionError
from qanalyze.jit import kernel
from qanalyze.metrics.figures import Array

__all__ = ["compress", "compress_array", "decompress", "decompress_array"]

MOST_PRECISION = 10
_FIRST_CHARACTER = 63
_MORE = 32  # set in every symbol of a number but its last
_EXACT = 2**53  # float64 holds every integer below this
_SAFE, _SAFE_SYMBOLS = 2**58, 12  # the doubled difference of two such integers takes 12 at most
_LONGEST_NUMBER = 213  # symbols in the difference of two float64 values at precision 10
_SHAPE = re.compile(r"([0-9]{1,19}(\*[0-9]{1,19}){0,63})?")


def compress(series: Iterable[float] | Array, precision: int = 3) -> str:
    """A one-dimensional series as text, each value within half of 10^−precision."""
    values = _numbers(series)
    if values.ndim != 1:
        raise OptionError(
            f"compress takes a one-dimensional series, but this has the shape "
            f"{list(values.shape)}. Use compress_array, which keeps the shape."
        )
    return _text(values, precision)


def decompress(text: str) -> list[Any]:
    """The series in `text`, as a list: of ints at precision 0, and otherwise of floats."""
    series: list[Any] = _series(_checked(text)).tolist()
    return series


def compress_array(array: ArrayLike, precision: int = 3) -> str:
    """An array of any shape as text: its dimensions, a comma, and its values in C order."""
    values = _numbers(array)
    if too_large(values.shape, 8):
        raise OptionError(f"the shape {list(values.shape)} is past the limit of {LIMIT}.")
    return f"{'*'.join(map(str, values.shape))},{_text(values.reshape(-1), precision)}"


def decompress_array(text: str) -> Array:
    """The array in `text`: int64 at precision 0 if its values fit, and otherwise float64."""
    head, comma, rest = _checked(text).partition(",")
    if not comma or not _SHAPE.fullmatch(head):
        _refuse(f"starts with {text[:20]!r}, not with a shape such as '2*3,'", "Try decompress")
    shape = [int(size) for size in head.split("*")] if head else []
    if too_large(shape, 8):
        _refuse(f"claims the shape {shape}, past the limit of {LIMIT}")
    values = _series(rest)
    if values.size != math.prod(shape):
        _refuse(f"holds {values.size} values for the shape {shape}")
    if values.dtype == object:
        fits = all(-(2**63) <= value < 2**63 for value in values)
        values = values.astype(np.int64 if fits else np.float64)
    return values.reshape(shape)


def to_symbols(values: Array, precision: int) -> Array:
    """The 6-bit symbols of a flat, finite, non-empty series.

    Values are rounded before they are differenced, so the error does not build up.
    """
    scale = 10**precision
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            scaled = np.multiply(values, scale, dtype=np.float64)
        if max(scaled.max(), -scaled.min()) < _EXACT:
            return _write(np.rint(scaled, out=scaled).astype(np.int64))
    elif values.dtype != object and max(int(values.max()), -int(values.min())) * scale < _SAFE:
        return _write(values.astype(np.int64) * scale)
    steps = np.array([_scaled_exactly(value, scale) for value in values.tolist()], object)
    return np.asarray(inspect.unwrap(_write)(steps))  # uncompiled, it takes integers of any size


def from_symbols(symbols: Array, precision: int) -> Array:
    """The series: float64, or at precision 0 int64 (or Python ints, if they are large)."""
    if symbols.size == 0 or symbols[-1] >= _MORE:
        _refuse("is cut short: it ends inside a number")
    steps = np.empty(symbols.size - np.count_nonzero(symbols >= _MORE), np.int64)
    if _read(symbols, steps, _EXACT if precision else _SAFE, _SAFE_SYMBOLS):
        return steps / 10**precision if precision else steps
    large = steps.astype(object)
    is_read = inspect.unwrap(_read)(symbols.tobytes(), large, math.inf, _LONGEST_NUMBER)
    if not is_read or np.abs(large).max() > int(sys.float_info.max) * 10**precision:
        _refuse("holds a number that is too large for float64")
    return (large / 10**precision).astype(np.float64) if precision else large


def _text(values: Array, precision: int) -> str:
    whole = isinstance(precision, int | np.integer) and not isinstance(precision, bool)
    if not (whole and 0 <= precision <= MOST_PRECISION):
        raise OptionError(f"precision is {precision!r}. Give a whole number from 0 to 10.")
    if not values.size:
        return ""
    symbols = to_symbols(values, int(precision))
    symbols += _FIRST_CHARACTER
    return chr(_FIRST_CHARACTER + int(precision)) + str(symbols.data, "ascii")


def _series(text: str) -> Array:
    if not text:
        return np.empty(0)
    precision = ord(text[0]) - _FIRST_CHARACTER
    if not 0 <= precision <= MOST_PRECISION:
        fix = "Use decompress_array" if "," in text else "Compress the series again"
        _refuse(f"starts with {text[0]!r}, which is no precision from '?' to 'I'", fix)
    codes = np.frombuffer(text.encode("ascii", "backslashreplace"), np.uint8)
    symbols = codes[1:] - np.uint8(_FIRST_CHARACTER)
    if not text.isascii() or symbols.max(initial=0) >= 2 * _MORE:
        at = next(at for at, character in enumerate(text) if not "?" <= character <= "~")
        fix = "Strip the white space" if text[at:].isspace() else "Compress the series again"
        _refuse(f"holds the illegal character {text[at]!r} at position {at}", fix)
    return from_symbols(symbols, precision)


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise FormatError(
            f"delta text is a str, but this is a {type(text).__name__}. Pass the text that "
            "compress returned."
        )
    return text


def _refuse(found: str, fix: str = "Compress the series again") -> NoReturn:
    raise FormatError(f"the delta text {found}. {fix}.")


def _numbers(series: Any) -> Array:
    """Finite numbers as an array, which holds Python objects only if numpy's types cannot."""
    if isinstance(series, Iterable) and not hasattr(series, "__len__"):
        series = list(series)
    try:
        values = np.asarray(series)
        if values.dtype.kind == "f" and isinstance(series, list | tuple) and values.size:  # noqa: SIM102
            if max(values.max(), -values.min()) >= _EXACT:  # large ints may have been rounded
                values = np.array(series, object)
        real = values.dtype.kind in "fiub" or (
            values.dtype == object
            and all(isinstance(value, numbers.Real | Decimal) for value in values.flat)
        )
        floats = values.astype(np.float64) if real and values.dtype == object else values
    except (ValueError, TypeError, OverflowError):
        real = False
    if not real:
        raise OptionError(
            f"delta text holds numbers within float64's range, in rows of equal length, but this "
            f"{type(series).__name__} holds something else. Convert it first."
        )
    if not np.isfinite(floats).all():
        at = int(np.argmin(np.isfinite(floats)))
        name = "NaN" if np.isnan(floats.flat[at]) else "infinity"
        raise OptionError(f"delta text cannot hold {name}, found at position {at}. Replace it.")
    return values


def _scaled_exactly(value: Any, scale: int) -> int:
    if isinstance(value, numbers.Integral):
        return int(value) * scale
    scaled = float(value) * scale
    return round(scaled if abs(scaled) < _EXACT else Fraction(float(value)) * scale)


@kernel
def _write(steps: Array) -> Array:
    """Turn `steps` into their zigzag differences in place, and return the symbols of those."""
    last = length = 0
    for i in range(steps.size):
        change, last = steps[i] - last, steps[i]
        steps[i] = code = 2 * change if change >= 0 else -2 * change - 1
        length += 1
        while code >= _MORE:
            length += 1
            code >>= 5
    symbols = np.empty(length, np.uint8)
    at = 0
    for code in steps:
        while code >= _MORE:
            symbols[at] = code & 31 | _MORE
            at += 1
            code >>= 5
        symbols[at] = code
        at += 1
    return symbols


@kernel
def _read(symbols: Array, steps: Array, most: int, longest: int) -> bool:
    """Fill `steps`. False if a magnitude is `most` or more, or has over `longest` symbols."""
    last = code = shift = at = 0
    for symbol in symbols:
        if shift >= 5 * longest:
            return False
        code |= (symbol & 31) << shift
        shift += 5
        if symbol < _MORE:
            last += code >> 1 ^ -(code & 1)
            if abs(last) >= most:
                return False
            steps[at] = last
            at += 1
            code = shift = 0
    return True
