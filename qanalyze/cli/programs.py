"""The commands that run the user's own program."""

from typing import Any

import click

from qanalyze.cli.console import tell
from qanalyze.cli.flags import command, flags, given, out_flag
from qanalyze.cli.outputs import OutputFlags, Outputs
from qanalyze.commands.record import RecordOptions
from qanalyze.commands.record import run as record_program
from qanalyze.commands.replay import ReplayOptions, prepare
from qanalyze.errors import ModelError, OptionError

_PROGRAM = click.Argument(["program"], nargs=-1, required=True, metavar="-- COMMAND...")


@command(
    _PROGRAM,
    out_flag("The folder to write.", "DIR"),
    *(flag for flag in flags(RecordOptions) if flag.name != "data"),
)
def record(program: tuple[str, ...], out: str, **rest: Any) -> None:
    """Record what a Python program feeds its models.

    It runs unchanged, as in: qanalyze record -o DIR -- python app.py

    DIR gets the models and an even sample of their inputs, which is your data. Give it to another
    command as the model.
    """
    _require_separator(program)
    run = record_program(program, out, **given(rest))
    if run.manifest is None:
        sentences = [f"nothing was written to {out}.", *run.notes]
        if not run.exit_code:
            raise ModelError(" ".join(sentences))
        tell(f"error: {' '.join(sentences)}", "red")
    else:
        for row in run.manifest.models:
            tell(f"Recorded {row.feeds:,} of {row.calls:,} calls of {row.name}.")
        for note in run.notes:
            tell(note, "yellow")
        tell(f"{out} holds the models and a sample of your data. Share it with care.")
    click.get_current_context().exit(run.exit_code)


@command(click.Argument(["out"]), _PROGRAM, *flags(ReplayOptions, OutputFlags))
def replay(out: str, program: tuple[str, ...], **rest: Any) -> None:
    """Does a program print the same with quantized models?

    It runs with its float models, with those in the folder OUT, and in float again, as in:
    qanalyze replay OUT -- python app.py
    """
    _require_separator(program)
    outputs = Outputs(rest, program)
    prepared = prepare(out, program, **given(rest))
    tell(prepared.announcement())
    result = prepared.run()
    failure = f"The program fails with the models in {out}.{result._last_words}"
    outputs.emit(result, failure=failure if result.exit_code else None)


def _require_separator(program: tuple[str, ...]) -> None:
    """Without `--`, a flag of the program, such as its own -o, would be taken for ours."""
    words = click.get_current_context().meta["qanalyze.words"]
    if "--" not in words or tuple(words[words.index("--") + 1 :]) != program:
        raise OptionError(
            f"put -- before the program, as in `-- {program[0]} ...`, so that its flags stay "
            "its own."
        )
