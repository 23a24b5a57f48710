import fcntl

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from mpt.checkpoint.manifest import file_checksum
from mpt.checkpoint.saver import Saver, Snapshot
from mpt.checkpoint.weights import load_weights
from mpt.errors import InputError
from mpt_cli.commands.export import export as export_command

CONFIG = "model: net.py:Net\ndata: {train: data.py:train}\n"
LORA_CONFIG = "model: {hf: some/model, lora: {}}\ndata: {train: a.txt}\noptimizer: {lr: 1e-4}\n"


def weights(value):
    return {"head.weight": torch.full((2,), float(value)), "count": torch.tensor(3)}


@pytest.fixture
def run(tmp_path):
    """Each set of weights holds its own step, and its moving average the negative."""
    folder = tmp_path / "run"
    saver = Saver(folder / "checkpoints", 2, "min", lambda event: None)
    folder.mkdir(exist_ok=True)
    frozen = {"body.weight": torch.ones(2)}
    save_file(frozen, folder / "frozen.safetensors")
    state = {
        "frozen_sha256": file_checksum(folder / "frozen.safetensors"),
        "model_origin": {"adapter_only": False},
    }
    for step, score in ((10, 0.1), (20, 0.5), (30, 0.7)):
        saver.save(Snapshot(step, {"model": weights(step), "ema": weights(-step)}, state, score))
    saver.wait()
    (folder / "config.yaml").write_text(CONFIG)
    save_file(weights(40) | frozen, folder / "model.safetensors")
    save_file(weights(-40) | frozen, folder / "ema.safetensors")
    return folder


def export(*arguments):
    app = typer.Typer()
    app.command()(export_command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ("", 40),
        ("--ema", -40),
        ("--checkpoint best", 10),
        ("--checkpoint best --ema", -10),
        ("--checkpoint latest", 30),
        ("--checkpoint 20", 20),
        ("--checkpoint 000002-step-20", 20),
    ],
)
def test_the_chosen_weights_come_with_the_frozen_ones(run, tmp_path, options, value):
    export(run, tmp_path / "new" / "out.safetensors", *options.split())
    expected = weights(value) | {"body.weight": torch.ones(2)}
    torch.testing.assert_close(load_file(tmp_path / "new" / "out.safetensors"), expected)


@pytest.mark.parametrize(("name", "options"), [("out.pt", []), ("out.ckpt", ["--format", "state-dict"])])
def test_a_state_dict_loads_without_unpickling_code_and_integers_stay_whole(run, tmp_path, name, options):
    export(run, tmp_path / name, "--dtype", "bf16", *options)
    loaded = torch.load(tmp_path / name, weights_only=True)
    torch.testing.assert_close(loaded["head.weight"], torch.full((2,), 40, dtype=torch.bfloat16))
    torch.testing.assert_close(loaded["count"], torch.tensor(3))


def test_weights_beyond_fp16_are_refused(run, tmp_path):
    save_file(weights(70_000), run / "model.safetensors")
    with pytest.raises(InputError, match=r"head\.weight.*70000.*65504"):
        export(run, tmp_path / "out.pt", "--dtype", "fp16")
    assert not (tmp_path / "out.pt").exists()


def test_a_file_is_replaced_only_by_force(run, tmp_path):
    out = tmp_path / "out.safetensors"
    out.write_text("mine")
    with pytest.raises(InputError, match="--force"):
        export(run, out)
    assert out.read_text() == "mine"
    export(run, out, "--force")
    assert "head.weight" in load_file(out)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (CONFIG, "run run/model.safetensors --force", "belongs to the run"),
        (CONFIG, "run out", "cannot tell the format"),
        (CONFIG, "run out.pt --format safetensors", "named as a state-dict"),
        (CONFIG, "run out.pt --merge", "this run has none"),
        (CONFIG, "run out.pt --checkpoint 15", "it has 000001-step-10, 000002-step-20"),
        (CONFIG, "run out.pt --checkpoint bets", 'did you mean "best"'),
        (CONFIG, ". out.pt", "not a run folder"),
        (LORA_CONFIG, "run out.pt --merge", "writes a folder"),
        (LORA_CONFIG, "run run --force", "new or empty folder"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(run, monkeypatch, config, arguments, message):
    monkeypatch.chdir(run.parent)
    (run / "config.yaml").write_text(config)
    with pytest.raises(InputError, match=message):
        export(*arguments.split())


def test_a_run_that_is_still_training_gives_its_latest_checkpoint(run, tmp_path):
    (run / "model.safetensors").unlink()
    with (run / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        export(run, tmp_path / "out.pt")
    export(run, tmp_path / "latest.pt", "--checkpoint", "latest")
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), torch.load(tmp_path / "latest.pt"))


def test_missing_or_damaged_weights_are_never_swapped_for_others(run, tmp_path):
    (run / "ema.safetensors").unlink()
    with pytest.raises(InputError, match="no moving average"):
        export(run, tmp_path / "out.pt", "--ema")
    (run / "model.safetensors").unlink()
    with pytest.raises(InputError, match="--checkpoint latest"):
        export(run, tmp_path / "out.pt")
    (run / "checkpoints/000003-step-30/model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="step-30 is damaged"):
        export(run, tmp_path / "out.pt", "--checkpoint", "latest")


def test_a_checkpoints_folder_loads_like_a_run(run):
    loaded = load_weights(run / "checkpoints/000002-step-20")
    torch.testing.assert_close(loaded, weights(20) | {"body.weight": torch.ones(2)})


def test_a_checkpoints_file_is_checked_when_it_is_named_alone(run):
    save_file(weights(21), file := run / "checkpoints/000002-step-20/model.safetensors")
    with pytest.raises(InputError, match="step-20 is damaged"):
        load_weights(file)


def test_an_adapter_comes_without_its_base(run):
    state = {"frozen_sha256": "unread", "model_origin": {"adapter_only": True}}
    saver = Saver(run / "checkpoints", 2, "min", lambda event: None)
    saver.save(Snapshot(50, {"model": weights(50)}, state))
    saver.wait()
    assert load_weights(run, "latest").keys() == weights(0).keys()
