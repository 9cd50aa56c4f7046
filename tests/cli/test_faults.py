"""Full disks, signals and closed pipes."""

import errno
import os
import signal
import subprocess
import sys
import tempfile

import onnx
import pytest

from qanalyze import files
from qanalyze.execute import plain
from qanalyze.files import write_text
from qanalyze.graph import save
from tests import kit

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture(params=[False, True], ids=["one file", "with a data file"])
def written(request, run, tmp_path, monkeypatch):
    """The arguments that would replace an earlier output, and a check that it is still whole."""
    if request.param:
        monkeypatch.setattr(save, "MOST_INLINE_BYTES", 100)
    onnx.save(kit.dense(64), tmp_path / "model.onnx")
    words = [
        "quantize",
        tmp_path / "model.onnx",
        "-o",
        tmp_path / "out.onnx",
        "--quick",
        "--scheme",
    ]
    assert run(*words, "w8").exit_code == 0
    earlier = onnx.load(tmp_path / "out.onnx")
    return [*words, "fp16"], lambda: onnx.load(tmp_path / "out.onnx") == earlier


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), 2, "No space left"),
        (KeyboardInterrupt(), 130, "Interrupted"),
    ],
)
def test_a_fault_in_the_last_write_leaves_the_earlier_output(
    run, written, tmp_path, monkeypatch, fault, code, message
):
    words, is_whole = written
    before, rename = set(tmp_path.iterdir()), os.replace

    def fail(source, target):
        if str(target).endswith(".onnx"):
            raise fault
        rename(source, target)

    monkeypatch.setattr(os, "replace", fail)
    outcome = run(*words)
    assert outcome.exit_code == code
    assert message in outcome.stderr
    assert is_whole()
    assert set(tmp_path.iterdir()) == before


def test_a_read_only_folder_is_refused_before_the_work(run, written, monkeypatch):
    words, is_whole = written
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    assert "read-only" in run(*words).stderr
    assert is_whole()


def test_a_kill_in_mid_write_leaves_the_earlier_output(written):
    words, is_whole = written
    script = (
        "import os, signal; from qanalyze.cli.main import main; from qanalyze.graph import save;"
        f"save.MOST_INLINE_BYTES = {save.MOST_INLINE_BYTES};"
        "os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL); main()"
    )
    assert subprocess.run([sys.executable, "-c", script, *map(str, words)]).returncode == -9
    assert is_whole()


def test_a_closed_pipe_prints_no_traceback_and_keeps_the_gate(samples):
    reader, writer = os.pipe()
    os.close(reader)
    words = [
        sys.executable,
        "-m",
        "qanalyze",
        "stats",
        samples / "digits_mlp.onnx",
        "--fail-below",
        "99",
    ]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 1
    assert done.stderr.startswith("--fail-below")
    assert "Error" not in done.stderr


def no_room(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("words", "owner", "writer"),
    [
        (["quantize", "--quick", "-o", "out.onnx"], plain, "write_scratch_model"),
        (
            ["compress-weights", "--data", "rows.csv", "-o", "out.onnx"],
            plain,
            "write_scratch_model",
        ),
        (["bench", "model.onnx"], tempfile, "mkdtemp"),
        (["ranges", "--data", "rows.csv"], tempfile, "TemporaryFile"),
        (["ranges", "--json", os.devnull], tempfile, "mkdtemp"),
        (["record", "-o", "new", "--", sys.executable, "-c", ""], tempfile, "mkdtemp"),
        (["record", "-o", "new", "--", sys.executable, "-c", ""], tempfile, "TemporaryFile"),
        (["replay", ".", "--", sys.executable, "-c", ""], tempfile, "TemporaryFile"),
    ],
)
def test_a_full_temporary_folder_is_named_and_is_no_failed_gate(
    run, tmp_path, monkeypatch, words, owner, writer
):
    monkeypatch.chdir(tmp_path)
    onnx.save(kit.dense(64), "model.onnx")
    (tmp_path / "rows.csv").write_text("1," * 64)
    monkeypatch.setattr(owner, writer, no_room)
    outcome = run(*words)
    assert outcome.exit_code == 2
    assert "No space left on device. Free some space there, or set TMPDIR" in outcome.stderr
    assert sorted(os.listdir()) == ["model.onnx", "rows.csv"]


def main_with(action, tmp_path, redirection="", words="show result.json"):
    """Run the real `main`, whose command takes this action while it has files under way."""
    script = f"""
import os, signal, qanalyze
from qanalyze.cli.main import main
from qanalyze.files import atomic_write
from qanalyze.temporary import temporary_folder

def work(_):
    with temporary_folder() as folder, atomic_write("out.onnx"):
        (folder / "model.onnx").touch()
        {action}

qanalyze.load_result = work
main()
"""
    root = os.path.dirname(os.path.dirname(files.__file__))
    environment = {**os.environ, "TMPDIR": str(tmp_path), "PYTHONPATH": root}
    command = ["sh", "-c", f'exec "$0" -c "$1" {words} {redirection}', sys.executable, script]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


def test_sigterm_cleans_up_even_if_it_comes_twice_and_is_not_taken_for_ctrl_c(tmp_path):
    action = """try: signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt: pass  # as a search does, to save its best model
        finally: signal.raise_signal(signal.SIGTERM); print("cleaning up")"""
    done = main_with(action, tmp_path)
    assert (done.returncode, done.stdout) == (128 + signal.SIGTERM, "cleaning up\n")
    assert done.stderr == "Stopped by SIGTERM. Any earlier output is unchanged.\n"
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("redirection", "words", "code", "message"),
    [
        (">&-", "show result.json", 2, "error: the standard output is closed."),
        ("1< /dev/null", "--help", 2, "error: Bad file descriptor."),
        ("", "show result.json", 3, "probably a bug in qanalyze"),
        ("2>&-", "show result.json", 3, ""),
    ],
)
def test_neither_a_closed_stream_nor_a_bug_exits_like_a_failed_gate(
    tmp_path, redirection, words, code, message
):
    done = main_with("1 / 0", tmp_path, redirection, words)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert ("ZeroDivisionError" in done.stderr) == (redirection == "")


def test_on_windows_no_output_is_made_in_an_owner_only_folder(tmp_path, monkeypatch):
    """There a file keeps the rights of the folder in which it was made."""
    monkeypatch.setattr(files, "_HIDDEN_FOLDER_MODE", 0o777)
    (tmp_path / "usual").mkdir()
    with files.atomic_write(tmp_path / "out") as file:
        assert os.stat(os.path.dirname(file.name)).st_mode == (tmp_path / "usual").stat().st_mode


def test_an_output_that_is_a_link_stays_one(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
