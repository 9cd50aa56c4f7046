"""Activations as one grey picture: channels tiled side by side, then JPEG or PNG."""

import io
import math
import struct
import warnings
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from qanalyze.codecs.frame import Buffer, Reader, TensorType, corrupt
from qanalyze.codecs.wire.levels import UniformLevels
from qanalyze.codecs.wire.options import CodecState, Options
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array

Format = Literal["JPEG", "PNG"]
_LONGEST_SIDE = 65_500  # libjpeg's limit
_SHORTEST_SIDE = 8  # JPEG pads a thinner picture to this


@dataclass(frozen=True)
class Tiling:
    """A grid of `down` × `across` tiles, each `height` × `width`, filled row by row."""

    down: int
    across: int
    height: int
    width: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self:
        """The last two axes make a tile. If the picture is too thin or long, tiles are 1×1."""
        height, width = (1, 1, *shape)[-2:]
        tiling = cls._square(math.prod(shape[:-2]), height, width)
        if _SHORTEST_SIDE <= min(tiling.pixels) and max(tiling.pixels) <= _LONGEST_SIDE:  # noqa: SIM300
            return tiling
        return cls._square(math.prod(shape), 1, 1)

    @classmethod
    def _square(cls, tiles: int, height: int, width: int) -> Self:
        across = min(max(math.isqrt(tiles * height // width), 1), tiles)
        return cls(-(-tiles // across), across, height, width)

    @property
    def pixels(self) -> tuple[int, int]:
        """The picture's width and height."""
        return self.across * self.width, self.down * self.height

    def picture(self, flat: Array) -> Array:
        tiles = np.zeros((self.down, self.across, self.height, self.width), np.uint8)
        tiles.reshape(-1)[: flat.size] = flat
        return tiles.swapaxes(1, 2).reshape(self.pixels[::-1])

    def flat(self, picture: Array, size: int) -> Array:
        tiles = picture.reshape(self.down, self.height, self.across, self.width)
        return tiles.swapaxes(1, 2).reshape(-1)[:size]


def write(kind: Format, tensor: Array, options: Options, state: CodecState) -> list[Buffer]:
    from PIL import Image

    tiling = Tiling.of(tensor.shape)
    if max(tiling.pixels) > _LONGEST_SIDE:
        raise DataError(f"{tensor.size} values do not fit one picture. Encode them in parts.")
    grid = UniformLevels.over(tensor, 8)
    file = io.BytesIO()
    settings = {"quality": options.quality, "optimize": True} if kind == "JPEG" else {}
    Image.fromarray(tiling.picture(grid.indices(tensor))).save(file, kind, **settings)
    return [grid.stored(), file.getvalue()]


def read(kind: Format, payload: Reader, layout: TensorType) -> Array:
    from PIL import JpegImagePlugin, PngImagePlugin

    # Image.open would refuse a tensor past its limit on pixels.
    opener = JpegImagePlugin.JpegImageFile if kind == "JPEG" else PngImagePlugin.PngImageFile
    grid, tiling = UniformLevels.read(payload, 8), Tiling.of(layout.shape)
    file = io.BytesIO(payload.take(payload.left))
    try:
        with warnings.catch_warnings(action="ignore"), opener(file) as image:
            # Opening reads only the header, so a picture of another size costs nothing.
            fits = image.size == tiling.pixels and image.mode == "L"
            picture = np.asarray(image) if fits else None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        corrupt(f"its picture cannot be read ({error})")
    if picture is None:
        corrupt(f"its picture does not fit the shape {list(layout.shape)}")
    return grid.values(tiling.flat(picture, layout.size), layout)
