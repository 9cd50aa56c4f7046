"""The notebooks run from top to bottom, in a real kernel."""

import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("[1-5]*.ipynb"))
"""The sixth downloads a model."""
pytestmark = pytest.mark.examples


def execute(notebook, folder):
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_there_are_five():
    assert len(NOTEBOOKS) == 5


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_shows_summaries_and_plots_and_no_warning(path, samples, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    shutil.copytree(samples, tmp_path / samples.name)
    (tmp_path / "notebooks").mkdir()
    outputs = execute(nbformat.read(path, 4), tmp_path / "notebooks")
    shown = [output.get("data", {}) for output in outputs]
    assert any("image/png" in data for data in shown)
    assert any('class="qanalyze' in data.get("text/html", "") for data in shown)
    printed = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert "Warning" not in printed


def test_progress_is_one_bar_that_is_gone_in_the_end(tmp_path):
    code = """
from qanalyze import progress

sent = []
get_ipython().display_pub.register_hook(lambda message: sent.append(message) or message)
progress._REDRAW_SECONDS = 0
for label in ("a <b>", "c"):
    for _ in progress.track(range(2), label):
        list(progress.track(range(3), "inner"))
for message in sent:
    print(message["content"]["data"]["text/html"])
"""
    bar, log = execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), tmp_path)
    assert bar.data["text/html"] == ""
    assert log.text.splitlines() == [
        '<progress value="1" max="2"></progress> a &lt;b&gt;: 1 of 2',
        '<progress value="2" max="2"></progress> a &lt;b&gt;: 2 of 2',
        "",
        '<progress value="1" max="2"></progress> c: 1 of 2',
        '<progress value="2" max="2"></progress> c: 2 of 2',
        "",
    ]
