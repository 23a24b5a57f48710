import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "chaos.py"


@pytest.mark.parametrize(
    "policy",
    ["ddp", pytest.param("balanced", marks=pytest.mark.long), pytest.param("el-che", marks=pytest.mark.long)],
)
def test_random_kills_change_nothing(policy):
    command = [sys.executable, SCRIPT, "--rounds", "2", "--policy", policy, "--no-failures"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 kills" in result.stdout


@pytest.mark.long
def test_failures_outside_training_lose_nothing():
    command = [sys.executable, SCRIPT, "--rounds", "1", "--policy", "ddp"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "10 failures outside training" in result.stdout
