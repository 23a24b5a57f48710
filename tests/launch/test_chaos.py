import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "chaos.py"


LONG = [
    pytest.param(each, marks=pytest.mark.long) for each in ("balanced", "el-che", "pipeline", "streaming")
]


@pytest.mark.parametrize("arrangement", ["ddp", *LONG])
def test_random_kills_change_nothing(arrangement):
    command = [sys.executable, SCRIPT, "--rounds", "2", "--arrangement", arrangement, "--no-failures"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 kills" in result.stdout


@pytest.mark.long
def test_failures_outside_training_lose_nothing():
    command = [sys.executable, SCRIPT, "--rounds", "1", "--arrangement", "ddp"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "10 failures outside training" in result.stdout
