import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from mpt.config import dump_config
from mpt.config.schema import config_schema
from mpt_cli.commands.schema import schema

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted([*ROOT.glob("configs/*.yaml"), *ROOT.glob("cli/templates/*/*.yaml")])


@pytest.fixture(scope="module")
def errors():
    validator = Draft202012Validator(config_schema())
    return lambda text: [error.message for error in validator.iter_errors(yaml.safe_load(text))]


def test_the_command_prints_a_valid_schema(capsys):
    schema()
    printed = json.loads(capsys.readouterr().out)
    Draft202012Validator.check_schema(printed)
    assert "base" in printed["properties"]


@pytest.mark.parametrize(
    "text",
    [
        "name: 12",
        "model: cnn\noptimizer: sgd\nschedule: a.py:rate",
        "model: {args: {width: 3}, freeze: 'body.*'}\ntrain:",
        "data: {train: a.py:b, val: {path: a.txt}, collate: {target: a.b:c, args: {n: 1}}}",
        "loss: a.py:b\noptimizer: {lr: 1e-4, betas: [0.9, 0.95], groups: [{max_ndim: 1, weight_decay: 0}]}",
        "schedule: {warmup: 0}\ncheckpoint: {every: 3h50min, best: null}",
        "train: {eval_every: 10%, max_time: 90, compile: max-autotune, micro_batch_size: auto}",
        "precision: {mode: FP16, gradient_checkpointing: ['blocks.*'], scaler: {initial_scale: 2**16}}",
        "distributed: {policy: el_che, workers: [cpu, {device: cpu, slowdown: 2.3}], sync_delay: 5ms}",
    ],
)
def test_the_schema_accepts_what_mpt_accepts_and_what_it_writes(errors, load, text):
    assert errors(f"base: a.yaml\n{text}") == []
    assert errors(dump_config(load(text))) == []


@pytest.mark.parametrize(
    "text",
    [
        "trian: {}",
        "train: {batch_size: 0}",
        "train: {eval_every: often}",
        "precision: {mode: fp8}",
        "step: step.py",
        "model: resnet",
        "data: {train: {pth: a.txt}}",
        "distributed: {workers: [{device: cpu, thread: 1}]}",
    ],
)
def test_the_schema_refuses_what_mpt_refuses(errors, refusal, text):
    assert errors(text)
    assert refusal(text)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_the_schema_accepts_every_example(errors, path):
    assert errors(path.read_text()) == []
