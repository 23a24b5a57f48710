import inspect

import pytest
import torch

from mpt.config import Interval


def test_defaults(load, tmp_path):
    config = load()
    assert (config.name, config.seed, config.workdir) == ("train", 0, tmp_path)
    assert (config.train.epochs, config.train.steps, config.train.batch_size) == (1, None, "auto")
    assert config.train.eval_every.steps(7, 100) == 7
    assert config.checkpoint.every.seconds == config.distributed.timeout == 600
    assert (config.precision.mode, config.distributed.policy) == ("auto", "balanced")
    assert config.precision.fp32_ops == ["loss", "softmax", "layer_norm", "batch_norm_stats"]


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
def test_optimizer_defaults_are_torchs(load, name):
    parameters = inspect.signature(getattr(torch.optim, name)).parameters
    options = load(f"optimizer: {name}").optimizer.options()
    assert options.keys() >= {"lr", "weight_decay"}
    assert options == {key: parameters[key].default for key in options}


def test_a_group_gives_only_the_options_that_it_sets(load):
    config = load("optimizer: {groups: [{max_ndim: 1, weight_decay: 0}]}")
    assert config.optimizer.groups[0].options() == {"weight_decay": 0}


def test_the_best_accuracy_is_the_highest(load):
    assert load("", "checkpoint.best.metric=val_accuracy").checkpoint.best.mode == "max"


def test_an_optimizer_target_gets_no_default_learning_rate(load):
    assert load("optimizer: lion.py:Lion").optimizer.options() == {}


def test_choices_may_be_spelled_in_any_case_and_with_either_dash(load):
    config = load("precision: {mode: FP16}\ndistributed: {policy: el_che}\nloss: Cross-Entropy")
    assert (config.precision.mode, config.distributed.policy, config.loss) == (
        "fp16",
        "el-che",
        "cross_entropy",
    )


@pytest.mark.parametrize(
    ("written", "steps", "seconds"),
    [
        (25, 25, None),
        (1e3, 1000, None),
        ("25 steps", 25, None),
        ("epoch", 40, None),
        ("5epochs", 200, None),
        ("0.5 epochs", 20, None),
        ("10%", 100, None),
        (0.07, 70, None),
        (1e-6, 1, None),
        ("90s", None, 90),
        ("3h50min", None, 13800),
        ("1.5 h", None, 5400),
        ("20ms", None, 0.02),
    ],
)
def test_intervals(written, steps, seconds):
    interval = Interval.model_validate(written)
    assert (interval.steps(40, 1000), interval.seconds) == (steps, seconds)
    assert Interval.model_validate(interval.model_dump()) == interval


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {eval_every: 2.5}", "train.eval_every: expected a number of steps"),
        ("train: {eval_every: 0}", "train.eval_every: expected a number of steps"),
        ("train: {eval_every: 120%}", "more than the whole run"),
        ("train: {max_time: 12:30}", "train.max_time: expected a time such as"),
        ("train: {epochs: true}", "train.epochs: expected a number, got true"),
        ("train: {batch_size: 0}", "train.batch_size: expected auto or a whole number from 1, got 0"),
        ("train: {micro_batch_size: lots}", "expected auto or a whole number from 1, got 'lots'"),
        ("train: {epochs: 2, steps: 5}", "train.steps: cannot be given with train.epochs"),
        ("train: {micro_batch_size: 2, min_micro_batch_size: 4}", "is above train.micro_batch_size"),
        ("optimizer: {lr: .nan}", "optimizer.lr: expected a finite number"),
        ("optimizer: {momentum: 0.9}", "optimizer.momentum: is not an argument of adamw"),
        ("optimizer: {name: sgd, groups: [{eps: 1}]}", "optimizer.groups.0.eps: is not an argument of sgd"),
        ("optimizer: {name: sgd, nesterov: true}", "needs momentum"),
        ("optimizer: {args: {a: 1}}", "is for optimizer.target"),
        ("optimizer: {target: a.py:b, eps: 1}", "put it under optimizer.args"),
        ("schedule: torch.optim.lr_scheduler:StepLR", "a function of (step, total_steps)"),
        ("schedule: {warmup: 10min}", "cannot be a time"),
        ("schedule: {min_lr_ratio: 0.1}", "does nothing unless"),
        ("model: {name: cnn, lora: {rank: 4}}", "model.lora: does nothing for a built-in model"),
        ("model: {name: cnn, target: a.py:b}", "cannot be given with model.target"),
        ("model: {hf: some/model}", "optimizer.lr: is required with model.hf"),
        ("model: net.py", "expected file.py:name"),
        ("data: {val: a.py:b, val_fraction: 0.1}", "does nothing beside data.val"),
        ("loss: mse\nstep: a.py:b", "step: cannot be given with loss"),
        ("loss: crossentropy", 'did you mean "cross_entropy"?'),
        ("precision: fp16", "precision: expected a mapping with keys such as mode"),
        ("precision: {mode: fp61}", "expected one of auto, fp32, bf16, fp16, got 'fp61'"),
        ("precision: {scaler: {max_scale: 1024}}", "65536 is not between min_scale (1) and max_scale (1024)"),
        ("precision: {scaler: {backoff_factor: 1}}", "expected less than 1"),
        ("distributed: {workers: []}", "expected auto, a count from 1 or a list"),
        ("distributed: {workers: [{device: cpu, slowdown: 0.5}]}", "distributed.workers.0.slowdown"),
    ],
)
def test_a_bad_value_or_combination_is_refused(refusal, text, message):
    found = refusal(text)
    assert found.startswith("train.yaml")
    assert message in found


def test_every_problem_is_reported_at_once_with_its_line_and_the_nearest_key(refusal):
    text = """\
seed: 1
seed: 2
precision:
  scaler:
    grwoth_factor: 2
distributed:
  workers:
    - device: cpu
    - device: cpu
      thread: 2
data:
  val: {path: a.txt, fromat: text}
learning_rate: 0.1
"""
    assert sorted(line.strip() for line in refusal(text, "train.epoch=2", "oops").splitlines()) == [
        'override "oops": expected KEY=VALUE, such as optimizer.lr=1e-3',
        'override "train.epoch=2": unknown key "epoch" in train; did you mean "epochs"?',
        "the config has 7 problems",
        'train.yaml:10: unknown key "thread" in distributed.workers.1; did you mean "threads"?',
        'train.yaml:12: unknown key "fromat" in data.val; did you mean "format"?',
        'train.yaml:13: unknown key "learning_rate"; did you mean "optimizer.lr"?',
        'train.yaml:2: duplicate key "seed", first given at train.yaml:1',
        'train.yaml:5: unknown key "grwoth_factor" in precision.scaler; did you mean "growth_factor"?',
    ]
