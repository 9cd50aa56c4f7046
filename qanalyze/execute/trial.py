"""Trying a model in a child process, so that a crash of the runtime does not end this one."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from qanalyze.execute.child import Child, CrashError
from qanalyze.execute.plain import on_disk
from qanalyze.execute.runtime import CPU, Runtime
from qanalyze.execute.trial_worker import try_model
from qanalyze.files import PathLike
from qanalyze.graph.inputs import Feed

_LIGHT_SECONDS = 1.0
"""A trial that takes more CPU time than this ends its child, to free the child's memory."""


def trial_run(model: ir.Model | PathLike, runtime: Runtime, feed: Feed | None) -> str | None:
    """Load and run `model` under the default optimisations, and return its problem, if any.

    Without a `feed` it is only loaded. The child is kept for the next trial.
    """
    if isinstance(model, ir.Model):
        with on_disk(model) as path:
            return trial_run(path, runtime, feed)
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
    """The children that wait for a trial. A forked process must not share its parent's."""
    return []


def _take_child() -> Child:
    with suppress(IndexError):
        while (child := _idle_children(os.getpid()).pop()).has_ended:
            child.close()  # something has killed it while it was idle
        return child
    return Child()
