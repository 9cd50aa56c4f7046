"""The `qanalyze` command: it finds a subcommand and runs it."""

import gc
from contextlib import nullcontext
from typing import Any

import click

from qanalyze.cli import programs, quantizing, saved, shrinking, tensors
from qanalyze.cli.console import require_stdout, showing_progress, showing_warnings
from qanalyze.cli.endings import exit_codes, owning_the_process
from qanalyze.cli.flags import OWN_PROCESS
from qanalyze.errors import suggest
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
        with exit_codes(ctx):  # --help and --version print here
            if args[:1] != ["record"]:
                require_stdout()
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        is_silent = ctx.meta["qanalyze.words"][:1] == ["record"]  # the program has the terminal
        with (
            exit_codes(ctx),
            showing_warnings(),
            nullcontext() if is_silent else showing_progress(),
        ):
            return super().invoke(ctx)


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
        with owning_the_process():
            cli(prog_name="qanalyze", obj=OWN_PROCESS)
    finally:
        gc.freeze()  # the process is ending, so there is no need to take its graphs apart
