"""The true class of each pixel, from a folder with a mask for each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from qanalyze.data.dataset import Dataset
from qanalyze.data.folders import inside, reading, short_name
from qanalyze.data.image_labels import ImageFit, match_names
from qanalyze.errors import DataError
from qanalyze.metrics.figures import Array

_WHITE = 255
"""In a black-and-white mask this is the foreground. In any other it marks an ignored pixel."""
_UNLABELLED = -1
_LEAST_SOFT = 8
"""For a model of two classes, this many levels of grey are taken for a white shape's soft edges."""


@dataclass(frozen=True)
class MaskFiles:
    """Each sample's mask, which is read when it is needed."""

    files: Sequence[Path]
    fit: ImageFit | None

    @classmethod
    def of(cls, folder: Path, files: Sequence[Path], data: Dataset, fit: ImageFit | None) -> Self:
        """Match the mask images in a folder to the samples."""
        origin, chosen = f"the folder {short_name(folder)}", []
        for index, at in enumerate(match_names([inside(folder, f) for f in files], data, origin)):
            if at is None:
                raise DataError(
                    f"{origin} has no mask for {data.sample_name(index)}. Add one under that name, "
                    "or take the image out of the data."
                )
            chosen.append(files[at])
        return cls(chosen, fit)

    def read(self, sample: int, height: int, width: int, classes: int | None) -> Array:
        """One mask at the size of the model's output. A pixel that does not count is negative."""
        path = self.files[sample]
        mask = _decode(path)
        # Masks that plainly hold class numbers need no look at the others.
        is_plain = mask.max() < min(classes or _WHITE, _WHITE) and classes != 2
        if not is_plain and self._is_black_and_white(classes):
            mask = (mask > _WHITE // 2).astype(np.int64)
        elif (classes or 0) <= _WHITE:
            mask[mask == _WHITE] = _UNLABELLED
        if classes is not None and mask.max() >= classes:
            raise DataError(
                f"{path} holds the value {mask.max()}, but the model's {classes} classes are 0 to "
                f"{classes - 1}. Save each mask as a PNG whose pixels are class numbers."
            )
        starts, sizes = (
            (np.zeros(2), np.ones(2)) if self.fit is None else self.fit.place(*mask.shape)
        )
        columns, rows = (
            np.floor(((np.arange(new) + 0.5) / new - start) / size * old + 1e-9).astype(int)
            for new, old, start, size in zip(
                (width, height), mask.shape[::-1], starts, sizes, strict=True
            )
        )
        # A letterbox's padding lies outside the mask.
        framed = np.pad(mask, 1, constant_values=_UNLABELLED)
        return np.asarray(framed.take(rows + 1, 0, mode="clip").take(columns + 1, 1, mode="clip"))

    def _is_black_and_white(self, classes: int | None) -> bool:
        """Whether white is the foreground. One mask cannot tell, as it may hold no object."""
        levels = self._levels
        greys = len(levels - {0, _WHITE})
        if _WHITE in levels and not greys and classes not in (2, None):
            raise DataError(
                f"the masks in {short_name(self.files[0].parent)} are black and white, but the "
                f"model has {classes} classes. Give each pixel its class's number."
            )
        return _WHITE in levels and (not greys or (classes == 2 and greys >= _LEAST_SOFT))

    @cached_property
    def _levels(self) -> set[int]:
        """The pixel values in the masks.

        Reading stops once both white and a grey have been seen.
        """
        levels: set[int] = set()
        for path in self.files:
            levels.update(np.unique(_decode(path)).tolist())
            if _WHITE in levels and levels - {0, _WHITE}:
                break
        return levels


def _decode(path: Path) -> Array:
    """Read a mask as its palette's indices, or as levels of grey."""
    from PIL import Image

    with reading(path), Image.open(path) as image:
        pixels = np.array(image).astype(np.int64)
    if pixels.ndim == 3:
        colours = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
        if (colours != colours[..., :1]).any():
            raise DataError(
                f"{path} is in colour, so its classes are not known. Save each mask in grey or "
                "with a palette, with the class's number in each pixel."
            )
        return pixels[..., 0]
    return pixels
