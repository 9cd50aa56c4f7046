"""Full disks, signals and closed pipes."""

import errno
import os
import subprocess
import sys

import onnx
import pytest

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
    files, rename = set(tmp_path.iterdir()), os.replace

    def fail(source, target):
        if str(target).endswith(".onnx"):
            raise fault
        rename(source, target)

    monkeypatch.setattr(os, "replace", fail)
    outcome = run(*words)
    assert outcome.exit_code == code
    assert message in outcome.stderr
    assert is_whole()
    assert set(tmp_path.iterdir()) == files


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


def test_an_output_that_is_a_link_stays_one(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
