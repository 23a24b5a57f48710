import pytest

from mpt.config import parse_config
from mpt.launch.signals import Signals
from mpt.launch.tracking import TrackerProcesses
from mpt.runs.load import load_run


@pytest.fixture
def track(scripted, tmp_path, monkeypatch):
    """Runs the trackers of a `log` section over the events so far, as a launch does. Gives their notes."""
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_DIR", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)

    def run(status="completed", seconds=300, **log):
        config = parse_config({"model": {"name": "mlp"}, "data": {"train": "a.npz"}, "log": log}, tmp_path)
        trackers = TrackerProcesses(config, scripted.folder, tmp_path, Signals())
        trackers.start()
        unfinished = trackers.finish(status, print, seconds)
        return [note.message for note in (*load_run(scripted.folder.path).notes, *unfinished)]

    return run
