"""Collages of the three photographs that scikit-learn and matplotlib install.

A network's ranges follow from edges, textures and flat areas far more than from what an image
shows, and Gaussian noise has none of those. Crops at many scales, with their colours permuted and
some lettering, come close to real images.
"""

import string
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

from qanalyze.data.folders import reading

_PHOTOGRAPHS = (
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
)
_MOST_PATCHES = 4
_TEXTURED_SHARE = 0.25  # of the patches, which are otherwise plain crops
_LETTERED_SHARE = 0.125  # of the pictures
_STRIP_ASPECT = 3
"""An input that is this many times as wide as high reads a line of text."""


class Pictures:
    """An endless, seeded series of RGB pictures of one size."""

    def __init__(self, height: int, width: int, seed: int) -> None:
        self._size, self._seed = (width, height), seed
        self._photographs = [_installed(package, name) for package, name in _PHOTOGRAPHS]

    def __call__(self, index: int) -> Image.Image:
        generator = np.random.default_rng([self._seed, index])
        width, height = self._size
        picture = self._patch(generator, self._size)
        for _ in range(generator.integers(_MOST_PATCHES)):
            shares = generator.uniform(0.25, 0.7, 2)
            size = max(int(width * shares[0]), 1), max(int(height * shares[1]), 1)
            left, top = (generator.random(2) * np.subtract(self._size, size)).astype(int).tolist()
            outline = Image.new("L", size, 255 * int(generator.integers(2)))
            ImageDraw.Draw(outline).ellipse((0, 0, *size), fill=255)
            picture.paste(self._patch(generator, size), (left, top), outline)
        if width >= _STRIP_ASPECT * height:
            return _lettered(picture, generator, lines=1)
        if generator.random() < _LETTERED_SHARE:
            return _lettered(picture, generator, lines=int(generator.integers(4, 16)))
        return picture

    def ordinary(self, index: int) -> Image.Image:
        """A picture with the contrast of most photographs, on which to try normalisations."""
        return self._crop(np.random.default_rng(index), self._size)

    def _patch(self, generator: np.random.Generator, size: tuple[int, int]) -> Image.Image:
        is_textured = generator.random() < _TEXTURED_SHARE
        return self._texture(generator, size) if is_textured else self._crop(generator, size)

    def _crop(self, generator: np.random.Generator, size: tuple[int, int]) -> Image.Image:
        """A part of one photograph, which may be mirrored, darker, paler or in other colours."""
        photograph = self._photographs[generator.integers(len(self._photographs))]
        zoom = min(np.divide(photograph.size, size)) * generator.uniform(0.25, 1)
        part = np.multiply(size, zoom)
        corner = generator.random(2) * (photograph.size - part)
        box = (corner[0], corner[1], corner[0] + part[0], corner[1] + part[1])
        crop = photograph.resize(size, Image.Resampling.BILINEAR, box)
        if generator.integers(2):
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if generator.integers(3):
            bands = crop.split()
            crop = Image.merge("RGB", [bands[at] for at in generator.permutation(3)])
        crop = ImageEnhance.Color(crop).enhance(generator.uniform(0.2, 1.2))
        return ImageEnhance.Brightness(crop).enhance(generator.uniform(0.7, 1.3))

    def _texture(self, generator: np.random.Generator, size: tuple[int, int]) -> Image.Image:
        """A small piece of a photograph, at full contrast, repeated and turned.

        Fur, fabric and grilles excite a network more than anything in the three photographs.
        """
        photograph = self._photographs[generator.integers(len(self._photographs))]
        sides = np.exp(generator.uniform(np.log(6), np.log(80), 2))
        corner = generator.random(2) * (photograph.size - 2 * sides)
        box = (corner[0], corner[1], corner[0] + 2 * sides[0], corner[1] + 2 * sides[1])
        piece = photograph.resize((int(sides[0]), int(sides[1])), Image.Resampling.BILINEAR, box)
        pixels, reach = np.asarray(ImageOps.autocontrast(piece, 2)), 2 * max(size)
        tiled = np.pad(pixels, ((0, reach), (0, reach), (0, 0)), "symmetric")[:reach, :reach]
        turned = Image.fromarray(tiled).rotate(generator.uniform(0, 180), Image.Resampling.BILINEAR)
        left, top = ((reach - side) // 2 for side in size)
        texture = turned.crop((left, top, left + size[0], top + size[1]))
        return ImageEnhance.Color(texture).enhance(generator.uniform(0, 1.5))


def _lettered(picture: Image.Image, generator: np.random.Generator, lines: int) -> Image.Image:
    """Fade a picture, and write random words in black or white on some of its `lines`."""
    ink, paper = ("black", "white") if generator.integers(4) else ("white", "black")
    picture = Image.blend(picture, Image.new("RGB", picture.size, paper), generator.uniform(0.2, 1))
    pitch = picture.height / lines
    font = ImageFont.load_default(max(pitch * generator.uniform(0.5, 0.8), 4))
    letters = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 20)
    for line in range(lines):
        if lines == 1 or generator.integers(3):
            words = "".join(generator.choice(letters, generator.integers(4, 30))).strip()
            place = picture.width * generator.uniform(0, 0.1), pitch * (line + 0.1)
            ImageDraw.Draw(picture).text(place, words, fill=ink, font=font)
    return picture


def _installed(package: str, name: str) -> Image.Image:
    """Load a picture from an installed package without importing it, which would be slow."""
    found = find_spec(package)
    assert found is not None
    path = Path(str(found.origin)).parent / name
    with reading(path), Image.open(path) as image:
        return image.convert("RGB")
