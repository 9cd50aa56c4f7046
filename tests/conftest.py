import gc
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from qanalyze.cli.main import cli
from qanalyze.commands import tune
from qanalyze.commands.common import advice, recipe
from qanalyze.evaluate.latency import Stopwatch
from qanalyze.execute.vendors import Vendor

gc.set_threshold(20_000)  # as the command line does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_configure():
    # For the workers of -n, which fill the cores: BLAS threads would spin in each other's way.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks the modules and the tests again


@pytest.fixture(autouse=True)
def _defaults(request):
    """Unless a test is so marked, verdicts have no speed or vendor, and no fix is tried."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("timed"):
            patch.setattr(Stopwatch, "speedup", lambda *_, **__: None)
        if not request.node.get_closest_marker("vendors"):
            patch.setattr(Vendor, "is_installed", False)
        if not request.node.get_closest_marker("trials"):
            patch.setattr(advice, "is_quick", lambda options: True)
        for module in (recipe, tune) if request.node.get_closest_marker("plain") else ():
            patch.setattr(module, "is_default", lambda options: False)
        yield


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
