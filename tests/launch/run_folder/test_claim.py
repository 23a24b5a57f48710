import pytest

from mpt.config import parse_config
from mpt.errors import InputError
from mpt.launch import launcher
from mpt.launch.run_folder.claim import claim_folder
from mpt.launch.run_folder.recorder import RunRecorder
from mpt.launch.run_folder.resume import find_checkpoint
from mpt.runs.folder import RunFolder
from tests.support.scripted_run import ScriptedRun


def config(folder, **sections):
    return parse_config({"model": {"name": "mlp"}, "data": {"train": "data:train"}} | sections, folder)


def test_somebody_elses_config_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"), claim_folder(tmp_path, "run", may_resume=True):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_starting_over_is_exited(tmp_path):
    assert find_checkpoint(RunFolder(tmp_path), expected=False) == (None, [])
    (note,) = find_checkpoint(RunFolder(tmp_path), expected=True)[1]
    assert "starts over" in note.message


def test_a_finished_run_without_checkpoints_keeps_its_weights(tmp_path):
    with claim_folder(tmp_path, "run", may_resume=False) as claim:
        RunRecorder(claim, config(tmp_path), pytest.fail).open()
    saved = claim.folder.config.read_text()
    ScriptedRun(tmp_path).start(8, steps_per_epoch=8).end()
    claim.folder.config.write_text(saved)
    claim.folder.model.write_text("precious")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(InputError, match="init_from"):
        launcher.train(config(tmp_path, train={"epochs": 20}), tmp_path, resume=True)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_a_newer_run_format_is_refused_by_name(tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "events/launcher.jsonl").write_text('{"event":"launched","format":7}\n')
    (tmp_path / "config.yaml").touch()
    with pytest.raises(InputError, match="format 7"), claim_folder(tmp_path, "run", may_resume=True):
        pass


def test_taking_a_run_back_spares_what_a_scheduler_put_there(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/slurm.out").touch()
    with claim_folder(tmp_path, "run", may_resume=False) as claim:
        recorder = RunRecorder(claim, config(tmp_path), pytest.fail)
        recorder.open()
        recorder.begin(restart=0)
        recorder.follow([(0, "hello")])
        assert claim.folder.report.exists()
        recorder.roll_back()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["logs", "slurm.out"]
