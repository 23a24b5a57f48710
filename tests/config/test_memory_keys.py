import re
from pathlib import Path

import pytest
import yaml

from mpt.config import dump_config, parse_config
from mpt.config.sharding import MODES, allowed_modes
from mpt.errors import InputError
from mpt.launch.placement import place_workers

LORA = {"hf": "some/model", "lora": {}}
STAGES = [{"device": "cpu", "blocks": 3}, {"device": "cpu"}]


@pytest.fixture(autouse=True)
def torch_with_full_sharding(monkeypatch):
    monkeypatch.setattr("mpt.config.sharding._torch_release", lambda: (2, 13))


def configure(model=None, **keys):
    mapping = {"model": model or {"name": "mlp"}, "data": {"train": "os:getcwd"}, "optimizer": {"lr": 0.1}}
    return parse_config(mapping | keys, Path.cwd())


def with_memory(size):
    return configure(distributed={"workers": [{"device": "cpu", "memory": size}]})


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 * 2**30), ("8GB", 8 * 10**9), ("512MiB", 2**29), ("2.1GiB", int(2.1 * 2**30))],
)
def test_a_size_reaches_the_worker_and_is_written_as_it_was_given(text, size):
    config = with_memory(text)
    assert place_workers(config)[0].memory_bytes == size
    assert yaml.safe_load(dump_config(config))["distributed"]["workers"][0]["memory"] == text
    assert type(config).model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize("size", [24, "24", "lots", "-1GiB", True, "8GiBs"])
def test_a_size_needs_its_unit(size):
    with pytest.raises(InputError, match="expected a size such as 8GiB"):
        with_memory(size)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"distributed": {"sharding": "optimizer", "policy": "el-che"}}, "use policy: balanced"),
        ({"distributed": {"offload": "weights", "policy": "el-che"}}, "offload: weights cannot be combined"),
        ({"distributed": {"sharding": "full", "offload": "optimizer"}}, "goes with sharding: optimizer"),
        ({"distributed": {"sharding": "none", "offload": "weights"}}, "goes with sharding: full"),
        ({"distributed": {"sharding": "full"}, "optimizer": {"name": "adamw-8bit"}}, "whole tensors"),
        ({"distributed": {"sharding": "full"}, "model": LORA | {"quantize": "nf4"}}, "cut into shards"),
        ({"distributed": {"sharding": "pipeline", "offload": "frozen"}}, "frozen goes with sharding: none"),
        ({"distributed": {"workers": STAGES, "sharding": "full"}}, "blocks goes with sharding: pipeline"),
        ({"distributed": {"workers": STAGES, "policy": "el-che"}}, "pipeline cannot be combined with policy"),
        ({"distributed": {"sharding": "pipeline"}, "batch_loss": "os:getcwd"}, "features of all passes"),
        ({"distributed": {"sharding": "pipeline"}, "preview": "os:getcwd"}, "whole model on one worker"),
        (
            {"distributed": {"workers": [{"device": "cpu", "streamed_blocks": 2}]}},
            "needs distributed.offload",
        ),
        ({"distributed": {"offload": "frozen"}, "model": {"hf": "some/model"}}, "has no frozen weights"),
        (
            {"distributed": {"offload": "frozen"}, "precision": {"gradient_checkpointing": False}},
            "recomputed",
        ),
        ({"model": {"hf": "some/model", "quantize": "nf4"}}, "needs model.lora"),
        ({"model": {"name": "mlp", "quantize": "int8"}}, "without model.hf"),
        ({"optimizer": {"name": "adamw-8bit", "amsgrad": True}}, "not an argument of adamw-8bit"),
    ],
)
def test_what_cannot_be_combined_is_refused_with_the_reason(keys, reason):
    with pytest.raises(InputError, match=re.escape(reason)):
        configure(**keys)


def test_an_older_torch_rules_out_full_sharding_alone(monkeypatch):
    monkeypatch.setattr("mpt.config.sharding._torch_release", lambda: (2, 12))
    assert {mode[0] for mode in allowed_modes(configure())} == {"none", "optimizer", "pipeline"}
    with pytest.raises(InputError, match="upgrade torch"):
        configure(distributed={"sharding": "full"})


def test_auto_leaves_open_only_what_agrees_with_the_rest():
    assert allowed_modes(configure()) == MODES
    assert allowed_modes(configure(distributed={"policy": "el-che"})) == (
        ("none", "none"),
        ("none", "frozen"),
    )
    assert allowed_modes(configure(distributed={"workers": STAGES})) == (("pipeline", "none"),)
    assert allowed_modes(configure(distributed={"offload": "weights"})) == (("full", "weights"),)
    assert "full" not in {mode[0] for mode in allowed_modes(configure(LORA | {"quantize": "nf4"}))}
