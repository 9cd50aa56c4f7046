"""The manual's examples run as typed, and its links lead somewhere.

A page's blocks run in order, from the root of a copy that holds the sample models. In a console
block, a command exits with 0 unless `$ echo $?` follows it and shows another code.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "sample_models/README.md", *DOCS]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (.+)\n(?:(?!\$ ).*\n)*(?:\$ echo \$\?\n(\d+)\n)?", re.MULTILINE)
INSTALLS_OR_BENCHMARKS = re.compile(r"pip install|python -m benchmarks")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def commands(language, text):
    """Each command of a shell block, with the exit code that it should give."""
    text = text.replace("\\\n", "")
    if language == "console":
        assert text.startswith("$ "), "a console block starts with a command"
        found = [(line, int(code or 0)) for line, code in COMMAND.findall(text)]
    else:
        found = [(line, 0) for line in text.splitlines() if shlex.split(line, comments=True)]
    return [(line, code) for line, code in found if not INSTALLS_OR_BENCHMARKS.search(line)]


def anchors(page):
    """The headings of a page, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def shell(run):
    """Run one line, and give its exit code and output."""

    def execute(line):
        program, *words = shlex.split(line, comments=True)
        if program == "cd":
            os.chdir(*words)
            return 0, ""
        if program == "qanalyze":
            outcome = run(*words)
            return outcome.exit_code, outcome.output
        assert program == "python", f"this test cannot run {program}"
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return execute


@pytest.mark.examples
@pytest.mark.parametrize("page", DOCS, ids=name_of)
def test_a_pages_examples_run_as_typed(page, shell, samples, tmp_path, monkeypatch):
    shutil.copytree(samples, tmp_path / samples.name)
    monkeypatch.chdir(tmp_path)
    variables = {}
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(text, name_of(page), "exec"), variables)
            plt.close("all")
        elif language in ("console", "sh"):
            for line, expected in commands(language, text):
                code, output = shell(line)
                assert code == expected, f"{line}\n{output}"
        else:
            assert language in ("json", "text"), "a block of another language would go untested"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text("utf-8"))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [name for name in map(name_of, DOCS) if f"]({name})" not in readme] == []


def test_the_map_of_the_code_names_every_package():
    text = (ROOT / "docs/code.md").read_text("utf-8")
    packages = {path.parent.name for path in (ROOT / "qanalyze").glob("*/__init__.py")}
    inner = {path.name for path in (ROOT / "qanalyze").glob("*/*/") if path.name != "__pycache__"}
    named = set(re.findall(r"`(\w+)/`", text)) - {"qanalyze"}
    assert packages <= named <= packages | inner
