"""`record`: store a sample of what a program feeds its models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypedDict, Unpack

from qanalyze.commands.declare import Option, resolve, with_keywords
from qanalyze.errors import OptionError
from qanalyze.files import PathLike
from qanalyze.units import parse_size

if TYPE_CHECKING:
    from qanalyze.programs.live import LiveRecording
    from qanalyze.programs.process import Command
    from qanalyze.programs.recording import Manifest


def _check_count(flag: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise OptionError(f"{flag} is {value!r}. Give a whole number, 1 or more.")
    return value


def _check_size(flag: str, value: int | str) -> int:
    if "%" in str(value):
        raise OptionError(f"{flag} is {value!r}. Give a size, such as 500MB or 2GB.")
    return max(parse_size(value, 0), 1)


class RecordOptions(TypedDict, total=False):
    """Of `record`."""

    samples: Annotated[
        int,
        Option(
            "Keep this many calls of each model. Default: 128.", "N", int, 128, check=_check_count
        ),
    ]
    max_size: Annotated[
        int | str,
        Option(
            "Keep fewer if a model's feeds exceed this. Default: 256MB.",
            "SIZE",
            default=256_000_000,
            check=_check_size,
        ),
    ]


@dataclass(frozen=True)
class RecordedRun:
    """What came of recording a command."""

    exit_code: int
    manifest: "Manifest | None"
    """None if nothing was written."""
    notes: list[str]


@with_keywords(RecordOptions)
def record(**options: Unpack[RecordOptions]) -> "LiveRecording":
    """Keep an even sample of what is fed to each onnxruntime session inside a `with` block.

    After `with qanalyze.record() as recording:`, give `recording` to a command as its model, or
    keep it with `recording.save(folder)`. It holds the models and a part of your data.
    """
    from qanalyze.programs.live import LiveRecording

    return LiveRecording(**_limits(options))


def run(command: "Command", out: PathLike, **options: Unpack[RecordOptions]) -> RecordedRun:
    """Record a command. A run that fails is kept too, but never replaces an earlier recording."""
    from qanalyze.programs.process import run_program
    from qanalyze.programs.recording import is_recording
    from qanalyze.programs.spool import NO_SESSION, open_spool
    from qanalyze.programs.storing import check_place, recorded_models, store

    limits = _limits(options)
    check_place(out)
    with open_spool(**limits) as spool:
        ending = run_program(command, spool)
        models, notes = recorded_models(spool)
        if not models:
            if ending.failure:
                notes.append(f"The program {ending.failure}.")
            return RecordedRun(ending.exit_code, None, notes or [f"The program {NO_SESSION}"])
        if ending.failure and is_recording(out):
            notes.append(f"The program {ending.failure}. To keep such a run, name a new folder.")
            return RecordedRun(ending.exit_code, None, notes)
        if ending.failure:
            notes.append(f"The program {ending.failure}, so its recording may be incomplete.")
        manifest = store(spool, models, notes, out, **limits)
    return RecordedRun(ending.exit_code, manifest, manifest.notes)


def _limits(options: RecordOptions) -> dict[str, int]:
    values = resolve(RecordOptions, options)
    return {"samples": values["samples"], "max_bytes": values["max_size"]}
