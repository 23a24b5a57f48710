import pytest

from mpt.config import parse_config, with_overrides
from mpt.launch.launcher import config_notes


@pytest.fixture
def config(tmp_path):
    base = {"model": {"name": "mlp"}, "data": {"train": "a.npz"}, "distributed": {"workers": ["cpu"]}}
    return lambda **best: parse_config(base | {"checkpoint": {"best": best}}, tmp_path)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        (
            "max",
            "val_f1 val_macro_f1 val_accuracy val_top5 val_mIoU val_recall@10 val_rougeL val_r2 val_roc_auc",
        ),
        ("min", "val_loss val_dice_loss val_top1_error val_wer val_perplexity val_rmse val_margin_loss"),
    ],
)
def test_well_known_names_get_their_direction_without_a_warning(config, mode, names):
    for name in names.split():
        assert config(metric=name).checkpoint.best.mode == mode, name
        assert config_notes(config(metric=name)) == []


def test_another_name_is_told_the_direction_assumed(config):
    (note,) = config_notes(config(metric="val_shape"))
    assert note.severity == "warning" and "val_shape" in note.message and "mode: min" in note.message
    assert config_notes(config(metric="val_shape", mode="min")) == []


def test_a_mode_against_the_name_is_obeyed_with_a_warning(config):
    against = config(metric="val_f1", mode="min")
    assert against.checkpoint.best.mode == "min"
    assert "checkpoint.best.mode=max" in config_notes(against)[0].message


def test_a_new_metric_does_not_inherit_the_direction_of_the_old_one(config):
    def mode(start, *overrides):
        return with_overrides(start, [f"checkpoint.best.{each}" for each in overrides]).checkpoint.best.mode

    assert mode(config(), "metric=val_f1") == "max"
    assert mode(config(metric="val_f1"), "metric=val_loss") == "min"
    assert mode(config(), "mode=max", "metric=val_shape") == "max"
