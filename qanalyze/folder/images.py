"""How a publisher resizes a model's images: preprocessor_config.json, or timm's config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from qanalyze.errors import FormatError
from qanalyze.folder.configuration import Configuration

Size = tuple[int, int]
"""A height and a width."""

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""The resampling filters, in the order of Pillow's numbers, which is how transformers saves
them."""
_SIZE_IS_SHORT_SIDE = ("CLIP", "ChineseCLIP", "Bit", "ConvNext", "MobileNet", "MobileViT", "Detr")
"""These processors read a lone number as the shorter side. The others read it as a square."""
_CONVNEXT_STRETCHES_FROM = 384
_OTHER_STEPS = ("do_thumbnail", "do_align_long_axis", "keep_aspect_ratio", "pad_size")
_PADS_ONLY_BATCHES = ("Detr", "Yolos")


@dataclass(frozen=True, kw_only=True)
class ConfiguredResize:
    """An image is resized to `size` or to a shorter side of `shortest`, and then cropped."""

    origin: str
    """The name of the file that these settings come from."""
    size: Size | None = None
    shortest: int | None = None
    longest: int | None = None
    """The limit on the longer side, when `shortest` is used."""
    crop: Size | None = None
    """The size of the centre crop."""
    resample: int = _FILTERS.index("bilinear")
    rounds_corner: bool = False
    """Whether an off-centre crop's corner is rounded (timm) or rounded down (transformers)."""
    unapplied: tuple[str, ...] = ()
    """The settings that ask for further steps, which we do not apply."""

    def __str__(self) -> str:
        scaled = f"scaled to a shorter side of {self.shortest}" if self.shortest else "unscaled"
        steps = "stretched to {}×{}".format(*self.size) if self.size else scaled
        steps += f" ({_FILTERS[self.resample]})"
        if self.crop not in (None, self.size):
            steps += " and centre-cropped to {}×{}".format(*self.crop or ())
        return f"{steps} as {self.origin} says"

    @property
    def final_size(self) -> Size | None:
        """The size after resizing and cropping, or None if it depends on the image."""
        return self.crop or self.size

    def scaled_size(self, height: int, width: int) -> Size:
        """The size of an image before it is cropped."""
        if self.size is not None or self.shortest is None:
            return self.size or (height, width)
        short, long = sorted((height, width))
        new_short, new_long = self.shortest, int(self.shortest * long / short)
        if self.longest is not None and self.shortest * long / short > self.longest:
            new_short, new_long = max(round(self.longest * short / long), 1), self.longest
        return (new_short, new_long) if height <= width else (new_long, new_short)

    def corner(self, height: int, width: int) -> Size:
        """Where the crop starts in the scaled image."""
        spare = (height - self.crop[0], width - self.crop[1]) if self.crop else (0, 0)
        top, left = (round(side / 2) if self.rounds_corner else side // 2 for side in spare)
        return top, left

    def for_input(self, height: int | None, width: int | None) -> Self | None:
        """Adapt the steps to a model input of this size. None if the input fixes just one side."""
        if (height, width) in ((None, None), self.final_size):
            return self
        if height is None or width is None:
            return None
        if self.crop is None:
            return replace(self, size=(height, width))
        down, across = height / self.crop[0], width / self.crop[1]
        size = self.size and (round(self.size[0] * down), round(self.size[1] * across))
        shortest = self.shortest and round(self.shortest * max(down, across))
        return replace(self, size=size, shortest=shortest, crop=(height, width))


def timm_settings(configuration: Configuration) -> Mapping[str, Any]:
    """timm's `pretrained_cfg`, which Optimum saves at the top level. Empty for any other model."""
    config = configuration.record("config.json")
    if isinstance(nested := config.get("pretrained_cfg"), Mapping):
        return nested
    return config if "architecture" in config and "input_size" in config else {}


def processor_settings(configuration: Configuration) -> Mapping[str, Any]:
    """The settings of transformers' image processor, which may be part of a larger processor."""
    nested = configuration.record("processor_config.json").get("image_processor")
    alone = configuration.record("preprocessor_config.json")
    return alone or (nested if isinstance(nested, Mapping) else {})


def configured_resize(configuration: Configuration) -> ConfiguredResize | None:
    """Read how the folder's configuration resizes images. None if it does not say."""
    try:
        found = _of_transformers(processor_settings(configuration))
        found = found or _of_timm(timm_settings(configuration))
        sides = [*(found.size or ()), *(found.crop or ()), found.shortest] if found else []
        if any(side is not None and side < 1 for side in sides):
            raise ValueError("a size is not positive")
        return found and replace(found, resample=_FILTERS.index(_FILTERS[found.resample]))
    except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
        raise FormatError(
            f"the configuration beside the model has a faulty setting for resizing ({error}). "
            "Mend it, or choose with --resize and --shape."
        ) from error


def _of_timm(settings: Mapping[str, Any]) -> ConfiguredResize | None:
    if "input_size" not in settings:
        return None
    height, width = map(int, settings["input_size"][-2:])
    share, mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode", "center")
    scaled = int(height / share), int(width / share)
    return ConfiguredResize(
        origin="config.json",
        size=scaled if mode == "squash" else None,
        shortest=max(scaled),
        crop=(height, width),
        resample=_FILTERS.index(settings.get("interpolation", "bilinear")),
        rounds_corner=True,
        unapplied=("crop_mode",) if mode == "border" else (),
    )


def _of_transformers(settings: Mapping[str, Any]) -> ConfiguredResize | None:
    size, crop = settings.get("size"), settings.get("crop_size")
    kind = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
    crop = _size(crop) if crop is not None and settings.get("do_center_crop") else None
    if size is None or not settings.get("do_resize", True):
        return crop and ConfiguredResize(origin="preprocessor_config.json", crop=crop)
    if isinstance(size, int) and kind.startswith(_SIZE_IS_SHORT_SIDE):
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")}
    unapplied = [key for key in _OTHER_STEPS if settings.get(key)]
    if settings.get("do_pad") and not any(name in kind for name in _PADS_ONLY_BATCHES):
        unapplied.append("do_pad")
    found = ConfiguredResize(
        origin="preprocessor_config.json",
        crop=crop,
        resample=int(settings.get("resample", ConfiguredResize.resample)),
        unapplied=tuple(unapplied),
    )
    if not isinstance(size, Mapping) or "height" in size:
        return replace(found, size=_size(size))
    if "shortest_edge" not in size:
        return None
    shortest, longest = int(size["shortest_edge"]), size.get("longest_edge")
    if "crop_pct" not in settings:
        return replace(found, shortest=shortest, longest=longest and int(longest))
    if shortest >= _CONVNEXT_STRETCHES_FROM:
        return replace(found, size=(shortest, shortest))
    scaled = int(shortest / (settings["crop_pct"] or 0.875))
    return replace(found, shortest=scaled, crop=found.crop or (shortest, shortest))


def _size(given: Any) -> Size:
    if isinstance(given, Mapping):
        given = given["height"], given["width"]
    height, width = (given, given) if isinstance(given, int) else given
    return int(height), int(width)
