"""`replay`: run a program with its float models and with quantized ones, and compare the runs."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Unpack

from qanalyze.commands.declare import Option, resolve, with_keywords
from qanalyze.errors import OptionError
from qanalyze.files import PathLike

if TYPE_CHECKING:
    from qanalyze.programs.process import Command
    from qanalyze.programs.replaying import Replay
    from qanalyze.results.replay import ReplayResult


def _compile(flag: str, patterns: Any) -> list[re.Pattern[str]]:
    try:
        return list(map(re.compile, patterns if isinstance(patterns, list | tuple) else [patterns]))
    except (re.error, TypeError) as error:
        raise OptionError(f"{flag} needs a regular expression, but {error}.") from error


class ReplayOptions(TypedDict, total=False):
    """Of `replay`."""

    one_at_a_time: Annotated[
        bool, Option("Also swap each model alone, to find the one to blame.", default=False)
    ]
    quick: Annotated[
        bool, Option("Skip the second float run, which finds what differs anyway.", default=False)
    ]
    ignore: Annotated[
        str | Sequence[str],
        Option(
            "Remove what this matches from each line.",
            "REGEX",
            default=(),
            repeatable=True,
            check=_compile,
        ),
    ]
    show_samples: Annotated[
        bool, Option("Let the saved result and its report hold the changed lines.", default=False)
    ]


@with_keywords(ReplayOptions)
def replay(
    models: PathLike, command: "Command", **options: Unpack[ReplayOptions]
) -> "ReplayResult":
    """Run a program with its float models, with those in the folder `models`, and in float again.

    `command` is a list, such as ["python", "app.py"]. The result tells how the printed lines
    differ, and the time spent in the models. The program's own model files are not touched.
    """
    return prepare(models, command, **options).run()


def prepare(models: PathLike, command: "Command", **options: Unpack[ReplayOptions]) -> "Replay":
    """Check the models and the options, without running the program yet."""
    from qanalyze.programs.replacements import Replacements
    from qanalyze.programs.replaying import Replay

    return Replay(models, Replacements(models), command, **resolve(ReplayOptions, options))
