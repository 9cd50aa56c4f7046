"""A folder of images, or pictures that stand in for one, fitted to the model's input."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from qanalyze.data.dataset import Feeds, Source
from qanalyze.data.fit import is_float
from qanalyze.data.folders import class_folders, digest_files, inside, reading, short_name
from qanalyze.data.hooks import ModelHooks
from qanalyze.data.inputs import Input, batch_size, channel_axis, only_input, required
from qanalyze.data.normalisation import WHITE, Normalisation, TrialImages
from qanalyze.data.options import DataOptions, channel_values
from qanalyze.data.sampling import select_samples
from qanalyze.data.stand_in.pictures import Pictures
from qanalyze.errors import DataError, OptionError, listing
from qanalyze.folder.configuration import Configuration
from qanalyze.folder.images import ConfiguredResize, Size, configured_resize
from qanalyze.limits import MAX_TENSOR_BYTES
from qanalyze.metrics.figures import Array

ImageAt = Callable[[int], Path | Image.Image]

_SUFFIXES = ".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .pbm".split()  # noqa: SIM905
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DEEP_WHITE = 65535.0
_TRIAL_IMAGES = 24
"""This many images are enough for a model to show which normalisation it takes."""
_LETTERBOX_GREY = 114
"""The padding that YOLO models are trained with."""
_FAULTS = (OSError, ValueError, SyntaxError, EOFError, TypeError, Image.DecompressionBombError)
_LEAST_SIDE = 16
"""An input with smaller sides is not taken for an image, unless the user gives images."""
_HIGHEST_STRIP = 64
"""An input of open width that is at most this many pixels high is taken to read a line of text."""
_STRIP_WIDTH = 320
"""The width of the pictures that are generated for such an input."""
_RESIZED = {
    "stretch": "stretched to {}",
    "letterbox": "letterboxed to {}",
    "crop": "scaled and centre-cropped to {}",
}


def is_image(path: Path) -> bool:
    """Whether a file is named as an image."""
    return path.suffix.lower() in _SUFFIXES


@dataclass(frozen=True)
class _Preprocessor:
    """The resizing, normalisation and layout that turn an image into an input tensor."""

    spec: Input
    axis: int | None
    """Where the colours lie: -3, -1, or None for an input without such an axis."""
    channels: int
    height: int | None
    width: int | None
    resize: str
    normalisation: Normalisation
    scale_given: bool
    configured: ConfiguredResize | None
    """The publisher's way to resize. If it is given, `resize` is ignored."""

    def __str__(self) -> str:
        colours = "grey" if self.channels == 1 else _MODES[self.channels]
        given = self.normalisation
        steps = [colours.replace("RGB", "BGR") if given.bgr else colours]
        if self.configured is not None:
            steps.append(str(self.configured))
        elif self.height and self.width:
            steps.append(_RESIZED[self.resize].format(f"{self.height}×{self.width}"))
        elif self.height or self.width:
            side = "high" if self.height else "wide"
            steps.append(f"scaled to {self.height or self.width} {side}")
        else:
            steps.append("at their own size (--shape sets one)")
        steps.append(f"divided by {given.scale:g}" if given.scale != 1 else "from 0 to 255")
        for name, values, plain in (("mean", given.mean, 0), ("std", given.std, 1)):
            if set(values) != {plain}:
                steps.append(f"{name} {','.join(f'{value:g}' for value in values)}")
        layout = {-3: ", channels first", -1: ", channels last", None: ""}[self.axis]
        return f"Images were fed as {', '.join(steps)}{layout}."

    def pixels(self, image: Path | Image.Image) -> Array:
        """One resized image as float32 [height, width, channels], not yet normalised."""
        # Pillow would multiply the colours by alpha to resize them together.
        planes = self._planes(image) if isinstance(image, Path) else image.split()
        planes = [self._resized(plane, at == 3) for at, plane in enumerate(planes)]
        pixels = np.stack([np.asarray(plane, np.float32) for plane in planes], -1)
        # Pillow cannot convert grey of more than 8 bits to colour.
        if pixels.shape[2] != self.channels:
            pixels = np.repeat(pixels, self.channels, 2)
            pixels[..., 3:] = max(WHITE, self.normalisation.scale)
        return pixels

    def tensor(self, pixels: Array, normalisation: Normalisation) -> Array:
        """The pixels of one image or of a batch, in the input's scale, type and layout."""
        values = normalisation.apply(pixels)
        if not is_float(self.spec.dtype):
            values = np.rint(values)
        values = values.astype(self.spec.dtype, copy=False)
        values = values[..., 0] if self.axis is None else np.moveaxis(values, -1, self.axis)
        return np.ascontiguousarray(values)

    def _planes(self, path: Path) -> Sequence[Image.Image]:
        """Read an image's channels, from 0 to 255 unless the scale or the input needs more bits."""
        image, white = _decode(path, _MODES[self.channels])
        if white == WHITE:
            return image.split()
        pixels = np.asarray(image, np.float32)
        if white is None and not (self.scale_given or self.spec.dtype == np.int32):
            raise DataError(
                f"{path} holds {'float' if image.mode == 'F' else 'signed or 32-bit'} pixels from "
                f"{pixels.min():g} to {pixels.max():g}, whose full range is not known. Give the "
                "value of white with --pixel-scale, or save the samples as .npy."
            )
        if white is not None and self.normalisation.scale <= WHITE and self.spec.dtype != np.uint16:
            pixels = pixels / np.float32(white / WHITE)
        return [Image.fromarray(pixels)]

    def _resized(self, image: Image.Image, is_alpha: bool) -> Image.Image:
        if (configured := self.configured) is not None:
            high, wide = configured.scaled_size(image.height, image.width)
            (top, left), crop = configured.corner(high, wide), configured.crop or (high, wide)
            scaled = image.resize((wide, high), configured.resample)
            return scaled.crop((left, top, left + crop[1], top + crop[0]))
        bilinear = Image.Resampling.BILINEAR
        ratios = [new / old for new, old in zip((self.width, self.height), image.size) if new]  # noqa: B905
        width, height = (max(1, round(side * min(ratios, default=1))) for side in image.size)
        size = (self.width or width, self.height or height)
        if self.resize == "crop":
            return ImageOps.fit(image, size, bilinear)
        if self.resize == "stretch":
            return image.resize(size, bilinear)
        canvas = Image.new(image.mode, size, int(WHITE) if is_alpha else _LETTERBOX_GREY)
        corner = ((size[0] - width) // 2, (size[1] - height) // 2)
        canvas.paste(image.resize((width, height), bilinear), corner)
        return canvas


def _decode(path: Path, mode: str) -> tuple[Image.Image, float | None]:
    """Read an image upright, in `mode` if it has 8 bits. Also give its value of white, if known."""
    with reading(path), open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            opened = Image.open(file, formats=_FORMATS)
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16") or (image.mode == "I" and opened.format != "TIFF"):
                return image, _DEEP_WHITE
            return (image, None) if image.mode in ("I", "F") else (image.convert(mode), WHITE)
        except _FAULTS as error:
            reason = "unknown content" if isinstance(error, UnidentifiedImageError) else error
            raise DataError(
                f"{path} cannot be read as an image ({reason}). Replace or remove it."
            ) from error


def _preprocessor(
    specs: Sequence[Input], options: DataOptions, configuration: Configuration, origin: str
) -> _Preprocessor:
    spec = only_input(specs, f"the images in {origin}")
    axis, channels, height, width = _geometry(spec, origin)
    configured = None
    if options.resize is None:
        configured = configured_resize(configuration)
        configured = configured and configured.for_input(height, width)
    elif not (height or width) and (published := configured_resize(configuration)):
        height, width = published.final_size or (None, None)
    if 4 * channels * (height or 1) * (width or 1) > MAX_TENSOR_BYTES:
        raise DataError(f"input {spec.name!r} wants {spec}, past the limit for one tensor.")
    scaled = is_float(spec.dtype)
    if not scaled and (options.mean or options.std or options.pixel_scale not in (None, 1)):
        raise OptionError(
            f"input {spec.name!r} wants {spec}, so it takes pixels from 0 to 255 as they are. "
            "Leave out --pixel-scale, --mean and --std."
        )
    if options.bgr and channels == 1:
        raise OptionError(f"--bgr needs colours, but input {spec.name!r} is grey. Leave it out.")
    mean, std = channel_values("--mean", options.mean), channel_values("--std", options.std)
    for flag, values in (("--mean", mean), ("--std", std)):
        if values is not None and len(values) not in (1, channels):
            raise OptionError(
                f"{flag} has {len(values)} values, but input {spec.name!r} wants {spec}. "
                "Give one value, or one for each channel."
            )
    scale = options.pixel_scale or (WHITE if scaled else 1)
    resize = options.resize or "stretch"
    given = Normalisation("the flags", scale, mean or (0,), std or (1,), options.bgr)
    has_scale = options.pixel_scale is not None
    return _Preprocessor(spec, axis, channels, height, width, resize, given, has_scale, configured)


def _geometry(spec: Input, origin: str) -> tuple[int | None, int, int | None, int | None]:
    """The colour axis, and the channels, height and width that an input wants."""
    dims = (None, 3, None, None) if spec.shape is None else spec.shape
    axis = channel_axis(dims)
    if axis is None and len(dims) > 3:
        axis = -1 if "chan" in str(dims[-1]).lower() else -3
    if len(dims) == 3 and spec.batch_axis == 0 and not (axis == -1 and dims[0] is None):
        axis = None
    sizes = [dim if isinstance(dim, int) else None for dim in dims]
    channels = 1 if axis is None else sizes.pop(axis) or 3
    numeric = is_float(spec.dtype) or (spec.dtype.kind in "iu" and spec.dtype != np.int8)
    if len(dims) not in (3, 4) or channels not in _MODES or spec.sequence or not numeric:
        raise DataError(
            f"{origin} holds images, but input {spec.name!r} wants {spec}, which is not an image "
            "of 1, 3 or 4 channels. Prepare the samples as a .npy file."
        )
    return axis, channels, sizes[-2], sizes[-1]


def image_source(
    folder: Path,
    files: Sequence[Path],
    specs: Sequence[Input],
    options: DataOptions,
    model: ModelHooks,
) -> Source:
    """One sample from each image. Folders inside `folder` name their images' classes."""
    origin, names = short_name(folder), [inside(folder, file) for file in files]
    preprocessor = _preprocessor(specs, options, model.configuration, origin)
    source = _source(origin, names, files.__getitem__, preprocessor, options, model)
    positions, settings = np.asarray(source.positions), source.digest()
    source = replace(
        source,
        names=[names[at] for at in positions],
        digest=lambda: digest_files([files[at] for at in positions]) + settings,
    )
    if (folders := class_folders(names)) is None:
        return source
    classes, labels = np.unique(folders, return_inverse=True)
    return replace(source, labels=labels[positions], classes=tuple(classes.tolist()))


def takes_pictures(specs: Sequence[Input], configuration: Configuration) -> bool:
    """Whether a model's only input is a colour image, by its shape or by its configuration."""
    if len(required(specs)) != 1:
        return False
    (spec,) = required(specs)
    if spec.sequence or len(spec.shape or ()) not in (3, 4):
        return False
    if not (is_float(spec.dtype) or spec.dtype == np.uint8):
        return False
    dims = list((spec.shape or ())[-3:])
    if len(spec.shape or ()) == 3 and spec.batch_axis is not None:
        return False
    if 3 not in (dims[0], dims[2]):
        return not isinstance(dims[0], int) and (
            spec.name == "pixel_values" or configured_resize(configuration) is not None
        )
    dims.remove(3)
    return all(not isinstance(side, int) or side >= _LEAST_SIDE for side in dims)


def picture_source(
    count: int, size: Size, specs: Sequence[Input], options: DataOptions, model: ModelHooks
) -> Source:
    """Generate `count` pictures, prepared as the user's own images would be.

    They have this `size`, as far as the model and its configuration leave that open.
    """
    origin = "the stand-in pictures"
    preprocessor = _preprocessor(specs, options, model.configuration, origin)
    height, width = preprocessor.height, preprocessor.width
    if preprocessor.configured is not None:
        height, width = preprocessor.configured.scaled_size(*size)
    elif height and not width and height <= _HIGHEST_STRIP:
        width = _STRIP_WIDTH
    size = height or width or size[0], width or height or size[1]
    pictures = Pictures(*size, options.seed)
    step = preprocessor.spec.batch or 1
    names = [f"picture {index}" for index in range(-(-count // step) * step)]
    source = _source(
        origin, names, cache(pictures), preprocessor, options, model, pictures.ordinary
    )
    identity = f"pictures {size} {options.seed}".encode() + source.digest()
    return replace(source, digest=lambda: identity)


def _source(
    origin: str,
    names: Sequence[str],
    image_at: ImageAt,
    preprocessor: _Preprocessor,
    options: DataOptions,
    model: ModelHooks,
    trial_image_at: ImageAt | None = None,
) -> Source:
    """Make a source of images. Its digest covers only their preparation, so callers extend it."""
    spec = preprocessor.spec
    batched = spec.shape is None or len(spec.shape) == 4 or preprocessor.axis is None
    step = batch_size([spec], options.batch_size) if batched else 1
    fixed = batched and spec.batch is not None
    taken = select_samples(len(names), options, step, fixed, origin)

    def pixels(rows: Sequence[int], image_at: ImageAt = image_at) -> Array:
        images = [preprocessor.pixels(image_at(row)) for row in rows]
        if len({image.shape for image in images}) > 1:
            raise DataError(
                f"{listing(names[row] for row in rows)} differ in size, so they cannot share "
                "a batch. Fix the size with --shape, or leave out --batch-size."
            )
        return np.stack(images) if batched else images[0]

    def trial_pixels() -> Iterator[Array]:
        """Yield the same images under any --samples and --seed, so every command chooses alike."""
        few = DataOptions(samples=_TRIAL_IMAGES)
        tried = select_samples(len(names), few, step if fixed else 1, fixed, origin)
        batches = map(tried.batch, range(len(tried.sizes)))
        return (pixels(rows, trial_image_at or image_at) for rows in batches)

    def ordered(normalisation: Normalisation) -> Normalisation:
        return normalisation.in_bgr() if options.bgr else normalisation

    def trial_tensor(batch: Array, normalisation: Normalisation) -> Array:
        return preprocessor.tensor(batch, ordered(normalisation))

    inferred = None
    if is_float(spec.dtype) and not (options.mean or options.std or options.pixel_scale):
        images = TrialImages(origin, spec.name, preprocessor.channels, trial_pixels, trial_tensor)
        inferred = model.normalisation(images)
    if inferred is not None:
        inferred = replace(inferred, normalisation=ordered(inferred.normalisation))
        preprocessor = replace(preprocessor, normalisation=inferred.normalisation)

    def read(indices: Sequence[int]) -> Feeds:
        for rows in map(taken.batch, indices):
            yield {spec.name: preprocessor.tensor(pixels(rows), preprocessor.normalisation)}

    notes = [str(preprocessor), *([inferred.note] if inferred else []), *taken.notes]
    if (configured := preprocessor.configured) is not None and configured.unapplied:
        notes.append(
            f"{configured.origin} also sets {listing(configured.unapplied)}, which was not "
            "applied. To follow it exactly, give the processor's own arrays."
        )
    digest = str(preprocessor).encode
    source = Source(origin, taken.sizes, read, digest, len(names), tuple(notes), inferred=inferred)
    return replace(source, positions=taken.positions)
