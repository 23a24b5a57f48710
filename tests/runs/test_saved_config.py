"""A run's config follows its project through a move or a copy."""

import contextlib
import dataclasses
import shutil

import pytest

from mpt.config import dump_config, load_config
from mpt.errors import InputError
from mpt.launch.run_folder.provenance import describe_launch
from mpt.launch.run_folder.resume import relocation_notes, resumed_config
from mpt.runs.folder import RunFolder
from mpt.runs.saved_config import load_saved_config
from mpt.runs.writer import EventWriter

LAYOUTS = {
    "flat": ("train.yaml", "model: net.py:Net\ndata: {train: {path: 'data/*.jsonl'}}"),
    "configs apart": ("configs/a.yaml", "model: ../net.py:Net\ndata: {train: ../data/a.jsonl}"),
    "a module": ("train.yaml", "model: pkg.net:Net\ndata: {train: 'torch.utils.data:Dataset'}"),
    "no code": ("train.yaml", "model: {hf: ./base}\noptimizer: {lr: 1e-4}\ndata: {train: data/a.jsonl}"),
}
releases = pytest.mark.parametrize("recorded", [True, False], ids=["current", "release 0.1"])


def make_project(root, layout="flat", recorded=True, run="runs/first"):
    name, text = LAYOUTS[layout]
    for file in (name, "net.py", "pkg/net.py", "data/a.jsonl", "base/config.json"):
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_text(text if file == name else "")
    config, folder = load_config(root / name), RunFolder(root / run)
    launched = describe_launch(config, 0, folder)
    with contextlib.closing(EventWriter(folder.launcher_events)) as writer:
        writer.write(launched if recorded else dataclasses.replace(launched, folder=None, workdir=None))
    folder.config.write_text(dump_config(config))
    return config


@releases
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_it_equals_the_config_file_read_in_the_new_place(tmp_path, transfer, layout, recorded):
    old, new = tmp_path / "a [1]", tmp_path / "deeper" / "b [2]"
    before = make_project(old, layout, recorded)
    assert load_saved_config(RunFolder(old / "runs/first")) == before
    new.parent.mkdir()
    transfer(old, new)
    run = RunFolder(new / "runs/first")
    config = load_saved_config(run)
    assert dump_config(config) == dump_config(load_config(new / LAYOUTS[layout][0]))
    assert [note.code for note in relocation_notes(run, config)] == ["project-moved"]


@releases
def test_a_run_that_moves_alone_keeps_its_project(tmp_path, recorded):
    before = make_project(tmp_path / "a", recorded=recorded)
    shutil.move(tmp_path / "a/runs", tmp_path / "archive")
    assert load_saved_config(RunFolder(tmp_path / "archive/first")) == before


def test_a_file_of_the_same_name_near_a_run_is_not_taken_for_its_code(tmp_path):
    before = make_project(tmp_path / "a", run="../scratch/runs/first")
    (tmp_path / "scratch/net.py").touch()
    assert load_saved_config(RunFolder(tmp_path / "scratch/runs/first")) == before


def test_what_a_copy_lacks_is_read_from_the_old_place_with_a_warning(tmp_path):
    make_project(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("data"))
    run = RunFolder(tmp_path / "b/runs/first")
    config = load_saved_config(run)
    assert config.model.target == f"{tmp_path}/b/net.py:Net"
    assert config.data.train.path == f"{tmp_path}/a/data/*.jsonl"
    warning = relocation_notes(run, config)[-1]
    assert warning.severity == "warning" and config.data.train.path in warning.message


def test_a_project_that_cannot_be_found_is_named_with_workdir(tmp_path):
    make_project(tmp_path / "a", run="../scratch/first")
    shutil.move(tmp_path / "a", tmp_path / "b")
    run = RunFolder(tmp_path / "scratch/first")
    with pytest.raises(InputError, match="workdir=/new/place"):
        resumed_config(run, [])
    config = resumed_config(run, [f"workdir={tmp_path / 'b'}", "seed=3"])
    assert dump_config(config) == dump_config(load_config(tmp_path / "b/train.yaml", ["seed=3"]))
