"""The commands, and how each is run from the command line and through an `Analyzer`."""

import json
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from benchmarks import measure
from benchmarks.cache import ROOT, folder
from benchmarks.cost import subjects, watch
from benchmarks.cost.subjects import SUBJECTS
from benchmarks.cost.watch import Limits, Usage


@dataclass(frozen=True)
class Command:
    """A command of qanalyze with its options."""

    name: str
    options: Mapping[str, object] = field(default_factory=dict)
    writes: bool = False
    """Whether it writes a model."""
    compares: bool = False
    """Whether it takes a quantized model as well."""


COMMANDS = {
    "quantize": Command("quantize", writes=True),
    "stats": Command("stats"),
    "compare": Command("compare", compares=True),
    "validate": Command("validate", compares=True),
    "ranges": Command("ranges"),
    "bench": Command("bench", compares=True),
    "sensitivity": Command("sensitivity"),
    "tune": Command("tune", writes=True),
    "compress": Command("compress-weights", {"min_qsnr": 30}, writes=True),
    "budget": Command("compress-weights", {"min_output_qsnr": 20}, writes=True),
}
"""By the name of their column, in the order in which an `Analyzer` gets them."""
_PLAIN = Command("quantize", {"plain": True, "quick": True, "force": True}, writes=True)
_NOT_RUN = Usage(0, 0, "not run", "`quantize --plain` wrote no model to compare with.")


def from_command_line(model: str, column: str, limits: Limits) -> Usage:
    """Run one command in a process of its own."""
    command = COMMANDS[column]
    if command.compares and not _quantized(model).exists():
        return _NOT_RUN
    with tempfile.TemporaryDirectory() as work:
        return measure.warmed(
            lambda: _run(model, command, limits, Path(tempfile.mkdtemp(dir=work)))
        )


def through_analyzer(model: str, columns: Sequence[str], limits: Limits) -> Iterator[Usage]:
    """Call the commands in turn on one `Analyzer`. If it is stopped, the rest get a new one."""
    remaining = list(columns)
    while remaining:
        arguments = (
            SUBJECTS[model].model(),
            subjects.data(model),
            json.dumps(SUBJECTS[model].options),
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with _start("benchmarks.cost.worker", *arguments, **pipes) as worker:
            used = 0.0
            while remaining and worker.poll() is None:
                usage = _call(worker, model, COMMANDS[remaining.pop(0)], limits, used)
                used += usage.cpu_seconds
                yield usage


def make_quantized(model: str, limits: Limits) -> None:
    """Cache the model that `compare`, `validate` and `bench` get beside the float one."""
    if not _quantized(model).exists():
        with tempfile.TemporaryDirectory(dir=folder()) as work:
            if _run(model, _PLAIN, limits, Path(work)).outcome == "done":
                Path(work, "out.onnx").replace(_quantized(model))


def _quantized(model: str) -> Path:
    return folder() / "cost" / f"{model}_plain.onnx"


def _start(module: str, *words: object, **streams) -> subprocess.Popen:
    command = [sys.executable, "-m", module, *map(str, words)]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | measure.FAIR, text=True, **streams)


def _run(model: str, command: Command, limits: Limits, work: Path) -> Usage:
    words: list[object] = [command.name, SUBJECTS[model].model()]
    if command.compares:
        words.append(_quantized(model))
    if command.writes:
        words += ["-o", work / "out.onnx"]
    options = {"data": subjects.data(model), **SUBJECTS[model].options, **command.options}
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        words.append(flag if value is True else f"{flag}={value}")
    with (
        open(work / "log", "w") as log,
        _start("qanalyze", *words, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        # An ended process keeps its CPU time until it is waited for.
        status = psutil.Process(process.pid).status
        usage = watch.watch(process.pid, lambda: status() == psutil.STATUS_ZOMBIE, limits)
    if usage.outcome != "done" or process.returncode == 0:
        return usage
    printed = (work / "log").read_text("utf-8").strip()
    message = printed.rpartition("\n")[2] or f"The exit status is {process.returncode}."
    crashed = process.returncode not in (1, 2) or "Traceback" in printed
    return replace(usage, outcome="crashed" if crashed else "refused", message=message)


def _call(
    worker: subprocess.Popen, model: str, command: Command, limits: Limits, used: float
) -> Usage:
    if command.compares and not _quantized(model).exists():
        return _NOT_RUN
    request = {
        "method": command.name.replace("-", "_"),
        "others": [str(_quantized(model))] if command.compares else [],
        "options": command.options,
        "save": command.writes,
    }
    print(json.dumps(request), file=worker.stdin, flush=True)

    def answered() -> bool:
        return bool(select.select([worker.stdout], [], [], 0)[0])

    usage = watch.watch(worker.pid, answered, limits, used)
    if usage.outcome == "done" and (answer := worker.stdout.readline()):
        return replace(usage, **json.loads(answer))
    status = worker.wait()
    if usage.outcome == "done":
        return replace(usage, outcome="crashed", message=f"The exit status is {status}.")
    return usage
