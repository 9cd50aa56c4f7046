"""`record` and `replay` on real child processes."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import qanalyze
from qanalyze.errors import ModelError
from qanalyze.programs.recording import SOURCE_SHA256, open_recording
from qanalyze.programs.replacements import Replacements
from qanalyze.programs.spool import SeenModel
from tests import kit

PRELUDE = """
import os, sys, time
import numpy as np
from onnxruntime import InferenceSession, SessionOptions

options = SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4

def ask(session, value):
    return int(session.run(None, {"x": np.float32([value])})[0][0])
"""
QANALYZE = [sys.executable, "-m", "qanalyze"]


def ceiling(limit, stamp=None):
    """A model that passes numbers up to a limit."""
    model = kit.model([kit.node("Min", "x c", "y")], {"x": [1]}, "y", {"c": np.float32(limit)})
    if stamp is not None:
        digest = hashlib.sha256(stamp.SerializeToString()).hexdigest()
        helper.set_model_props(model, {SOURCE_SHA256: digest})
    return model


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes app.py beside a.onnx and an empty folder `out`, and gives its command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(qanalyze.__file__).parent.parent))
    onnx.save(ceiling(100), "a.onnx")
    os.mkdir("out")

    def write(body):
        Path("app.py").write_text(PRELUDE + body)
        return [sys.executable, "app.py"]

    return write


def values(folder):
    (model,) = open_recording(folder).models
    return [int(np.load(file)["x"][0]) for file in sorted(model.data.iterdir())]


WORKERS = """
import multiprocessing

def work(value, done):
    ask(InferenceSession("a.onnx", options), value)
    done.send(0)
    time.sleep(600)

if __name__ == "__main__":
    session = InferenceSession("a.onnx", options)
    print(ask(session, int(input())), sys.modules["sitecustomize"].MINE, flush=True)
    if not os.fork():
        ask(session, 2)
        os._exit(0)
    os.wait()
    context = multiprocessing.get_context("spawn")
    mine, theirs = context.Pipe()
    worker = context.Process(target=work, args=(3, theirs))
    worker.start()
    mine.recv()
    worker.kill()
    ask(session, 4)
    sys.exit(7)
"""


def test_child_processes_are_recorded_and_the_streams_pass_through(program):
    os.mkdir("site")
    Path("site/sitecustomize.py").write_text("MINE = 'mine'")
    environment = {**os.environ, "PYTHONPATH": f"site{os.pathsep}{os.environ['PYTHONPATH']}"}
    words = [*QANALYZE, "record", "-o", "kept", "--", *program(WORKERS)]
    done = subprocess.run(words, input="1\n", capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout) == (7, "1 mine\n"), done.stderr
    assert values("kept") == [1, 2, 3, 4]
    assert "Recorded 4 of 4 calls of a.onnx" in done.stderr
    assert "ended with exit code 7" in done.stderr
    assert "your data" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_an_earlier_recording(program, stop):
    with qanalyze.record() as earlier:
        kit.session("a.onnx").run(None, {"x": np.float32([5])})
    earlier.save("kept")
    app = program("print(ask(InferenceSession('a.onnx', options), 1), flush=True); time.sleep(600)")
    words = [*QANALYZE, "record", "-o", "kept", "--", *app]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "1\n"
        process.send_signal(stop)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 128 + stop
    assert "nothing was written to kept. The program was interrupted." in errors
    assert values("kept") == [5]


def test_sigterm_stops_a_replay_and_its_program_and_leaves_nothing(program, tmp_path):
    app = [sys.executable, "-c", "import os, time; os.kill(os.getppid(), 15); time.sleep(600)"]
    words = [*QANALYZE, "replay", ".", "--", *app]
    environment = {**os.environ, "TMPDIR": str(tmp_path / "out")}
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 128 + signal.SIGTERM
    assert "Stopped by SIGTERM" in done.stderr
    assert os.listdir("out") == []


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["record", "-o", "new", "--", sys.executable, "-c", ""], 2, "opened no onnxruntime"),
        (["record", "-o", "new", "--", sys.executable, "-c", "exit(5)"], 5, "exit code 5"),
        (["record", "-o", "new", "--", "./missing"], 2, "cannot run './missing'"),
        (["record", "-o", ".", "--", "./missing"], 2, "is not a recording. Name a new folder"),
        (["record", "-o", "a.onnx", "--", "./missing"], 2, "it is a file"),
        (["replay", "out", "--", "./missing"], 2, "holds no .onnx file"),
        (["replay", ".", "--ignore", "(", "--", "./missing"], 2, "needs a regular expression"),
        (["replay", ".", "--", sys.executable, "-c", ""], 2, "opened no onnxruntime"),
        (["replay", ".", "--", sys.executable, "-c", "exit('oh')"], 2, "stderr ends with: oh"),
    ],
)
def test_a_run_that_gives_nothing_says_why(run, program, words, code, message):
    outcome = run(*words)
    assert outcome.exit_code == code
    assert message in outcome.stderr
    assert sorted(os.listdir()) == ["a.onnx", "out"]


CHAIN = """
print(".", end="", file=open("runs", "a"))
options.optimized_model_filepath = "optimized.onnx"
first = InferenceSession("a.onnx", options)
first.set_providers(["CPUExecutionProvider"])
print(open("optimized.onnx", "rb").read().hex(), file=open("seen", "a"))
options.optimized_model_filepath = ""
second = InferenceSession(open("b.bin", "rb").read(), options)
third = InferenceSession("c.onnx", options)
for line in sys.stdin:
    print("\\x1b[1manswer", float(ask(third, ask(second, ask(first, int(line))))))
