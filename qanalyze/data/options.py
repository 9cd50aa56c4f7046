"""How data is read: the flags that every command shares."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from qanalyze.errors import OptionError
from qanalyze.files import PathLike
from qanalyze.limits import MAX_RANK

RESIZE_MODES = ("stretch", "letterbox", "crop")
LEAST_SAMPLE_RATE = 1000
"""In Hz. A lower figure was probably meant in kHz."""
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class DataOptions:
    """Takes Python values or the command line's text, and holds them in one checked form."""

    samples: int | None = None
    batch_size: int | None = None
    seed: int = 0
    shape: Mapping[str, Sequence[int] | str] | str | Sequence[str] | None = None
    resize: str | None = None
    pixel_scale: float | None = None
    mean: float | Sequence[float] | str | None = None
    std: float | Sequence[float] | str | None = None
    bgr: bool = False
    sample_rate: int | None = None
    tokenizer: PathLike | None = None
    column: str | int | Sequence[str | int] | None = None
    state: Mapping[str, str] | str | Sequence[str] | None = None
    keep_first: bool = False
    """Whether `samples` takes the first samples instead of drawing them. No flag sets this."""

    def __post_init__(self) -> None:
        if self.resize is not None and self.resize not in RESIZE_MODES:
            raise OptionError(f"--resize is {self.resize!r}. Choose stretch, letterbox or crop.")
        scale = channel_values("--pixel-scale", self.pixel_scale, positive=True)
        if scale is not None and len(scale) != 1:
            raise OptionError(f"--pixel-scale is {self.pixel_scale!r}. Give one number, as in 255.")
        checked = {
            "samples": _whole("--samples", self.samples, 1),
            "batch_size": _whole("--batch-size", self.batch_size, 1),
            "seed": _whole("--seed", self.seed, 0) or 0,
            "shape": _shapes(self.shape) or None,
            "pixel_scale": None if scale is None else scale[0],
            "mean": channel_values("--mean", self.mean),
            "std": channel_values("--std", self.std, positive=True),
            "bgr": bool(self.bgr),
            "sample_rate": _whole("--sample-rate", self.sample_rate, LEAST_SAMPLE_RATE),
            "column": _columns(self.column) or None,
            "state": _states(self.state) or None,
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def shapes(self) -> Shapes:
        """The sizes given with `shape`, by input name."""
        return _shapes(self.shape)

    @property
    def states(self) -> dict[str, str]:
        """For each input or pattern named with `state`, the output that feeds it."""
        return _states(self.state)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names or the numbers given with `column`."""
        return _columns(self.column)

    @property
    def without_preparation(self) -> Self:
        """These options without those that prepare images, sound or text, as random inputs need."""
        images: dict[str, Any] = dict.fromkeys(("resize", "pixel_scale", "mean", "std"))
        return replace(self, **images, bgr=False, column=None, sample_rate=None)

    def refuse_image_flags(self, found: str) -> None:
        """Refuse the flags that only a folder of images can obey. `found` says what the data is."""
        given = {
            "--resize": self.resize,
            "--pixel-scale": self.pixel_scale,
            "--mean": self.mean,
            "--std": self.std,
            "--bgr": self.bgr or None,
        }
        if flags := [flag for flag, value in given.items() if value is not None]:
            raise OptionError(
                f"{' and '.join(flags)} can only prepare a folder of images, but {found}. "
                "Arrays are fed as they are: prepare them first, or pass the image folder."
            )


def channel_values(flag: str, value: Any, positive: bool = False) -> tuple[float, ...] | None:
    """Read one number, or one for each channel."""
    if value is None:
        return None
    parts = re.split(r"[,\s]+", value.strip("[]() ")) if isinstance(value, str) else value
    try:
        numbers = tuple(map(float, parts)) if isinstance(parts, Iterable) else (float(parts),)
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(math.isfinite(n) and (n > 0 or not positive) for n in numbers):
        kind = "numbers above 0" if positive else "finite numbers"
        raise OptionError(f"{flag} is {value!r}. Give {kind}, as in 0.5 or 0.5,0.4,0.3.")
    return numbers


def _whole(flag: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = least - 1
    if number < least or isinstance(value, bool):
        raise OptionError(f"{flag} is {value!r}. Give a whole number, {least} or more.")
    return number


def _columns(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    columns = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    if len(columns) > 2:
        raise OptionError(
            f"--column is given {len(columns)} times. Give it once, or twice for a pair of texts."
        )
    return columns


def _states(value: Any) -> dict[str, str]:
    if value is None or isinstance(value, Mapping):
        return {str(state): str(output) for state, output in (value or {}).items()}
    states: dict[str, str] = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        state, _, output = str(text).partition("=")
        if not (state and output):
            raise OptionError(f"--state is IN=OUT, as in state=stateN, not {text!r}.")
        if states.setdefault(state, output) != output:
            raise OptionError(f"--state gives two outputs for {state!r}. Keep one.")
    return states


def _shapes(value: Any) -> Shapes:
    if value is None:
        return {}
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        several = isinstance(value, Iterable) and not isinstance(value, str)
        # Input names may hold colons ("input:0"), so the sizes follow the last one.
        pairs = [str(text).rpartition(":")[::2] for text in (value if several else [value])]
    shapes: Shapes = {}
    for name, given in pairs:
        sizes = _sizes(given)
        if not name or sizes is None:
            raise OptionError(
                f"--shape is {value!r}. Give an input's name and its sizes, "
                "as in name:1x3x224x224 or name:[1,3,224,224]."
            )
        if shapes.setdefault(name, sizes) != sizes:
            raise OptionError(f"--shape gives two shapes for {name!r}. Keep one.")
    return shapes


def _sizes(given: Any) -> tuple[int, ...] | None:
    try:
        if not isinstance(given, str):
            sizes = tuple(map(operator.index, given))
        elif given.strip() == "[]":
            sizes = ()
        else:
            sizes = tuple(map(int, re.split("[xX×,]", given.strip("[]() "))))
    except (TypeError, ValueError):
        return None
    return sizes if len(sizes) <= MAX_RANK and all(size >= 0 for size in sizes) else None
