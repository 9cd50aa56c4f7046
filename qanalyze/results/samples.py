"""The samples that suffer most, and what both models make of them."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ShownBox:
    """One of a detector's boxes."""

    corners: list[float]
    """x1, y1, x2 and y2, as shares of the input's size."""
    label: str
    score: float
    changed: bool
    """The other model has no such box."""


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """An input or an answer: in words, as a picture, or as boxes on the input's picture."""

    text: str = ""
    png: str = field(default="", repr=False)
    """In base64."""
    boxes: list[ShownBox] | None = None
    is_prose: bool = False
    """The text is a sequence of words, which can be matched with the other model's."""


@dataclass(frozen=True, kw_only=True)
class WorstSample:
    """One sample of the data, with what both models make of it."""

    index: int
    file: str | None = None
    qsnr: float
    tensor: str | None = None
    """The output that has this QSNR, which is the sample's lowest."""
    changes: int | None = None
    """How many of its answers differ: classes, labels, boxes, pixels, characters or tokens."""
    input: Exhibit | None = None
    reference: Exhibit | None = None
    quantized: Exhibit | None = None
    difference: Exhibit | None = None
    """These four show the user's data. They and `changes` are kept only under `--show-samples`."""
    _prompt: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """For a language model: the tokens that both models are yet to continue."""
