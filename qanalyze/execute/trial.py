"""Trying a model in a child process, where a crash of the runtime harms nobody."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, cast

import onnx_ir as ir

from qanalyze.execute.runtime import CPU, Runtime
from qanalyze.files import PathLike
from qanalyze.graph.inputs import Feed
from qanalyze.graph.save import write_scratch_model

_ROOT = str(Path(__file__).parents[2])
_LIGHT_SECONDS = 1.0
"""After a longer trial the child ends. That frees its memory, and a new one costs less time."""


def trial_run(model: ir.Model | PathLike, runtime: Runtime, feed: Feed | None) -> str | None:
    """Why `model` does not load and run under the default optimisations; None if it does.

    Without a `feed` it is only loaded. The child is a new interpreter, as a fork would inherit the
    locks of the runtime's threads. It is kept for the next trial.
    """
    if isinstance(model, ir.Model):
        with tempfile.TemporaryDirectory(prefix="qanalyze-") as folder:
            return trial_run(write_scratch_model(model, Path(folder)), runtime, feed)
    runtime = replace(runtime, custom_ops=tuple(map(os.path.abspath, runtime.custom_ops)))
    request = pickle.dumps((os.path.abspath(model), runtime, feed))
    idle, reusable = _idle_workers(os.getpid()), False
    worker = _take(idle)
    requests, replies = cast(IO[bytes], worker.stdin), cast(IO[bytes], worker.stdout)
    try:
        requests.write(request)
        requests.flush()
        problem, seconds = pickle.load(replies)
        reusable = seconds < _LIGHT_SECONDS and runtime.provider == CPU and not runtime.custom_ops
        return cast(str | None, problem)
    except (EOFError, OSError, pickle.UnpicklingError):
        code = worker.wait()
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return f"onnxruntime crashes on the model ({how})."
    finally:
        if reusable:
            idle.append(worker)
        else:
            stop_workers([worker])


def prepare_trial() -> None:
    """Have a child ready for the next trial. It starts up while this process works."""
    if not (idle := _idle_workers(os.getpid())):
        idle.append(start_worker("trial_worker"))


@cache
def _idle_workers(process: int) -> list[subprocess.Popen[bytes]]:
    """By process, as a forked one must not share its parent's pipes."""
    idle: list[subprocess.Popen[bytes]] = []
    atexit.register(lambda: stop_workers(idle if os.getpid() == process else []))
    return idle


def _take(idle: list[subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (worker := idle.pop()).poll() is not None:  # Ctrl-C reaches idle children too
            stop_workers([worker])
        return worker
    return start_worker("trial_worker")


def start_worker(module: str) -> subprocess.Popen[bytes]:
    """A new interpreter that runs a module of this package, with pipes to talk to it."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"qanalyze.execute.{module}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([_ROOT, *filter(None, sys.path)])},
    )


def stop_workers(workers: list[subprocess.Popen[bytes]]) -> None:
    """End them at once."""
    for worker in workers:
        with suppress(OSError), worker:
            worker.kill()
