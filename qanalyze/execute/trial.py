"""Trying a model in a child process, where a crash of the runtime harms nobody."""

import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx_ir as ir

from qanalyze.execute.child import Child, CrashError
from qanalyze.execute.runtime import CPU, Runtime
from qanalyze.execute.trial_worker import try_model
from qanalyze.files import PathLike
from qanalyze.graph.inputs import Feed
from qanalyze.graph.save import write_scratch_model

_LIGHT_SECONDS = 1.0
"""After a trial of more CPU time the child ends, which frees its memory. A new one costs less."""


def trial_run(model: ir.Model | PathLike, runtime: Runtime, feed: Feed | None) -> str | None:
    """Why `model` does not load and run under the default optimisations; None if it does.

    Without a `feed` it is only loaded. The child is kept for the next trial.
    """
    if isinstance(model, ir.Model):
        with tempfile.TemporaryDirectory(prefix="qanalyze-") as folder:
            return trial_run(write_scratch_model(model, Path(folder)), runtime, feed)
    runtime = replace(runtime, custom_ops=tuple(map(os.path.abspath, runtime.custom_ops)))
    child, reusable = _take_child(), False
    try:
        problem, seconds = child.call(try_model, os.path.abspath(model), runtime, feed)
        reusable = seconds < _LIGHT_SECONDS and runtime.provider == CPU and not runtime.custom_ops
        return problem
    except CrashError as error:
        return f"onnxruntime crashes on the model ({error})."
    finally:
        if reusable:
            _idle_children(os.getpid()).append(child)
        else:
            child.close()


def prepare_trial() -> None:
    """Have a child ready for the next trial. It starts up while this process works."""
    if not (idle := _idle_children(os.getpid())):
        idle.append(Child())


@cache
def _idle_children(process: int) -> list[Child]:
    """There is a list for each process, as a forked one must not share its parent's pipes."""
    return []


def _take_child() -> Child:
    with suppress(IndexError):
        while (child := _idle_children(os.getpid()).pop()).has_ended:
            child.close()  # Ctrl-C reaches idle children too
        return child
    return Child()
