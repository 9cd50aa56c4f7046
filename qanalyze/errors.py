"""The exception family. A message names the subject, what was found, and the fix."""

import difflib
import signal
from collections.abc import Iterable


class QAnalyzeError(Exception):
    """Base of every error that qanalyze raises on purpose."""


class ModelError(QAnalyzeError):
    """A model cannot be read, run or used for the job asked."""


class DataError(QAnalyzeError):
    """Samples, labels or saved tensors cannot be read, or do not fit the model."""


class OptionError(QAnalyzeError, ValueError):
    """An argument or flag has a value that makes no sense."""


class FormatError(QAnalyzeError, ValueError):
    """A recipe, result, archive or encoded tensor is cut, altered or too new."""


class OutputError(QAnalyzeError):
    """An output cannot be written."""


class RefusalError(OutputError):
    """The work was done, but its model is not fit to be written. The command line exits 1."""


class MachineError(QAnalyzeError):
    """The machine or the installation is at fault, as when the temporary folder is full.

    It says nothing about a model, so code that tries a model must let it through. Any lines
    after the first of its message are commands that mend it.
    """


class MachineWarning(UserWarning):
    """The work goes on, but something about the machine or the installation should be mended."""


class Terminated(SystemExit):
    """A signal such as SIGTERM ends the work. Unlike after Ctrl-C, no search saves its best."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)  # the exit code that a shell would give
        self.signal = signal.Signals(number)


class UnknownNameError(QAnalyzeError, KeyError):
    """A name or selector matches nothing."""

    def __str__(self) -> str:
        return str(self.args[0])


INPUT_ERRORS = (ModelError, DataError, OptionError, FormatError, UnknownNameError)
"""What an optional attempt may ignore: the errors that a model, its data or an option cause."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence offering the known names that are nearest to `name`."""
    names = list(dict.fromkeys(known))
    core = name.strip("*").lower()
    near = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
    near += [other for other in names if core and core in other.lower() and other not in near]
    if near:
        return f"Did you mean {listing(near[:3])}?"
    return f"Known names: {listing(names)}." if names else "There is nothing to choose from."


def listing(names: Iterable[str], most: int = 6) -> str:
    """Quote names for a message, and count those that do not fit."""
    every = list(names)
    shown = ", ".join(repr(name) for name in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"
