"""Rules for the source that no linter checks."""

import ast
import re
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
NODES = [
    node
    for file in (ROOT / "qanalyze").rglob("*.py")
    for node in ast.walk(ast.parse(file.read_text("utf-8")))
]


def test_no_two_classes_share_a_name():
    names = Counter(node.name for node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_variable_is_named_by_a_pronoun():
    names = {getattr(node, key, None) for node in NODES for key in ("id", "arg", "attr")}
    assert not names & {"own", "its"}


def test_every_imported_package_is_declared():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    optional = [*extras["hub"], *extras["pandas"], *extras["notebooks"]]
    declared = set(map(normal, project["dependencies"] + optional))
    modules = [node.module for node in NODES if isinstance(node, ast.ImportFrom) and not node.level]
    modules += [a.name for node in NODES if isinstance(node, ast.Import) for a in node.names]
    imported = {name.split(".")[0] for name in modules} - {"qanalyze", *sys.stdlib_module_names}
    providers = packages_distributions()
    missing = [name for name in imported if declared.isdisjoint(map(normal, providers[name]))]
    assert missing == []
