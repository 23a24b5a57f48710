import errno
import hashlib
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file

from mpt.checkpoint import store
from mpt.checkpoint.saver import Saver, Snapshot
from mpt.errors import InputError, MptError


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


def snapshot(step, score=None, size=64):
    return Snapshot(step, {"model": {"w": torch.full((size,), float(step))}}, {"step": step}, score)


def save(folder, *snapshots, keep=2, mode="min", metric=None):
    """One launch of a run."""
    events = []
    saver = Saver(folder, keep, mode, events.append, metric)
    for each in snapshots:
        saver.save(each)
    saver.wait()
    return events


def steps(folder):
    return [int(name.rpartition("-")[2]) for name in sorted(os.listdir(folder))]


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_checkpoint_is_safetensors_and_json_with_true_checksums(folder):
    (event,) = save(folder, snapshot(7))
    path = folder / event.name
    assert load_file(path / "model.safetensors")["w"].tolist() == [7] * 64
    assert store.read_state(path) == {"step": 7}
    files = json.loads((path / "manifest.json").read_text())["files"]
    assert sorted(files) == ["model.safetensors", "state.json"]
    for name, entry in files.items():
        assert entry["sha256"] == hashlib.sha256((path / name).read_bytes()).hexdigest()


@pytest.mark.parametrize("name", ["latest", "best"])
def test_a_pinned_checkpoint_outlives_rotation_and_amendment(folder, name):
    saver = Saver(folder, 1, "min", lambda _: None)
    saver.save(snapshot(1, 1.0), provisional=True)
    saver.wait()
    with store.pinned(folder, name) as pinned:
        saver.amend(1, {"step": 1}, 1.0, keep=True)
        for step in (2, 3):
            saver.save(snapshot(step, 1 / step))
        saver.wait()
        assert store.read_named(folder, pinned, store.read_state) == {"step": 1}
    save(folder, snapshot(4, 0.0), keep=1)
    assert steps(folder) == [4]


@pytest.mark.parametrize("name", ["latest", "best"])
def test_a_checkpoint_that_is_rotated_away_before_it_is_held_is_looked_for_again(folder, monkeypatch, name):
    save(folder, snapshot(1, 1.0))
    holding = store.holding

    def too_late(path):
        monkeypatch.setattr(store, "holding", holding)
        save(folder, snapshot(2, 0.5), keep=1)
        return holding(path)

    monkeypatch.setattr(store, "holding", too_late)
    assert store.read_named(folder, name, store.read_state) == {"step": 2}


def test_the_newest_are_kept_and_sort_by_name(folder):
    save(folder, *map(snapshot, (8, 9, 10, 100)), keep=3)
    assert steps(folder) == [9, 10, 100]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_best_outlives_rotation_and_a_resume(folder, mode, sign):
    events = save(folder, snapshot(1, sign * 5), snapshot(2, sign * 1), snapshot(3, sign * 1), mode=mode)
    events += save(folder, snapshot(4, sign * 2), snapshot(5, float("nan")), snapshot(6), mode=mode)
    assert [event.best for event in events] == [True, True, False, False, False, False]
    assert steps(folder) == [2, 5, 6]
    assert store.best(folder).name == events[1].name
    save(folder, snapshot(7, 0), mode=mode)
    assert steps(folder) == [6, 7]


def test_scores_of_another_metric_do_not_compete(folder):
    save(folder, snapshot(1, 0.1), metric="val_loss")
    (event,) = save(folder, snapshot(2, 30), metric="val_error")
    assert event.best
    assert store.best(folder).name == event.name


def test_a_damaged_best_gives_way(folder):
    first, second = save(folder, snapshot(1, 1), snapshot(2, 5))
    flip_last_byte(folder / first.name / "model.safetensors")
    assert store.best(folder).name == second.name
    assert save(folder, snapshot(3, 4))[0].best


def test_saving_a_step_twice_does_not_push_out_the_step_before(folder):
    events = save(folder, snapshot(1), snapshot(2), snapshot(2))
    assert steps(folder) == [1, 2]
    assert store.newest_whole(folder)[0].name == events[-1].name


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"2", b"3", 1)),
    "deleted": os.remove,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["model.safetensors", "state.json", "manifest.json"])
