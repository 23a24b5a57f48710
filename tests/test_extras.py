import re
import tomllib
from pathlib import Path

import pytest

from mpt.errors import InputError
from mpt.extras import EXTRAS, require


def test_the_commands_install_what_the_extras_do():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert {name: list(EXTRAS[name]) for name in EXTRAS}.items() <= project["optional-dependencies"].items()


def test_a_missing_package_is_named_with_its_command():
    with pytest.raises(InputError, match=r"reading it needs absent\.part.* -m pip install 'wgpu>=0\.33'$"):
        require("absent.part", "wgpu", "reading it")


def test_nothing_advises_installing_mpt_from_an_index():
    root = Path(__file__).parents[1]
    patterns = ("mpt/**/*.py", "cli/**/*.py", "cli/**/*.yaml", "configs/*.yaml")
    files = {file for pattern in patterns for file in root.glob(pattern)} - {root / "mpt/extras.py"}
    assert [file for file in files if re.search(r"install\W+mpt", file.read_text("utf-8"))] == []
