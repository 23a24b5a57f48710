"""Every example config and starter project, cut short, with tiny stand-ins for the hub's models."""

import math
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from mpt.config import dump_config, load_config
from mpt.data.record_set import RecordSet
from mpt.errors import InputError
from mpt_cli.commands.init import TEMPLATES, Template
from mpt_cli.main import app
from tests.support import tiny_hf
from tests.support.cli import read_report, run_mpt

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
STAND_INS = {
    "distilbert/distilgpt2": tiny_hf.save_gpt,
    "distilbert/distilbert-base-uncased": tiny_hf.save_distilbert,
}


def stand_in(path, folder):
    name = load_config(path).model.hf
    if name is None:
        return []
    pytest.importorskip("peft")
    return [f"model.hf={STAND_INS[name](folder / 'tiny')}"]


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_example_trains_through_the_command(path, tmp_path):
    overrides = ["train.steps=4", "train.eval_every=4", *stand_in(path, tmp_path)]
    if path.stem != "quickstart":
        overrides.append("precision.mode=fp32")
    if path.stem == "hf-finetune":
        overrides.append(f"data.train={{path: {Path(yaml.__file__).with_name('*.py')}}}")
    images = Path(getattr(load_config(path).data.train, "path", path))
    if not images.exists():
        pytest.skip(f"needs {images}")
    run_mpt("train", path, *overrides, "--run-dir", tmp_path / "run")
    report = read_report(tmp_path / "run")
    assert (report["status"], report["steps"]) == ("completed", 4)
    assert math.isfinite(report["final"]["val_loss"])
    assert (report["scaler"] is not None) == (path.stem == "quickstart")
    # The quick start asks for emulated fp16, which is warned of only where it is measured to be slower.
    warnings = [each for each in report["findings"] if each["severity"] != "info"]
    assert [each["message"] for each in warnings if each["code"] != "slow-precision"] == []


@pytest.mark.parametrize("template", [template.value for template in Template])
def test_every_starter_project_is_short_and_has_its_data(tmp_path, template):
    assert CliRunner().invoke(app, ["init", str(tmp_path), "--template", template]).exit_code == 0
    assert len((tmp_path / "train.yaml").read_text().splitlines()) <= 10
    config = load_config(tmp_path / "train.yaml")
    if config.model.hf:
        assert config.train.eval_at_start
        records = RecordSet.find(config.data.train, "data.train")
        assert len(list(records.read(records.kind))) >= 24


@pytest.mark.parametrize("template", ["own-model", "image-classifier", "language-model"])
def test_starter_projects_learn(pool, tmp_path, template):
    folder = tmp_path / "my project"
    result = CliRunner().invoke(app, ["init", str(folder), "--template", template])
    assert result.exit_code == 0 and f"cd '{folder}'\n  mpt check train.yaml" in result.output
    overrides = ["train.steps=20", "precision.mode=fp32", *stand_in(folder / "train.yaml", tmp_path)]
    config = yaml.safe_load(dump_config(load_config(folder / "train.yaml", overrides)))
    run = pool.train(config, tmp_path / "run")
    losses = run.series("loss")
    assert sum(losses[-4:]) < sum(losses[:4]) and math.isfinite(run.metrics["val_loss"])


@pytest.mark.long
@pytest.mark.parametrize("template", [template.value for template in Template])
def test_every_starter_project_runs_as_written(tmp_path, template):
    run_mpt("init", "--template", template, cwd=tmp_path)
    run_mpt("train", "train.yaml", "--run-dir", "run", cwd=tmp_path, timeout=900)
    report = read_report(tmp_path / "run")
    if report["initial"]:
        assert report["final"]["val_loss"] < report["initial"]["val_loss"]
    else:
        assert report["final"]["val_accuracy"] > 0.7


def test_every_template_folder_is_offered():
    assert {folder.name for folder in TEMPLATES.iterdir()} == {template.value for template in Template}


def test_init_never_overwrites(tmp_path):
    (tmp_path / "net.py").write_text("mine")
    result = CliRunner().invoke(app, ["init", str(tmp_path)])
    assert isinstance(result.exception, InputError) and "already has net.py" in str(result.exception)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("net.py", "mine")]
