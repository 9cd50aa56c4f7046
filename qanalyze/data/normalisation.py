"""The usual ways to turn pixels into a model's input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qanalyze.metrics.figures import Array

WHITE = 255.0


@dataclass(frozen=True)
class Normalisation:
    """A pixel from 0 to 255 becomes (pixel / scale − mean) / std."""

    name: str
    scale: float = WHITE
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    bgr: bool = False
    """Whether blue comes first, also in `mean` and `std`."""

    @property
    def flags(self) -> str:
        """The command-line flags that ask for this normalisation."""
        flags = [
            f"{flag} {','.join(f'{value:g}' for value in values)}"
            for flag, values, plain in (("--mean", self.mean, 0), ("--std", self.std, 1))
            if set(values) != {plain}
        ]
        if self.scale != WHITE or not flags:
            flags.insert(0, f"--pixel-scale {self.scale:g}")
        return " ".join([*flags, "--bgr"] if self.bgr else flags)

    def in_bgr(self) -> Self:
        """The same, with blue first."""
        if self.bgr:
            return self
        return replace(self, mean=self.mean[::-1], std=self.std[::-1], bgr=True)

    def apply(self, pixels: Array) -> Array:
        """Normalise float32 pixels whose last axis holds the colours, with red first."""
        if self.bgr:
            pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return (pixels / np.float32(self.scale) - mean) / std


UNIT = Normalisation("0 to 1")
BYTES = Normalisation("0 to 255", scale=1)
SIGNED = Normalisation("−1 to 1", mean=(0.5,), std=(0.5,))
IMAGENET = Normalisation(
    "ImageNet's mean and std", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)
CAFFE = Normalisation("Caffe's mean", scale=1, mean=(103.939, 116.779, 123.68), bgr=True)
_BY_CHANNELS = {
    1: (
        Normalisation("ImageNet's mean and std for grey", mean=(0.449,), std=(0.226,)),
        Normalisation("MNIST's mean and std", mean=(0.1307,), std=(0.3081,)),
    ),
    3: (
        IMAGENET,
        CAFFE,
        Normalisation("Caffe's mean in RGB", scale=1, mean=CAFFE.mean[::-1]),
        Normalisation(
            "CLIP's mean and std", mean=(0.4815, 0.4578, 0.4082), std=(0.2686, 0.2613, 0.2758)
        ),
    ),
}


def usual_normalisations(channels: int) -> list[Normalisation]:
    """The usual normalisations for this number of channels.

    Of two similar ones, the commoner is first.
    """
    return [UNIT, BYTES, SIGNED, *_BY_CHANNELS.get(channels, ())]


@dataclass(frozen=True)
class TrialImages:
    """A few of the user's images, on which a model can try normalisations."""

    origin: str
    input: str
    """The name of the input that they feed."""
    channels: int
    pixels: Callable[[], Iterator[Array]]
    """Yields batches of them, resized but not normalised."""
    tensor: Callable[[Array, Normalisation], Array]
    """Turns such a batch into the value of the input."""


@dataclass(frozen=True)
class Inferred:
    """The normalisation for images that came without flags."""

    normalisation: Normalisation = UNIT
    reason: str | None = None
    """The evidence for it in the model, worded to start a sentence. None if it is only assumed."""

    @property
    def note(self) -> str:
        """What to tell the user."""
        if self.reason is None:
            return (
                "The model does not show how its images are normalised, so pixels from "
                f"{self.normalisation.name} were assumed. If it was trained on another scale, "
                "every range is wrong: give that scale with --mean and --std."
            )
        return (
            f"{self.reason}, so the images were fed as with {self.normalisation.flags}. To choose "
            "otherwise, give --mean and --std, or --pixel-scale."
        )
