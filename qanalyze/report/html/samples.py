"""What the template of the worst samples needs: marked texts, and places for boxes."""

import base64
import re
from collections.abc import Iterator
from difflib import SequenceMatcher

from qanalyze.results.samples import ShownBox

_COARSE_WIDTH = 64
_WIDTH_IN_PNG = slice(16, 20)


def marked_against(text: str, other: str) -> Iterator[tuple[str, bool]]:
    """The parts of `text`, each with whether `other` lacks it. A line break is shown as a sign."""
    is_by_word = " " in text.strip() or " " in other.strip()
    pattern = re.compile(r" ?\w+|." if is_by_word else ".")
    pieces, others = (pattern.findall(each.replace("\n", "↵")) for each in (text, other))
    for kind, start, stop, _, _ in SequenceMatcher(None, pieces, others, False).get_opcodes():
        if stop > start:
            yield "".join(pieces[start:stop]), kind != "equal"


def box_style(box: ShownBox) -> str:
    """The CSS that lays a box over its picture."""
    left, top, right, bottom = (min(max(corner, 0), 1) for corner in box.corners)
    return f"inset:{top:.1%} {1 - right:.1%} {1 - bottom:.1%} {left:.1%}"


def box_classes(box: ShownBox) -> str:
    """Its CSS classes. The label of a box on the right extends to the left, so it is not cut."""
    side = "right" if box.corners[0] + box.corners[2] > 1 else "left"
    return f"{side} changed" if box.changed else side


def is_coarse(png: str) -> bool:
    """Whether a picture has so few pixels that they should be shown as squares."""
    return int.from_bytes(base64.b64decode(png[:28])[_WIDTH_IN_PNG]) < _COARSE_WIDTH
