"""The runs of `replay`, and the result that is made of them."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from qanalyze.errors import ModelError, listing
from qanalyze.files import PathLike
from qanalyze.programs.printed import FloatLines
from qanalyze.programs.process import Command
from qanalyze.programs.replacements import Replacements
from qanalyze.programs.rerunning import ProgramRun, Rerunner
from qanalyze.programs.spool import NO_SESSION, SeenModel
from qanalyze.progress import waiting
from qanalyze.results.replay import ChangedLine, ReplayResult, ReplayRow

_MOST_CHANGES = 1000
_DECIMAL = re.compile(r"\d+\.\d+")


@dataclass(frozen=True)
class Replay:
    """A replay that is ready to start. `ReplayOptions` describes the options."""

    models: PathLike
    replacements: Replacements
    command: Command
    one_at_a_time: bool
    quick: bool
    ignore: Sequence[re.Pattern[str]]
    show_samples: bool

    def announcement(self) -> str:
        """A sentence that tells the user how often the program will run, and with which models."""
        count = len(self.replacements.files)
        runs = ["with its float models", f"with those in {os.fspath(self.models)}"]
        if not self.quick:
            runs.append("in float again, to find the lines that differ anyway")
        total = str(len(runs))
        if self.one_at_a_time and count > 1:
            total = f"at most {len(runs) + count}"  # a file that it does not use needs no run
            runs.insert(2, f"with each of those {count} alone")
        return f"The program will run {total} times: {'; '.join(runs[:-1])}; and {runs[-1]}."

    def run(self) -> ReplayResult:
        """Run the program as announced."""
        program = Rerunner(self.command)
        floats = [self._float_run(program)]
        matched = self._match(floats[0])
        swaps = {digest: self.replacements.files[name] for digest, name in matched.items()}
        with waiting("Running the program with the quantized models"):
            quantized = program.run(swaps)
        alone = {}
        if self.one_at_a_time:
            for digest, file in swaps.items():
                with waiting(f"Running the program with {matched[digest]} alone"):
                    alone[digest] = program.run({digest: file}) if len(swaps) > 1 else quantized
        if not self.quick:
            floats.append(self._float_run(program))

        reference = FloatLines(floats[0].lines, floats[-1].lines, self.ignore)
        difference = reference.compare(quantized.lines)
        rows = []
        for model in _all_models(floats[0], quantized):
            row = _row(model, matched.get(model.sha256), floats, quantized)
            if (run := alone.get(model.sha256)) is not None:
                single = reference.compare(run.lines)
                row = replace(
                    row,
                    lines_identical=single.lines_identical,
                    wer=single.wer,
                    exit_code=run.ending.exit_code,
                )
            rows.append(row)
        float_seconds = sum(row.float_seconds for row in rows)
        seconds = sum(row.seconds for row in rows)
        has_speed = float_seconds and seconds and not quantized.ending.failure
        unused = [name for name in self.replacements.files if name not in matched.values()]
        changes = difference.changes[:_MOST_CHANGES]
        numbered = [replace(change, text=None, quantized_text=None) for change in changes]
        return ReplayResult(
            lines_identical=difference.lines_identical,
            wer=difference.wer,
            speedup=float_seconds / seconds if has_speed else None,
            lines=len(reference.lines),
            lines_varying=len(reference.unsteady | reference.with_varying_numbers),
            lines_changed=len(difference.changes),
            exit_code=quantized.ending.exit_code,
            runs=len(floats) + 1 + sum(run is not quantized for run in alone.values()),
            float_seconds=float_seconds,
            seconds=seconds,
            models=rows,
            unused=unused,
            changes=changes if self.show_samples else numbered,
            settings={
                "model": os.fspath(self.models),
                "program": self._shown_command(),
                "ignore": [pattern.pattern for pattern in self.ignore],
                "quick": self.quick,
            },
            notes=[
                *_notes_on_runs(floats[0], quantized, shows_errors=self.show_samples),
                *_notes_on_models(rows, has_failed=quantized.ending.failure is not None),
                *(self.replacements.why_unused(name, floats[0].models) for name in unused),
                *_notes_on_lines(reference, difference.changes),
            ],
            _changes_with_text=changes,
            _last_words=_last_words(quantized),
            _inputs=tuple(map(Path, self.replacements.files.values())),
        )

    def _shown_command(self) -> str:
        """The command for the result. Only two words are kept, as the rest may hold a password."""
        words = [os.fspath(word) for word in self.command]
        return shlex.join(words if self.show_samples else words[:2])

    def _float_run(self, program: Rerunner) -> ProgramRun:
        with waiting("Running the program with its float models"):
            run = program.run({})
        if run.ending.failure:
            raise ModelError(
                f"the program {run.ending.failure} with its own float models, so there is nothing "
                f"to compare with. Make it run without qanalyze first.{_last_words(run)}"
            )
        return run

    def _match(self, run: ProgramRun) -> dict[str, str]:
        if not run.models and not run.problems:
            raise ModelError(f"the program {NO_SESSION}")
        matched = self.replacements.match(run.models)
        if not matched:
            reasons = [self.replacements.why_unused(n, run.models) for n in self.replacements.files]
            opened = f"It opened {listing(model.name for model in run.models)}."
            raise ModelError(
                f"no file in {os.fspath(self.models)} stands for a model of the program. "
                + " ".join([*(run.problems or [opened]), *reasons[:3]])
            )
        return matched


def _all_models(*runs: ProgramRun) -> list[SeenModel]:
    found: dict[str, SeenModel] = {}
    for model in (model for run in runs for model in run.models):
        found.setdefault(model.sha256, model)
    return list(found.values())


def _row(
    model: SeenModel, replacement: str | None, floats: list[ProgramRun], quantized: ProgramRun
) -> ReplayRow:
    """One model's calls and times.

    The float times are the mean of the runs before and after the quantized one, which cancels a
    drift in the machine's speed.
    """

    def usage(run: ProgramRun) -> tuple[int, float]:
        return next(((m.calls, m.seconds) for m in run.models if m.sha256 == model.sha256), (0, 0))

    float_calls, float_seconds = map(fmean, zip(*map(usage, floats), strict=True))
    calls, seconds = usage(quantized)
    return ReplayRow(
        name=model.name,
        replacement=replacement,
        float_calls=round(float_calls),
        float_seconds=float_seconds,
        calls=calls,
        seconds=float(seconds),
        speedup=float_seconds / float_calls * calls / seconds if float_calls and seconds else None,
    )


def _last_words(run: ProgramRun) -> str:
    return f" Its stderr ends with: {run.last_errors}" if run.last_errors else ""


def _notes_on_runs(
    float_run: ProgramRun, quantized: ProgramRun, *, shows_errors: bool
) -> Iterator[str]:
    if failure := quantized.ending.failure:
        errors = _last_words(quantized) if shows_errors else ""
        yield f"With the quantized models, the program {failure}.{errors}"
    yield from dict.fromkeys([*float_run.problems, *quantized.problems])


def _notes_on_models(rows: list[ReplayRow], *, has_failed: bool) -> Iterator[str]:
    for row in rows:
        if row.replacement is None:
            yield f"{row.name} stayed in float, as no file stands for it."
        elif not row.calls and has_failed:
            yield f"The program finished no call of {row.replacement}, which may be the cause."
        elif not row.calls:
            yield f"The program never ran {row.replacement}, so this says nothing about that model."


def _differs_only_in_decimals(change: ChangedLine) -> bool:
    if change.text is None or change.quantized_text is None:
        return False
    return _DECIMAL.sub("", change.text) == _DECIMAL.sub("", change.quantized_text)


def _notes_on_lines(reference: FloatLines, changes: list[ChangedLine]) -> Iterator[str]:
    if count := sum(map(_differs_only_in_decimals, changes)):
        yield (
            f"{count:,} of the {len(changes):,} changed lines differ only in a decimal number, "
            f"such as a score. To leave those numbers out, add --ignore '{_DECIMAL.pattern}'"
        )
    total = len(reference.lines)
    if count := len(reference.with_varying_numbers):
        yield (
            f"{count:,} of {total:,} lines hold a number that differs between two float runs, "
            "such as a time. Those numbers are not compared."
        )
    if count := len(reference.unsteady):
        yield (
            f"{count:,} of {total:,} lines differ between two float runs, and are left out. If "
            "they hold results, fix the program's seed and the order in which it prints."
        )