def test_a_damaged_checkpoint_is_passed_over_by_name(folder, file, damage):
    older, newer = save(folder, snapshot(1), snapshot(2))
    DAMAGE[damage](folder / newer.name / file)
    path, (reason,) = store.newest_whole(folder)
    assert path.name == older.name
    assert newer.name in reason and file in reason


def test_a_damaged_checkpoint_neither_counts_nor_shadows_later_saves(folder):
    _, damaged = save(folder, snapshot(10), snapshot(50))
    flip_last_byte(folder / damaged.name / "model.safetensors")
    (later,) = save(folder, snapshot(20))
    assert store.newest_whole(folder) == (folder / later.name, [])
    assert steps(folder) == [10, 50, 20]


def test_damage_during_the_run_is_noticed_before_deleting(folder):
    saver = Saver(folder, 2, "min", lambda event: None)
    for step in (1, 2):
        saver.save(snapshot(step))
    saver.wait()
    os.truncate(store.listed(folder)[-1] / "model.safetensors", 10)
    saver.save(snapshot(3))
    saver.wait()
    assert steps(folder) == [1, 2, 3]


def test_a_newer_format_is_refused_by_name(folder):
    _, newer = save(folder, snapshot(1), snapshot(2))
    (folder / newer.name / "manifest.json").write_text('{"format": 7}')
    with pytest.raises(InputError, match=r"format 7.*up to format 1"):
        store.newest_whole(folder)


def test_a_crash_at_any_point_of_a_save_leaves_a_whole_checkpoint(folder, tmp_path, monkeypatch):
    save(folder, snapshot(1), keep=1)
    crashes = []

    def copying_first(function):
        def wrapper(*args, **kwargs):
            crashes.append(shutil.copytree(folder, tmp_path / f"crash{len(crashes)}"))
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save(folder, snapshot(2), keep=1)

    found = []
    for crashed in crashes:
        path, passed_over = store.newest_whole(crashed)
        assert passed_over == []
        found.append(store.read_state(path)["step"])
        save(crashed, snapshot(3), keep=1)
        assert steps(crashed) == [3]
    assert [step for step, _ in itertools.groupby(found)] == [1, 2]


def test_a_write_that_the_system_cuts_short_keeps_the_older_checkpoint(folder):
    save(folder, snapshot(1), keep=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(MptError, match=r"step 2 .*File too large"):
            save(folder, snapshot(2, size=2**19), keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps(folder) == [1]


def test_a_full_disk_is_reported_by_check_and_keeps_the_older_checkpoint(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(folder, snapshot(1), keep=1)
    monkeypatch.setattr(os, "fsync", full)
    saver = Saver(folder, 1, "min", pytest.fail)
    saver.save(snapshot(2))
    with pytest.raises(MptError, match="the disk is full"):
        for _ in range(3000):
            saver.check()
            threading.Event().wait(0.01)
    assert steps(folder) == [1]


def test_a_write_that_reads_back_wrong_deletes_nothing(folder, monkeypatch):
    save(folder, snapshot(1), keep=1)
    monkeypatch.setattr(os, "fsync", lambda _: [os.truncate(p, 9) for p in folder.glob(".*/model.*")])
    with pytest.raises(MptError, match="read back wrong"):
        save(folder, snapshot(2), keep=1)
    assert steps(folder) == [1]


def test_save_returns_before_the_disk_does_and_keeps_the_state_of_that_moment(folder, monkeypatch):
    disk_ready = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: disk_ready.wait(30))
    saver = Saver(folder, 1, "min", lambda event: None)
    taken = snapshot(1)
    saver.save(taken)
    saver.check()
    taken.state["step"] = 2
    assert store.listed(folder) == []
    disk_ready.set()
    saver.wait()
    assert store.read_state(store.listed(folder)[0]) == {"step": 1}


def test_finding_checkpoints_and_reading_configs_import_no_torch():
    code = "import sys, mpt.checkpoint.store, mpt.config; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
