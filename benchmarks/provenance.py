"""The commit and the machine that a figure is measured on."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

from benchmarks.cache import ROOT
from qanalyze.execute.runtime import Runtime


def commit() -> str:
    """The last commit that changed the package, and whether the package has changed since."""
    last = _git("log", "-1", "--format=%h", "--", "qanalyze")
    return f"{last} with local changes" if _git("status", "--short", "--", "qanalyze") else last


def machine() -> str:
    """The CPU, and the versions that decide the figures."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    flags = Runtime().describe()["cpu_flags"]
    vnni = "with" if any("vnni" in flag for flag in flags) else "without"
    return (
        f"{os.cpu_count()} cores of {found[1] if found else platform.processor()} "
        f"({', '.join(flags)}; {vnni} VNNI), Python {platform.python_version()}, "
        f"onnxruntime {metadata.version('onnxruntime')}"
    )


def _git(*words: str) -> str:
    return subprocess.check_output(["git", *words], cwd=ROOT, text=True).strip()
