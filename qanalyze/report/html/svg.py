"""matplotlib's SVG, made fit to stand inside a page beside others."""

import re
from xml.etree import ElementTree

from markupsafe import Markup

from qanalyze.report.plots.canvas import BLUE, GREY, RED
from qanalyze.report.plots.figures import INK

_THEMED = {INK: "var(--ink)", GREY: "var(--quiet)", BLUE: "var(--blue)", RED: "var(--red)"}
_REFERENCE = re.compile(r"^(url\()?#")
_FONTS = re.compile(r"'DejaVu Sans'[^;]*")
_EXTRA_DIGITS = re.compile(r"(?<=\.\d\d)\d+")


def inline(svg: bytes, title: str, prefix: str) -> Markup:
    """An element that takes its colours, font and size from the page, with ids of its own."""
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag = _local(element.tag)
        element.attrib = {_local(key): value for key, value in element.attrib.items()}
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.tag not in ("metadata", "style")]
    used = {
        _REFERENCE.sub("", value).rstrip(")")
        for element in root.iter()
        for key, value in element.attrib.items()
        if key in ("href", "clip-path")
    }
    for element in root.iter():
        element.attrib = {
            key: _attribute(key, value, prefix)
            for key, value in element.attrib.items()
            if key != "id" or value in used
        }
        element.tail = None
        element.text = element.text if element.tag == "text" else None
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": title}
    return Markup(ElementTree.tostring(root, "unicode"))


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def _attribute(key: str, value: str, prefix: str) -> str:
    if key == "id":
        return f"{prefix}-{value}"
    if key in ("href", "clip-path"):
        return value.replace("#", f"#{prefix}-")
    if key in ("d", "x", "y"):
        return " ".join(_EXTRA_DIGITS.sub("", value).split())
    if key == "style":
        for colour, variable in _THEMED.items():
            value = value.replace(colour, variable)
        return _FONTS.sub("var(--sans)", value)
    return value