print("process", os.getpid())
"""


def test_replay_finds_the_model_to_blame(program):
    Path("b.bin").write_bytes(ceiling(200).SerializeToString())
    onnx.save(ceiling(300), "c.onnx")
    onnx.save(ceiling(4), "out/a.onnx")
    onnx.save(ceiling(2, stamp=ceiling(200)), "out/any.onnx")
    flags = ["--one-at-a-time", "--json", "result.json"]
    words = [*QANALYZE, "replay", "out", *flags, "--", *program(CHAIN)]
    done = subprocess.run(words, input="1\n2\n3\n4\n5\n", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("The program will run at most 5 times")
    assert Path("runs").read_text() == "." * 5
    assert len(set(Path("seen").read_text().split())) == 1
    assert onnx.load("a.onnx") == ceiling(100)

    result = json.loads(Path("result.json").read_text())
    assert (result["lines_identical"], result["wer"], result["lines_varying"]) == (0.5, 0.25, 1)
    rows = [(row["replacement"], row["calls"], row["lines_identical"]) for row in result["models"]]
    assert rows == [("a.onnx", 5, 5 / 6), ("any.onnx", 5, 3 / 6), (None, 5, None)]
    assert result["speedup"] == result["float_seconds"] / result["seconds"]
    assert "Alone, any.onnx changes the most lines." in done.stdout
    assert "c.onnx stayed in float" in done.stdout
    assert "- 3  answer 3.0\n  + 3  answer 2.0\n" in done.stdout
    assert "3 of the 3 changed lines differ only in a decimal number" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "answer" not in Path("result.json").read_text()


def test_a_model_that_does_not_load_fails_the_replay(run, program):
    onnx.save(kit.model([kit.node("Unheard", "x", "y")], {"x": [1]}, "y"), "out/a.onnx")
    onnx.save(ceiling(1), "out/spare.onnx")
    app = program("print('answer', ask(InferenceSession('a.onnx', options), 1))")
    outcome = run("replay", "out", "--quick", "--show-samples", "--json", "-", "--", *app)
    result = json.loads(outcome.stdout)
    assert (outcome.exit_code, result["exit_code"], result["runs"]) == (1, 1, 2)
    assert (result["lines_identical"], result["speedup"]) == (0, None)
    assert (result["unused"], result["changes"][0]["text"]) == (["spare.onnx"], "answer 1")
    assert "a.onnx did not load in the program's onnxruntime" in outcome.stderr


def test_a_program_without_the_separator_keeps_its_flags(run, tmp_path):
    outcome = run("record", "-o", tmp_path / "a", sys.executable, "app.py", "-o", tmp_path / "b")
    assert "put -- before the program" in outcome.stderr


def seen(name, model, file_name):
    digest = hashlib.sha256(model.SerializeToString()).hexdigest()
    return SeenModel(name=name, sha256=digest, file_names={file_name}, calls=1, seconds=1)


def test_a_file_never_stands_for_a_model_that_it_may_not_be_made_from(tmp_path):
    models = [seen("det-m.onnx", ceiling(1), "m.onnx"), seen("rec-m.onnx", ceiling(2), "m.onnx")]
    onnx.save(ceiling(9, stamp=ceiling(3)), tmp_path / "m.onnx")
    assert Replacements(tmp_path).match(models) == {}
    assert "another version" in Replacements(tmp_path).why_unused("m.onnx", models)
    onnx.save(ceiling(9), tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=r"Rename it to one of 'det-m\.onnx', 'rec-m\.onnx'"):
        Replacements(tmp_path).match(models)
    (tmp_path / "rec").mkdir()
    (tmp_path / "m.onnx").rename(tmp_path / "rec/m.onnx")
    assert Replacements(tmp_path).match(models) == {models[1].sha256: "rec/m.onnx"}
    onnx.save(ceiling(9, stamp=ceiling(2)), tmp_path / "again.onnx")
    with pytest.raises(ModelError, match="both stand for"):
        Replacements(tmp_path).match(models)
