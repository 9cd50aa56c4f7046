import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from qanalyze.cli.main import cli

gc.set_threshold(20_000)  # as the command line does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


def pytest_configure():
    # For the workers of -n, which fill the cores: BLAS threads would spin in each other's way.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A shell starts a background job with SIGINT ignored, which child processes would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks the modules and the tests again


@pytest.fixture
def without_vendors(monkeypatch):
    """Stand for a machine on which no vendor's runtime is installed."""
    for package in ("openvino", "onnxruntime_qnn", "ai_edge_litert"):
        monkeypatch.setitem(sys.modules, package, None)


@pytest.fixture(scope="session")
def samples():
    """The folder of sample models."""
    return Path(__file__).parent.parent / "sample_models"


@pytest.fixture
def run():
    """Run a command in this process. The outcome has exit_code, stdout and stderr."""

    def invoke(*words):
        words = [str(word) for word in words]
        return CliRunner(env={"COLUMNS": "80"}).invoke(cli, words, catch_exceptions=False)

    return invoke
