import json

import pytest

from tests.support.scripted_run import falling

SOURCE = """
import json, os, time

def record(step, metrics, fail_at=None):
    if step == fail_at:
        raise ValueError("not today")
    with open("rows.jsonl", "a") as file:
        print(json.dumps([step, metrics]), file=file)

def hang(step, metrics):
    time.sleep(1000)

def crash(step, metrics):
    os._exit(9)
"""


@pytest.fixture(autouse=True)
def source(scripted, tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    scripted.start().train(10)


def test_each_row_is_given_once_across_a_resume_even_if_one_call_raises(scripted, track, tmp_path):
    target = {"target": "mine.py:record", "args": {"fail_at": 3}}
    track("interrupted", target=target)
    scripted.start(step=10).train(20).validate(1.5)
    (warning,) = track(target=target)
    assert "ValueError('not today') at step 3" in warning
    *trained, validated = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    assert [(step, row["loss"]) for step, row in trained] == [(s, falling(s)) for s in range(1, 21) if s != 3]
    assert validated == [20, {"val_loss": 1.5}]


@pytest.mark.parametrize(
    ("name", "seconds", "words"),
    [("hang", 0.1, "had not finished"), ("crash", 300, "status 9"), ("recrod", 300, '"record"')],
)
def test_a_target_that_hangs_crashes_or_is_missing_costs_only_a_warning(track, name, seconds, words):
    (warning,) = track(target=f"mine.py:{name}", seconds=seconds)
    assert warning.startswith("log.target") and words in warning
