"""Where a result goes: the terminal and files. Paths are checked before any work is done."""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, TypedDict

import click

from qanalyze.cli import console
from qanalyze.commands.declare import Option
from qanalyze.errors import OptionError, RefusalError
from qanalyze.files import (
    PathLike,
    atomic_write,
    check_distinct,
    check_output,
    descriptor,
    named_files,
    staging,
)
from qanalyze.progress import waiting
from qanalyze.report.view import Display
from qanalyze.shell import command_line

GATE_FAILED = 1
REPLACING = "qanalyze.replacing"
"""Set in click's `meta` once the outputs start to take their places."""
_PLOT_FORMATS = ("png", "svg", "pdf")
_STDOUT = 1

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
        self._read: list[PathLike] = [*filter(None, inputs), *named_files(flags)]
        self._written: list[PathLike] = []
        self._target, self._recipe = flags.get("target"), flags.get("recipe")
        for path in (path for path in (*written, *others) if path is not None):
            self.claim(path)

    def claim(self, path: PathLike) -> None:
        """Check one more file that will be written."""
        check_output(path, self._read)
        check_distinct(path, self._written)
        if self._printed and descriptor(path) == _STDOUT:
            raise OptionError(
                f"--{self._printed[0]} - and {path} cannot share stdout. Name a file."
            )
        self._written.append(path)

    def claim_model(self, model: str, out: str | None) -> list[PathLike]:
        """Check the file or the folder that `-o` names, and give each model's own file there."""
        from qanalyze.context.sources import check_place, destinations_of
        from qanalyze.context.tflite import names_tflite, require_litert
        from qanalyze.recipes.recipe import load_recipe
        from qanalyze.recipes.targets import load_target

        if out is None:
            return []
        destinations = destinations_of(model)
        self._read += [source for destination in destinations for source in destination.sources]
        if not destinations[0].is_folder(out):
            if len(destinations) > 1:
                raise OptionError(
                    f"{model} has several models, and {out} is one file. Name a folder."
                )
            self.claim(out)
            if names_tflite(out):
                stored = load_recipe(self._recipe).target if self._recipe else None
                require_litert(out, load_target(self._target or stored).runtime)
            return [out]
        files = [destination.model_file(out) for destination in destinations]
        for destination, file in zip(destinations, files, strict=True):
            check_place(destination, out, self._read)
            check_distinct(file, self._written)
        self._written += files
        return files

    def emit(
        self, result: Any, *writers: Callable[[], None] | None, failure: str | None = None
    ) -> None:
        """Print the result and write its reports. `writers` write its model and the like.

        All files are put in place together. The reports are written even if a writer refuses its
        model. That refusal, or else `failure`, then ends the command.
        """
        context = click.get_current_context()
        words = context.meta["qanalyze.words"]
        if words[0] == "replay":  # the result names the program, without its arguments
            words = words[: words.index("--")]
        if words[0] != "show":
            result = replace(result, command=command_line(["qanalyze", *words]))
        with staging([*self._read, *result._inputs]), warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", UserWarning)
            try:
                with staging(), waiting("Checking and saving"):
                    for writer in filter(None, writers):
                        writer()
            except RefusalError as refusal:
                failure = str(refusal)
            unchecked = [str(warning.message) for warning in told]
            self._report(result)
            context.meta[REPLACING] = True
        for note in unchecked:
            console.tell(note)
        if failure is not None:
            console.tell(failure, "red")
            context.exit(GATE_FAILED)

    def _report(self, result: Any) -> None:
        from qanalyze.report import render, terminal

        blocks = render.blocks(result, self.display)
        writers = {"json": result.to_json, "csv": result.to_csv, "html": result.to_html}
        for key, writer in writers.items():
            if self._files[key] is not None and key not in self._printed:
                writer(self._files[key])
        if self._plot_format is not None:
            from qanalyze.report.plots import figures

            picture = figures.sheet(result, self._plot_format)
            with atomic_write(self._files["plot"]) as file:
                file.write(picture)
        for key in self._printed:
            console.write(writers[key](None))
        if self._printed or _STDOUT in map(descriptor, self._written):
            for note in result.notes:
                console.tell(note)
        else:
            console.show(terminal.lines(blocks, console.width()))


def saver(made: Any, path: str | None, **options: Any) -> Callable[[], None] | None:
    """What writes a result's model, or a recipe, if the user named a file for it."""
    return None if path is None else partial(made.save, path, **options)


def _plot_format(path: str | None) -> str | None:
    if path is None:
        return None
    format = os.path.splitext(path)[1][1:].lower()
    if format not in _PLOT_FORMATS:
        raise OptionError(f"--plot saves .png, .svg or .pdf, but got {path}. Change its suffix.")
    return format


def failed_gate(result: Any, least: float | None) -> str | None:
    """Why the result fails `--fail-below`, if it does."""
    from qanalyze.results.figures import OutputRow
    from qanalyze.results.verdict import gate_failure

    if least is None:
        return None
    if result.kind == "variants":
        failures = ((row.name, gate_failure(row.verdict, [], least)) for row in result.variants)
        return next(
            (f"--fail-below fails for {name}: {why}" for name, why in failures if why), None
        )
    gated_results: Any = getattr(result, "results", [result])
    for gated in gated_results.values() if result.kind == "parts" else gated_results:
        if not hasattr(gated, "output_qsnr"):
            raise OptionError(
                f"--fail-below needs a result with outputs, but this is {gated.kind}."
            )
        verdict, outputs = getattr(gated, "verdict", None), getattr(gated, "outputs", [])
        if not all(isinstance(row, OutputRow) for row in outputs) or not (verdict or outputs):
            outputs = [OutputRow(name="output", qsnr=gated.output_qsnr)]
        if failure := gate_failure(verdict, outputs, least):
            return f"--fail-below fails: {failure}"
        if verdict is not None and not verdict.unseen:
            console.tell(
                "--fail-below holds, but only on the samples that set the ranges. With 8 or more "
                "in --data, some are held out."
            )
    return None
