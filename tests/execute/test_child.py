"""Calling functions in a child process."""

import os
import signal
import sys
from pathlib import Path

import pytest

from qanalyze.execute.child import Child, ChildError, CrashError


def test_a_function_runs_in_another_process_and_may_print():
    with Child() as child:
        child.call(os.write, 1, b"not a reply\n")
        assert child.call(os.getppid) == os.getpid()
    assert child.has_ended


def test_a_kept_object_outlives_an_exception():
    with Child() as child:
        child.keep(list, "ab")
        with pytest.raises(ChildError, match="out of range"):
            child.call(list.pop, 5)
        assert [child.call(list.pop), child.call(list.pop)] == ["b", "a"]


@pytest.mark.parametrize(
    ("call", "how"),
    [((os.abort,), signal.strsignal(signal.SIGABRT)), ((os._exit, 3), "exit code 3")],
)
def test_a_crash_says_how_the_child_ended(call, how):
    with Child() as child, pytest.raises(CrashError, match=how):
        child.call(*call)


def test_what_the_child_prints_as_it_starts_is_not_a_reply(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('hook' * 50_000, end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    with Child() as child:
        assert child.call(len, bytes(200_000)) == 200_000


def test_a_path_object_in_sys_path_is_ignored_as_python_ignores_it(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path("somewhere")])
    with Child() as child:
        assert child.call(abs, -2) == 2


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with Child() as child:
        assert child.call(os.getpid) == os.getpid()


def test_the_child_of_a_trial_does_not_import_onnx():
    with Child() as child:
        child.call(exec, "import qanalyze.execute.trial_worker")
        loaded = child.call(eval, "list(__import__('sys').modules)")
    assert {"onnx", "onnx_ir", "numba", "onnxruntime"} & set(loaded) == {"onnxruntime"}
