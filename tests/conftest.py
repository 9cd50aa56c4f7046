import gc
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from qanalyze.cli.main import cli

gc.set_threshold(20_000)  # as the command line does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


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
