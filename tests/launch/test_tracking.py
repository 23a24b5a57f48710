import sys

import pytest

from mpt.config import parse_config
from mpt.config.secrets import without_secrets
from mpt.errors import InputError
from mpt.launch.tracking import check_trackers
from tests.support.project import STEPS, assert_plain_loops_weights

TARGET = """
import os, time

def send(step, metrics, token):
    while not os.path.exists("run/model.safetensors"):  # training must end without it
        time.sleep(0.05)
    print("sent", step, "with", token, len(token))
    raise RuntimeError(f"{token} was refused")
"""


def config(folder, **log):
    return parse_config({"model": {"name": "mlp"}, "data": {"train": "a.npz"}, "log": log}, folder)


def test_a_stuck_and_raising_tracker_neither_stops_training_nor_leaks_its_token(project):
    (project.folder / "mine.py").write_text(TARGET)
    output = project.train("log.target={target: mine.py:send, args: {token: hunter2hunter2}}").output
    assert f"sent {STEPS} with *** 14" in output and "RuntimeError('*** was refused')" in output
    assert_plain_loops_weights(project.weights())
    assert {"tracker", "secret-not-saved"} <= {finding["code"] for finding in project.report()["findings"]}
    assert not [path for path, content in project.contents().items() if content and b"hunter2" in content]


def test_credentials_are_split_from_the_settings_around_them(tmp_path):
    given = config(
        tmp_path,
        wandb={
            "project": "tokenizers",
            "settings": {"api_key": "abc"},
            "config": {"max_tokens": "many", "sort_key": "loss"},
        },
        mlflow={"tracking_uri": "https://me:pw@example.org/x?token=xyz&a=1"},
    )
    log = without_secrets(given).log
    assert log.wandb == {
        "project": "tokenizers",
        "settings": {},
        "config": {"max_tokens": "many", "sort_key": "loss"},
    }
    assert log.mlflow.tracking_uri == "https://example.org/x?a=1"


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_client_is_refused_with_the_command_that_installs_it(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=f"pip install .*{name}"):
        list(check_trackers(config(tmp_path, **{name: True})))
