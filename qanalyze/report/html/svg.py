"""matplotlib's SVG, made fit to stand inside a page beside others."""

import re
from xml.etree import ElementTree

from markupsafe import Markup

from qanalyze.report.plots.canvas import BLUE, GREY, RED
from qanalyze.report.plots.figures import INK

_THEMED = {INK: "var(--ink)", GREY: "var(--quiet)", BLUE: "var(--blue)", RED: "var(--red)"}
_FONTS = re.compile(r"'DejaVu Sans'[^;]*")
_EXTRA_DIGITS = re.compile(r"(?<=\.\d\d)\d+")


def inline(svg: bytes, title: str) -> Markup:
    """An element that takes its colours, font and size from the page."""
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag = _local(element.tag)
        element[:] = [child for child in element if _local(child.tag) not in ("metadata", "style")]
        element.attrib = {_local(key): _attribute(key, x) for key, x in element.attrib.items()}
        if element.tag == "g":  # every plot numbers its groups alike, and nothing refers to them
            element.attrib.pop("id", None)
        element.tail = None
        element.text = element.text if element.tag == "text" else None
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": title}
    return Markup(ElementTree.tostring(root, "unicode"))


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _attribute(key: str, value: str) -> str:
    if key in ("d", "x", "y"):
        return " ".join(_EXTRA_DIGITS.sub("", value).split())
    if key == "style":
        for colour, variable in _THEMED.items():
            value = value.replace(colour, variable)
        return _FONTS.sub("var(--sans)", value)
    return value
