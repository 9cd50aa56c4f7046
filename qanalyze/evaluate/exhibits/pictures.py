"""Images and masks as small PNG files, in base64."""

import base64
import colorsys
import io

import numpy as np

from qanalyze.data.inputs import channel_axis
from qanalyze.metrics.figures import Array

_LEAST_SIDE = 6
_LARGEST = 320, 240
"""The width and the height that a picture is shrunk to fit."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Hues this far apart keep the colours of neighbouring classes distinct."""
_BACKGROUND, _CHANGED = (32, 36, 44), (255, 255, 255)


def picture(values: Array, like: Array | None = None, *, is_bgr: bool = False) -> str | None:
    """An image, if `values` have the shape of one. The extremes of `like` are black and white."""
    axis = channel_axis(values.shape) if values.ndim == 3 and values.dtype.kind in "fiu" else None
    if axis is None or sorted(values.shape)[1] < _LEAST_SIDE:
        return None
    pixels, like = (
        np.nan_to_num(np.moveaxis(side, axis, -1)[..., :3].astype(float), posinf=0, neginf=0)
        for side in (values, values if like is None else like)
    )
    levels = np.clip((pixels - like.min()) / (np.ptp(like) or 1), 0, 1) * 255
    colours = np.broadcast_to(levels, (*levels.shape[:2], 3))
    return _png(colours[..., ::-1] if is_bgr else colours)


def mask(classes: Array) -> str:
    """[height, width] classes, each in a colour that depends only on its number. 0 is dark."""
    present, places = np.unique(classes, return_inverse=True)
    colours = np.array([_colour(int(label)) for label in present])
    return _png(colours[places.reshape(classes.shape)])


def change_map(changed: Array) -> str:
    """[height, width] booleans, with those that are true in white."""
    return _png(np.where(changed[..., None], _CHANGED, _BACKGROUND))


def _colour(label: int) -> tuple[float, ...]:
    if label <= 0:
        return _BACKGROUND
    return tuple(255 * part for part in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 0.95))


def _png(colours: Array) -> str:
    from PIL import Image

    image = Image.fromarray(colours.astype(np.uint8))
    image.thumbnail(_LARGEST, Image.Resampling.BOX)
    image.quantize().save(file := io.BytesIO(), "png")  # 256 colours take a third of the bytes
    return base64.b64encode(file.getvalue()).decode()
