from importlib.metadata import version

import pytest
import typer.main
from typer.testing import CliRunner

from mpt_cli.main import app


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_shows_flags_without_a_value_and_arguments_in_one_pair_of_brackets(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"])
    assert result.exit_code == 0 and "Show this message" in result.output
    assert "<bool>" not in result.output and "[[" not in result.output and "...]" not in result.output


def test_version_names_mpt_and_torch():
    result = CliRunner().invoke(app, ["--version"])
    assert result.output == f"mpt {version('mpt-train')}, with torch {version('torch')}\n"
