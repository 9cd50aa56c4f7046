"""Shared by the readers of image labels: matching files, and locating an image in the input."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from qanalyze.data.dataset import Dataset
from qanalyze.data.folders import reading
from qanalyze.data.inputs import channel_axis
from qanalyze.errors import DataError, listing
from qanalyze.folder.images import ConfiguredResize
from qanalyze.graph.inputs import Feed
from qanalyze.metrics.figures import Array

_ORIENTATION = 274
"""The EXIF tag for an image's orientation."""
_SIDEWAYS = (5, 6, 7, 8)
"""The values of that tag which swap an image's width and height."""
_LEAST_SIDE = 4


def image_size(feed: Feed) -> tuple[int, int] | None:
    """The height and the width of a feed's largest image. None if it holds no image."""
    sizes = []
    for values in (x for x in feed.values() if isinstance(x, np.ndarray) and x.ndim in (3, 4)):
        axis = channel_axis(values.shape)
        if axis is not None and (values.ndim == 4 or values.shape[axis] == 3):
            height, width = np.delete(values.shape[-3:], axis).tolist()
            if min(height, width) >= _LEAST_SIDE:
                sizes.append((height, width))
    return max(sizes, default=None)


@dataclass(frozen=True)
class ImageFit:
    """How the images of a folder were letterboxed or cropped to the model's input."""

    folder: Path
    crops: bool
    height: int
    width: int
    configured: ConfiguredResize | None = None
    """The publisher's way to crop, if that was used."""

    def place(self, height: int, width: int) -> tuple[Array, Array]:
        """The (x, y) start and the size of such an image in the input, as shares of the input."""
        whole, image = np.array([self.width, self.height]), np.array([width, height])
        if self.configured is not None:
            scaled = self.configured.scaled_size(height, width)
            return -np.flip(self.configured.corner(*scaled)) / whole, np.flip(scaled) / whole
        if self.crops:
            size = image * (whole / image).max()
            return (whole - size) / 2 / whole, size / whole
        # A letterbox takes whole pixels.
        size = np.maximum(np.rint(image * (whole / image).min()), 1)
        return (whole - size) // 2 / whole, size / whole

    def place_of(self, name: str) -> tuple[Array, Array]:
        """`place` for one of the folder's files."""
        from PIL import Image

        path = self.folder / name if self.folder.is_dir() else self.folder
        with reading(path), Image.open(path) as image:
            width, height = image.size
            is_sideways = image.getexif().get(_ORIENTATION) in _SIDEWAYS
        return self.place(width, height) if is_sideways else self.place(height, width)


def match_names(names: Sequence[str], data: Dataset, origin: str) -> list[int | None]:
    """For each sample, the index in `names` of its labels, or None if it has none.

    Samples that are files are matched by name without the suffix, and any others by their order.
    """
    if data.sample_name(0) is None:
        available = data.available or data.source_samples
        if len(names) != available:
            raise DataError(
                f"{origin} labels {len(names)} images, but {data.description} holds {available} "
                "samples, which have no file names to match them by. Label each sample, in the "
                "same order, or give --data as a folder of images."
            )
        return list(data.original_positions.tolist())
    paths = [PurePosixPath(name.replace("\\", "/")).with_suffix("") for name in names]
    uses = Counter(path.name for path in paths)
    places = {path.name: at for at, path in enumerate(paths) if uses[path.name] == 1}
    places |= {str(path): at for at, path in enumerate(paths)}
    samples = [PurePosixPath(data.sample_name(at) or "") for at in range(data.source_samples)]
    shared = Counter(sample.stem for sample in samples)
    found = []
    for sample in samples:
        place = places.get(str(sample.with_suffix("")))
        if place is None and uses[sample.stem] and max(uses[sample.stem], shared[sample.stem]) > 1:
            raise DataError(
                f"{origin} does not tell which labels are those of {sample}, as several files have "
                "that name. Give the labels the same subfolders as the images."
            )
        found.append(places.get(sample.stem) if place is None else place)
    if all(place is None for place in found):
        raise DataError(
            f"{origin} labels {listing(names, 2)}, but {data.description} holds "
            f"{listing(map(str, samples), 2)}. Name the labels as their images are named."
        )
    return found
