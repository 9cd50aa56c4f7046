"""The arguments and flags that commands share. Defaults live in the Python functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from qanalyze.errors import ModelError, listing

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[F], F]


class _Number(click.types.FloatParamType):
    name = "number"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


NUMBER = _Number()
"""A float that is not NaN."""


class _Flag(click.Option):
    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


class Command(click.Command):
    """A command whose help lists its own flags first, and the shared ones under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) and isinstance(parameter, click.Option):
                sections.setdefault(getattr(parameter, "section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


def section(title: str, *flags: tuple[Any, ...]) -> Decorator[Any]:
    """A decorator for flags under one heading. Each is (names..., help, click's keywords)."""

    def decorate(function: F) -> F:
        for *names, text, keywords in reversed(flags):
            option = click.option(*names, cls=_Flag, section=title, help=text, **keywords)
            function = option(function)
        return function

    return decorate


def value(metavar: str, kind: Any = str, *, multiple: bool = False) -> dict[str, Any]:
    """click's keywords for a flag that takes a value."""
    return {"metavar": metavar, "type": kind, "multiple": multiple}


SWITCH = {"is_flag": True}
COUNT = value("N", click.IntRange(min=1))

model_argument = click.argument("model", required=False)

run_options = section(
    "Data and runtime",
    ("--data", "Samples: .npy, .npz, .csv, or a folder. Default: random.", value("PATH")),
    ("--samples", "Use at most this many samples.", COUNT),
    ("--batch-size", "Samples in each run. Default: 1.", COUNT),
    ("--seed", "For random inputs. Default: 0.", value("N", int)),
    ("--shape", "Fix open dimensions: name:1x3x224x224.", value("SPEC", multiple=True)),
    ("--mask", "The input that marks padding, or none. Default: attention_mask.", value("INPUT")),
    ("--resize", "Fit images by stretch, letterbox or crop.", value("MODE")),
    ("--pixel-scale", "Divide pixels by this. Default: 255.", value("X", NUMBER)),
    ("--mean", "Then subtract this: one number, or r,g,b.", value("X")),
    ("--std", "Then divide by this: one number, or r,g,b.", value("X")),
    ("--bgr", "Feed blue first.", SWITCH),
    ("--provider", "onnxruntime's execution provider. Default: CPU.", value("NAME")),
    ("--threads", "Threads in each operator.", COUNT),
    ("--custom-ops", "Load an operator library.", value("LIB", multiple=True)),
)

quant_options = section(
    "Quantization",
    (
        "--scheme",
        "int8 (default), int8-sym, int8-per-tensor, int16, w8a16, w4a8, w8, w4, pow2-8, pow2-16, "
        "fp16, bf16, fp8-e4m3, fp8-e5m2 or dynamic.",
        value("NAME", multiple=True),
    ),
    ("--weight-bits", "Change the weights' width: 2 to 16.", value("N", int)),
    ("--activation-bits", "Change the activations' width: 2 to 16.", value("N", int)),
    ("--block-size", "One weight scale for each N inputs. Default for w4: 32.", COUNT),
    ("--calib", "Samples that set the ranges. Default: --data.", value("PATH")),
    ("--calibrator", "minmax (default), percentile, mse or entropy.", value("NAME")),
    ("--percentile", "The share that each tail keeps. Default: 99.99.", value("P", NUMBER)),
    ("--ops", "The operator types to quantize: Conv,Gemm.", value("LIST", multiple=True)),
    ("--exclude", "Keep these nodes in float.", value("GLOB", multiple=True)),
    ("--storage", "Store integers unsigned (default) or signed.", value("KIND")),
    ("--recipe", "Start from a saved recipe.", value("FILE")),
)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave, as keywords. A repeatable flag gives a list."""
    return {
        key: list(item) if isinstance(item, tuple) else item
        for key, item in flags.items()
        if item is not None and item is not False and item != ()
    }


def find_model(path: str | None) -> str:
    """`path`, or else the one model in the current folder."""
    if path is not None:
        return path
    found = sorted(f.name for f in Path().iterdir() if f.suffix.lower() == ".onnx" and f.is_file())
    if len(found) != 1:
        held = f"{len(found)}: {listing(found, 20)}" if found else "no .onnx file"
        raise ModelError(f"no model was named, and this folder holds {held}. Name the model.")
    return found[0]
