"""Fixtures for the tests of run folders and of the commands that read them."""

import pytest
from typer.testing import CliRunner

from mpt_cli.main import app
from tests.support.scripted_run import ScriptedRun


@pytest.fixture
def scripted(tmp_path):
    return ScriptedRun(tmp_path / "run")


@pytest.fixture
def inspect():
    """`mpt inspect-run` in this process. Gives its standard output."""

    def invoke(*arguments):
        result = CliRunner().invoke(app, ["inspect-run", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke
