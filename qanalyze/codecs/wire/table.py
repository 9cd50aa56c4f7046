"""The table of codecs, and the specs that name one: "topk:ratio=0.01"."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from qanalyze.codecs.frame import Buffer, Reader, TensorType
from qanalyze.codecs.wire import image, levels, lowrank, plain, sparse
from qanalyze.codecs.wire.options import FITS, CodecState, Options
from qanalyze.errors import OptionError, listing
from qanalyze.metrics.figures import Array


@dataclass(frozen=True)
class _Parser:
    """How one option is parsed from text and checked."""

    wanted: str
    convert: Callable[[str], Any]
    holds: Callable[[Any], bool]


def _whole(least: int, most: int) -> _Parser:
    return _Parser(f"a whole number from {least} to {most}", int, lambda n: least <= n <= most)


@dataclass(frozen=True)
class Codec:
    """One row of the table."""

    name: str
    number: int
    """Its number in the bytes, which never changes."""
    write: Callable[[Array, Options, CodecState], Sequence[Buffer] | None]
    """The payload for a non-empty C-ordered array, or None to store it raw."""
    read: Callable[[Reader, TensorType], Array]
    parsers: Mapping[str, _Parser] = field(default_factory=dict)
    defaults: Options = field(default_factory=Options)
    finite_first: bool = True
    """Whether NaN and infinity must be refused before `write`, which would not notice them."""


_KEEP = {
    "ratio": _Parser("a share above 0 and at most 1, such as 0.01", float, lambda r: 0 < r <= 1)
}
_MIN_QSNR = _Parser("a figure in dB, such as 30", float, math.isfinite)
_CODEBOOK = {"bits": _whole(1, 8), "min_qsnr": _MIN_QSNR}
_UNIFORM = {"bits": _whole(1, levels.MOST_BITS), "min_qsnr": _MIN_QSNR}
_RANDOMK = {**_KEEP, "seed": _whole(0, 2**64 - 1)}
_SIDCO = {
    **_KEEP,
    "fit": _Parser(f"one of {', '.join(FITS)}", str, FITS.__contains__),
    "stages": _Parser(
        "a whole number from 1 to 64, or auto",
        lambda text: None if text == "auto" else int(text),
        lambda n: n is None or 1 <= n <= 64,
    ),
    "stage_ratio": _Parser(
        "a share above 0 and at most 0.9, such as 0.25", float, lambda r: 0 < r <= 0.9
    ),
}
_QUALITY = {"quality": _whole(1, 100)}
_RANK = {"rank": _whole(1, 2**20)}
_ROWS = (
    Codec("none", 0, plain.write_raw, plain.read_raw, finite_first=False),
    Codec("codebook", 1, levels.write_codebook, levels.read_codebook, _CODEBOOK),
    Codec("uniform", 2, levels.write_uniform, levels.read_uniform, _UNIFORM),
    Codec("topk", 3, sparse.write_topk, sparse.read_entries, _KEEP, finite_first=False),
    Codec("randomk", 4, sparse.write_randomk, sparse.read_randomk, _RANDOMK),
    Codec("rowsparse", 5, sparse.write_rows, sparse.read_rows, _KEEP, Options(ratio=1.0)),
    Codec("gaussiank", 6, sparse.write_gaussiank, sparse.read_entries, _KEEP, finite_first=False),
    Codec("sidco", 7, sparse.write_sidco, sparse.read_entries, _SIDCO, finite_first=False),
    Codec("svd", 8, lowrank.write_svd, lowrank.read_factors, _RANK),
    Codec("power", 9, lowrank.write_power, lowrank.read_factors, _RANK),
    Codec("delta", 10, plain.write_delta, plain.read_delta, {"precision": _whole(0, 10)}),
    Codec("jpeg", 11, partial(image.write, "JPEG"), partial(image.read, "JPEG"), _QUALITY),
    Codec("png", 12, partial(image.write, "PNG"), partial(image.read, "PNG")),
)
CODECS = {codec.name: codec for codec in _ROWS}
BY_NUMBER = {codec.number: codec for codec in _ROWS}
_EXCLUSIVE = (("bits", "min_qsnr"), ("stages", "stage_ratio"))


@dataclass(frozen=True)
class Spec:
    """A codec with its options checked."""

    codec: Codec
    options: Options
    text: str

    @property
    def density(self) -> float | None:
        """The share of the elements that a sparsifier is asked to keep."""
        return self.options.ratio if "ratio" in self.codec.parsers else None


def parse_spec(text: str) -> Spec:
    """Read "name" or "name:option=value,option=value"."""
    if not isinstance(text, str):
        raise OptionError(f"a codec is text such as 'topk:ratio=0.01', but this is {text!r}.")
    name, _, rest = (part.strip() for part in text.partition(":"))
    if name not in CODECS:
        raise OptionError(f"there is no codec {name!r}. Choose from {', '.join(CODECS)}.")
    codec = CODECS[name]
    given: dict[str, Any] = {}
    words = []
    for item in filter(str.strip, rest.replace(":", ",").split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        if key in given:
            raise OptionError(f"the codec {text!r} sets {key} twice. Keep one.")
        given[key] = _read_option(codec, key, value)
        words.append(f"{key}={value}")
    for pair in _EXCLUSIVE:
        if all(key in given for key in pair):
            raise OptionError(f"the codec {text!r} sets both {' and '.join(pair)}. Keep one.")
    label = f"{name}:{','.join(words)}" if words else name
    return Spec(codec, replace(codec.defaults, **given), label)


def _read_option(codec: Codec, key: str, text: str) -> Any:
    if not codec.parsers:
        raise OptionError(f"{codec.name} takes no options, but was given {key!r}. Leave it out.")
    if key not in codec.parsers:
        raise OptionError(
            f"{codec.name} has no option {key!r}. It takes {listing(codec.parsers)}, as in "
            f"'{codec.name}:{next(iter(codec.parsers))}=...'."
        )
    parser = codec.parsers[key]
    try:
        value = parser.convert(text)
        if parser.holds(value):
            return value
    except ValueError:
        pass
    raise OptionError(f"{key} of {codec.name} is {text!r}. Give {parser.wanted}.")
