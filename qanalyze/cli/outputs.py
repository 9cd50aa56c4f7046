"""Where a result goes: the terminal and files. Paths are checked before any work is done."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NoReturn, TypedDict

import click

from qanalyze.cli import console
from qanalyze.commands.declare import Option
from qanalyze.errors import OptionError, OutputError
from qanalyze.files import atomic_write, check_output
from qanalyze.report.view import Display
from qanalyze.units import meets

GATE_FAILED = 1
_PLOT_FORMATS = ("png", "svg", "pdf")
_INPUT_FLAGS = ("data", "calib", "recipe", "labels", "classes", "match")

_output = partial(Option, section="Output")


class OutputFlags(TypedDict):
    """Of every command."""

    all: Annotated[bool, _output("List every row.")]
    top: Annotated[int, _output("List this many rows.", "N", int)]
    json: Annotated[str, _output("Save the result; - prints it in place of the table.", "FILE")]
    csv: Annotated[str, _output("Save the main table; - prints it in place of the table.", "FILE")]
    html: Annotated[str, _output("Save a report that opens offline.", "FILE")]
    plot: Annotated[str, _output("Save the plots as .png, .svg or .pdf.", "FILE")]


class SortFlags(OutputFlags):
    """Of the commands whose rows can be sorted."""

    sort: Annotated[str, _output("Order the rows by this field, worst first.", "FIELD")]


class RowFlags(SortFlags):
    """Of the commands whose rows also have channels."""

    channels: Annotated[str, _output("List one node's channels.", "NODE")]


class Outputs:
    """Takes the `RowFlags` out of a command's `flags`."""

    def __init__(
        self,
        flags: dict[str, Any],
        inputs: Iterable[str | None] = (),
        others: Iterable[str | None] = (),
    ) -> None:
        """`inputs` are the command's arguments, and `others` the further files that it writes."""
        self._files = {key: flags.pop(key) for key in ("json", "csv", "html", "plot")}
        shown = {key: flags.pop(key, None) for key in ("top", "sort", "channels")}
        if shown["top"] is not None and shown["top"] < 1:
            raise OptionError(f"--top is {shown['top']}. Give a whole number, 1 or more.")
        self.display = Display(all=flags.pop("all"), **shown)
        self._printed = [key for key in ("json", "csv") if self._files[key] == "-"]
        if len(self._printed) > 1:
            raise OptionError("--json - and --csv - cannot share stdout. Give one a file name.")
        self._plot_format = _plot_format(self._files["plot"])
        if self._files["html"] == "-":
            raise OptionError("--html writes a file. Give it a name, such as report.html.")
        written = [path for key, path in self._files.items() if key not in self._printed]
        read = [path for path in (*inputs, *map(flags.get, _INPUT_FLAGS)) if path is not None]
        self._written = [path for path in (*written, *others) if path is not None]
        places = [os.path.realpath(path) for path in self._written]
        for path, place in zip(self._written, places, strict=True):
            check_output(path, read)
            if places.count(place) > 1 and (os.path.isfile(path) or not os.path.exists(path)):
                raise OutputError(f"two outputs are both named {path}. Give each its own name.")

    def emit(self, result: Any, *, model: str | None = None, recipe: str | None = None) -> None:
        """Write the files asked for, the result's model and recipe too, then print the result."""
        from qanalyze.report import render, terminal

        words = click.get_current_context().meta["qanalyze.words"]
        if words[0] != "show":
            result = replace(result, command=shlex.join(["qanalyze", *words]))
        blocks = render.blocks(result, self.display)
        for path in self._written:
            check_output(path, result._inputs)
        if model is not None:
            result.save(model)
        if recipe is not None:
            result.recipe.save(recipe)
        writers = {"json": result.to_json, "csv": result.to_csv, "html": result.to_html}
        for key, writer in writers.items():
            if self._files[key] is not None and key not in self._printed:
                writer(self._files[key])
        if self._plot_format is not None:
            picture = render.sheet(result, self._plot_format)
            with atomic_write(self._files["plot"]) as file:
                file.write(picture)
        for key in self._printed:
            console.write(writers[key](None))
            for note in result.notes:
                console.tell(note)
        if not self._printed:
            console.show(terminal.lines(blocks, console.width()))


def _plot_format(path: str | None) -> str | None:
    if path is None:
        return None
    format = os.path.splitext(path)[1][1:].lower()
    if format not in _PLOT_FORMATS:
        raise OptionError(f"--plot saves .png, .svg or .pdf, but got {path}. Change its suffix.")
    return format


def fail(message: str) -> NoReturn:
    """Say that a gate failed or a target was missed, and exit."""
    console.tell(message, "red")
    click.get_current_context().exit(GATE_FAILED)


def check_gate(result: Any, least: float | None) -> None:
    """Exit 1 if the worst output is below `least`, or cannot be compared."""
    for gated in getattr(result, "results", [result]) if least is not None else ():
        if not hasattr(gated, "output_qsnr"):
            raise OptionError(
                f"--fail-below needs a result with outputs, but this is {gated.kind}."
            )
        if (qsnr := gated.output_qsnr) is None:
            fail("--fail-below: an output could not be compared, so the gate fails.")
        if not meets(qsnr, least):
            fail(f"--fail-below: the output's QSNR is {qsnr:.2f} dB, under {least:g} dB.")
