import json

import pytest
from typer.testing import CliRunner

from mpt.errors import MptError
from mpt_cli.main import app

ONE_WORKER = {"workers": [{"device": "cpu", "threads": 1}]}


@pytest.fixture(scope="module")
def train(pool, tmp_path_factory):
    def train(model, data, steps=3, **keys):
        job = {
            "model": model,
            "data": data,
            "optimizer": {"lr": 1e-2},
            "train": {"steps": steps, "batch_size": 4, "eval_every": None},
            "precision": {"mode": "fp32"},
            "distributed": ONE_WORKER,
        }
        return pool.train(job | keys, tmp_path_factory.mktemp("project") / "run")

    return train


class Mpt:
    """The commands in this process, where a lone worker runs too."""

    def __call__(self, *arguments, typed=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), typed, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        self.stderr = result.stderr
        return result.stdout

    def rows(self, *arguments):
        return [json.loads(line) for line in self(*arguments).split("\n")[:-1]]

    def refuses(self, message, *arguments):
        with pytest.raises(MptError, match=message) as caught:
            self(*arguments)
        assert caught.value.exit_status == 2


@pytest.fixture
def mpt(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # and back again, from wherever a command goes
    return Mpt()
