"""The `qanalyze` command: it finds a subcommand, and turns errors into exit codes."""

import gc
import os
import signal
import sys
from contextlib import nullcontext
from typing import Any

import click

from qanalyze.cli import programs, quantizing, saved, shrinking, tensors
from qanalyze.cli.console import showing_progress, tell
from qanalyze.cli.flags import OWN_PROCESS
from qanalyze.cli.outputs import REPLACING
from qanalyze.errors import QAnalyzeError, suggest
from qanalyze.version import __version__

COMMANDS = {
    command.name: command
    for command in (
        *(quantizing.stats, quantizing.quantize, shrinking.compress_weights, shrinking.decompress),
        *(quantizing.compare, tensors.ranges, quantizing.sensitivity, quantizing.tune),
        *(quantizing.validate, quantizing.bench, quantizing.check),
        *(shrinking.codecs, shrinking.split, programs.record, programs.replay),
        *(tensors.dump, tensors.diff, saved.show, saved.merge),
    )
    if command.name
}
"""In the order of the help."""

BAD_INPUT = 2
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""A graph is very many small objects that stay alive: looking through them often is a waste."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            ctx.fail(f"there is no command {cmd_name!r}. {suggest(cmd_name, COMMANDS)}")
        return COMMANDS[cmd_name]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["qanalyze.words"] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        is_silent = ctx.meta["qanalyze.words"][:1] == ["record"]  # the program has the terminal
        try:
            with nullcontext() if is_silent else showing_progress():
                return super().invoke(ctx)
        except QAnalyzeError as error:
            tell(f"error: {error}", "red")
            ctx.exit(BAD_INPUT)
        except MemoryError:
            tell("error: out of memory. Try a smaller --batch-size or --shape.", "red")
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            unchanged = "" if ctx.meta.get(REPLACING) else " Any earlier output is unchanged."
            tell(f"Interrupted.{unchanged}")
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:  # the reader has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="qanalyze")
def cli() -> None:
    """Find, explain and repair quantization error in ONNX models, and compress their weights.

    Start with: qanalyze stats model.onnx --data samples.npz
    """


def main() -> None:
    """Run the command line."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        cli(prog_name="qanalyze", obj=OWN_PROCESS)
    finally:
        gc.freeze()  # the process is ending, so there is no need to take its graphs apart
