"""Calling functions in a child process."""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import pytest

from qanalyze.errors import MachineError, MachineWarning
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


@pytest.mark.parametrize("executable", [None, "", "/opt/blender/blender"])
@pytest.mark.filterwarnings("error")
def test_an_application_that_embeds_python_is_not_started_again(monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with Child() as child:
        assert child.call(os.getpid) == os.getpid()


def test_without_its_interpreter_the_work_is_done_here_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.warns(MachineWarning, match="cannot use a child process"), Child() as child:
        assert child.call(os.getpid) == os.getpid()


def test_a_child_that_dies_as_it_starts_is_not_a_crash_of_the_model(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'no licence'); os._exit(4)")
    monkeypatch.syspath_prepend(tmp_path)
    with Child() as child:
        with pytest.warns(MachineWarning, match="no licence"):
            child.keep(list, "ab")
        assert child.call(list.pop) == "b"


def test_a_module_that_only_this_process_has_is_run_here(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", os)
    with pytest.warns(MachineWarning, match="only_here"), Child() as child:
        assert child.call(import_module, "only_here") is os


def test_a_missing_module_and_a_lack_of_memory_are_not_the_models_errors():
    with Child() as child:
        with pytest.raises(MemoryError):
            child.call(bytearray, 2**62)
        with pytest.raises(MachineError, match="no_such_runtime"):
            child.call(import_module, "no_such_runtime")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "advice"), [("SIGKILL", "Memory"), ("SIGTERM", "Run")])
def test_a_child_that_is_killed_has_not_crashed(name, advice):
    with Child() as child, pytest.raises(MachineError, match=f"stopped by {name}. {advice}"):
        child.call(signal.raise_signal, getattr(signal, name))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_after_ctrl_c_the_child_lives_and_its_replies_stay_in_step():
    """`tune` goes on to measure its best model, in sessions that were open before."""
    interrupt = (
        "import os, time; os.kill(os.getpid(), 2); os.kill(os.getppid(), 2); time.sleep(0.1)"
    )
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Child() as child:
            with pytest.raises(KeyboardInterrupt):
                child.call(exec, interrupt)
            assert child.call(abs, -2) == 2
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_the_child_of_a_trial_does_not_import_onnx():
    with Child() as child:
        child.call(exec, "import qanalyze.execute.trial_worker")
        loaded = child.call(eval, "list(__import__('sys').modules)")
    assert {"onnx", "onnx_ir", "numba", "onnxruntime"} & set(loaded) == {"onnxruntime"}
