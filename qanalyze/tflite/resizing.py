"""Resize. ONNX has many ways to place the new pixels, and LiteRT has three.

So the position that each new pixel is read from is worked out as ONNX defines it, and one of
LiteRT's ways is taken if it reads the same positions. Nearest pixels can otherwise be gathered.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from qanalyze.metrics.figures import Array
from qanalyze.tflite.layers import as_image, from_image
from qanalyze.tflite.layout import TensorView
from qanalyze.tflite.source_node import Converter, SourceNode
from qanalyze.tflite.tensors import apply, integers, take

_WAYS: dict[str, dict[str, Any]] = {
    "asymmetric": {},
    "half_pixel": {"halfPixelCenters": True},
    "align_corners": {"alignCorners": True},
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


def _positions(way: str, old: int, new: int, scale: float) -> Array | None:
    """Where each new pixel lies among the old ones. None for a way that is not known here."""
    at, factor = np.arange(new, dtype=np.float32), np.float32(scale)
    centred = (at + 0.5) / factor - 0.5
    found = {
        "asymmetric": at / factor,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (scale * old)),
        "pytorch_half_pixel": centred * (new > 1),
        "tf_half_pixel_for_nn": centred + 0.5,
        "align_corners": at * (old - 1) / max(new - 1, 1),
    }.get(way)
    return None if found is None else found.clip(0, old - 1)


def _in_litert(way: str, old: int, new: int, *, nearest: bool) -> Array:
    """The same as LiteRT computes it. For nearest pixels, its float32 rounding matters."""
    if not nearest:
        return np.asarray(_positions(way, old, new, new / old))
    ends = way == "align_corners" and new > 1
    step = np.float32(old - ends) / np.float32(new - ends)
    at = (np.arange(new, dtype=np.float32) + 0.5 * (way == "half_pixel")) * step
    return np.asarray(np.minimum(np.floor(at + 0.5 * (way == "align_corners")), old - 1))


def _in_onnx(source: SourceNode, *, nearest: bool) -> list[Array]:
    """The positions along each axis."""
    x, is_old = source.x, source.known.opset < 11
    way = source.option("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    scales = np.divide(source.shape, x.shape)
    if given := source.option("scales"):
        scales[list(source.option("axes", range(x.rank)))] = given
    found = []
    for old, new, scale in zip(x.shape, source.shape, scales.tolist(), strict=True):
        positions = _positions("asymmetric" if scale == 1 else way, old, new, scale)
        source.require(positions is not None, f"Resize in the mode {way}")
        usual = ("floor" if scale > 1 else "ceil") if is_old else "round_prefer_floor"
        rounding = _ROUNDINGS[source.option("nearest_mode", usual)] if nearest else np.asarray
        found.append(rounding(positions))
    return found


def _resize(source: SourceNode) -> TensorView:
    x, mode = source.x, source.option("mode", "nearest")
    source.require(mode != "cubic", "cubic Resize")
    shrinks = np.less(source.shape, x.shape).any()
    source.require(not (shrinks and source.option("antialias", 0)), "Resize with antialiasing")
    policy = source.option("keep_aspect_ratio_policy", "stretch")
    source.require(policy == "stretch", "Resize that keeps the aspect ratio")
    nearest = mode == "nearest"
    wanted = _in_onnx(source, nearest=nearest)
    is_image = x.rank in (3, 4) and x.shape[:2] == source.shape[:2]
    for way, options in _WAYS.items():
        axes = zip(x.shape, source.shape, wanted, strict=True)
        if is_image and all(
            np.allclose(_in_litert(way, old, new, nearest=nearest), positions, rtol=0, atol=1e-3)
            for old, new, positions in axes
        ):
            image, shape = as_image(source)
            kernel = "RESIZE_NEAREST_NEIGHBOR" if nearest else "RESIZE_BILINEAR"
            return from_image(
                source, apply(kernel, [image, integers(shape[1:3])], shape, **options)
            )
    source.require(nearest or is_image, "linear Resize of other axes than the height and the width")
    source.require(nearest, "linear Resize by a scale that gives no whole number of pixels")
    y = x.tensor
    for axis, positions in enumerate(x.in_order(wanted)):
        y = take(y, positions.astype(int), axis)
    return x.holding(y)


CONVERTERS: dict[str, Converter] = {"Resize": _resize}
