import contextlib
import dataclasses
import os
import shutil
import time
from pathlib import Path

import pytest

from mpt.config import dump_config, parse_config
from mpt.errors import InputError
from mpt.launch.run_folder.provenance import describe_launch
from mpt.launch.run_folder.resume import is_finished
from mpt.launch.run_folder.source_files import edited_code_notes, record_listed_files
from mpt.runs.events import Ended
from mpt.runs.folder import RunFolder
from mpt.runs.writer import EventWriter
from tests.support.scripted_run import ScriptedRun

FILES = {
    "net.py": "import torch\nfrom blocks import attention\n",
    "blocks/__init__.py": "",
    "blocks/attention.py": "def late():\n    from .rope import turn\n",
    "blocks/rope.py": "import net\n",
    "steps/train.py": "",
    "draw.py": "",
    "unrelated.py": "",
}
CONFIG = {
    "model": "net.py:Net",
    "step": "steps.train:step",
    "preview": "draw.py:draw",
    "data": {"train": "a.txt"},
}


def trained(project, **launch):
    for name, source in FILES.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(source)
        os.utime(project / name, (1, 1))
    config, scripted = parse_config(CONFIG, project), ScriptedRun(project / "run").start()
    scripted.launcher.write(dataclasses.replace(describe_launch(config, 0), time=time.time() - 1, **launch))
    assert edited_code_notes(scripted.folder, config) == []
    return scripted, config


@pytest.mark.parametrize("launch", [{}, {"source_files": None}], ids=["current", "release 0.1"])
@pytest.mark.parametrize("name", FILES)
def test_an_edit_to_what_training_imports_is_named(tmp_path, name, launch):
    scripted, config = trained(tmp_path, **launch)
    (tmp_path / name).write_text(FILES[name] + "SCALE = 2\n")
    warned = [note.message.split()[0] for note in edited_code_notes(scripted.folder, config)]
    assert warned == ([] if name in ("draw.py", "unrelated.py") else [name])


def test_a_launch_that_never_trained_does_not_excuse_an_edit(tmp_path):
    scripted, config = trained(tmp_path)
    (tmp_path / "net.py").write_text("SCALE = 2\n")
    scripted.launcher.write(describe_launch(config, 0))
    assert [note.code for note in edited_code_notes(scripted.folder, config)] == ["code-changed"]


def test_a_copy_of_an_old_run_says_that_it_cannot_tell(tmp_path):
    scripted, config = trained(tmp_path, source_files=None)
    for path in (tmp_path / "net.py", scripted.folder.launcher_events):
        os.utime(path, (time.time() + 100,) * 2)
    (note,) = edited_code_notes(scripted.folder, config)
    assert (note.severity, note.code) == ("info", "code-unchecked")


def finished_run(tmp_path, keys):
    config = parse_config(keys, tmp_path)
    stored = Path(__file__).parents[2] / "promises/format-1/together"
    folder = RunFolder(shutil.copytree(stored, tmp_path / "run"))
    folder.config.write_text(dump_config(config))
    with contextlib.closing(EventWriter(folder.launcher_events)) as events:
        events.write(describe_launch(config, 0, folder))
        events.write(Ended(status="completed", exit_status=0))
    return folder, config


def test_a_finished_run_is_not_complete_on_changed_data(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.txt").write_text("one")
    keys = {"model": {"name": "gpt"}, "data": {"train": "data"}, "train": {"steps": 5}}
    folder, config = finished_run(tmp_path, keys)
    (data / "a.txt").write_text("one")
    assert is_finished(folder, config)
    (data / "a.txt").write_text("two")
    with pytest.raises(InputError, match=r"files of data\.train have changed"):
        is_finished(folder, config)


def test_a_finished_run_is_not_complete_on_changed_images_behind_its_table(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("a.csv", "a.png", "unlisted.png"):
        (data / name).write_text("one")
    keys = {"model": {"name": "cnn"}, "data": {"train": "data/a.csv"}, "train": {"steps": 5}}
    folder, config = finished_run(tmp_path, keys)
    assert is_finished(folder, config)  # an earlier release kept no record of the images
    record_listed_files(folder, config, {"data.train": [str(data / "a.png")]})
    moved = data.rename(tmp_path / "moved")
    config = parse_config(keys | {"data": {"train": "moved/a.csv"}}, tmp_path)
    (moved / "unlisted.png").write_text("two")
    assert is_finished(folder, config)
    (moved / "a.png").write_text("two")
    with pytest.raises(InputError, match=r"files of data\.train have changed"):
        is_finished(folder, config)
