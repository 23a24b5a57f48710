import copy
import json
import math
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mpt.precision.overflows import OverflowCounter
from mpt.precision.scaler import LossScaler


def weight_and_optimizer(*values):
    weight = nn.Parameter(torch.tensor(values))
    return weight, torch.optim.SGD([weight], lr=1.0)


def scales(scaler, overflows):
    seen = []
    for overflow in overflows:
        scaler.record(overflow)
        seen.append(scaler.loss_scale)
    return seen


def test_a_loss_is_scaled_and_its_gradients_unscaled():
    scaler = LossScaler(initial_scale=1024)
    assert scaler.scale(torch.tensor(0.5)) == 512
    weight, optimizer = weight_and_optimizer(0.0, 0.0)
    weight.grad = torch.tensor([1024.0, 2048.0])
    scaler.unscale_(optimizer)
    assert weight.grad.tolist() == [1, 2]


def test_half_losses_and_lists_of_losses_scale_without_overflow():
    assert LossScaler().scale([torch.tensor(2.0).half(), torch.tensor(1.0)]) == [131072, 65536]


def test_the_dynamic_rule():
    assert scales(LossScaler(initial_scale=1024, growth_interval=2), [False] * 2) == [1024, 2048]
    assert scales(LossScaler(initial_scale=1024), [True]) == [512]
    assert scales(LossScaler(), [True] * 5) == [32768, 16384, 8192, 4096, 1024]


def test_the_scale_stops_at_its_bounds_and_only_real_moves_count():
    scaler = LossScaler(initial_scale=4, min_scale=2, max_scale=8, growth_interval=1)
    assert scales(scaler, [False] * 3 + [True] * 4) == [8, 8, 8, 4, 2, 2, 2]
    assert asdict(scaler.statistics) == {
        "loss_scale": 2,
        "total_steps": 7,
        "overflow_steps": 4,
        "steps_since_increase": 0,
        "num_scale_increases": 1,
        "num_scale_decreases": 2,
        "consecutive_overflows": 4,
    }
    scaler.reset()
    assert list(asdict(scaler.statistics).values()) == [4, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("strategy", "after"), [("fixed", 1024), ("dynamic", 512), ("auto", 512)])
def test_an_overflow_skips_the_step(strategy, after):
    scaler = LossScaler(strategy=strategy, initial_scale=1024)
    weight, optimizer = weight_and_optimizer(1.0)
    result = scaler.minimize(weight.sum() * math.inf, optimizer, clip_value=1)
    assert (result.overflow_detected, result.step_skipped, result.loss_scale) == (True, True, 1024)
    assert (weight.item(), scaler.loss_scale) == (1, after)


@pytest.mark.parametrize(
    ("clip", "moved"), [({"max_grad_norm": 2.5}, [1.5, 2]), ({"clip_value": 3.5}, [3, 3.5])]
)
def test_a_whole_step_clips_unscaled_gradients(clip, moved):
    weight, optimizer = weight_and_optimizer(0.0, 0.0)
    loss = weight @ torch.tensor([3.0, 4.0]) + 0.5
    result = LossScaler(initial_scale=1024).minimize(loss, optimizer, **clip)
    assert list(asdict(result).values()) == [512, 0.5, False, False, 1024, 5]
    assert (-weight).tolist() == moved


@pytest.mark.parametrize(
    "settings",
    [
        {"initial_scale": 0, "min_scale": 0},
        {"initial_scale": 2**25},
        {"initial_scale": math.nan},
        {"growth_factor": 1},
        {"backoff_factor": 1},
        {"growth_interval": 0},
        {"max_consecutive_overflows": 0},
        {"strategy": "static"},
    ],
)
def test_invalid_settings_are_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LossScaler(**settings)


def test_calls_out_of_order_are_refused():
    scaler = LossScaler()
    weight, optimizer = weight_and_optimizer(1.0)
    with pytest.raises(RuntimeError, match="needs a step"):
        scaler.update()
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already"):
            call(optimizer)


def test_a_disabled_scaler_is_a_plain_step():
    weight, optimizer = weight_and_optimizer(1.0)
    assert LossScaler(enabled=False).minimize(weight.sum() * 3, optimizer).loss_scale == 1
    assert weight.item() == -2


def test_only_the_optimizer_that_overflowed_is_skipped():
    scaler = LossScaler(initial_scale=8)
    (good, first), (bad, second) = weight_and_optimizer(1.0), weight_and_optimizer(1.0)
    scaler.scale(good.sum() + bad.sum() * math.nan).backward()
    scaler.step(first)
    scaler.step(second)
    scaler.update()
    assert (good.item(), bad.item(), scaler.get_scale()) == (0, 1, 4)


@given(
    st.sampled_from(["fixed", "dynamic", "auto"]),
    st.floats(1.01, 1e6),
    st.floats(1e-6, 0.99),
    st.integers(1, 4),
    st.lists(st.tuples(st.booleans(), st.floats(0, 1e9)), max_size=60),
)
def test_the_scale_stays_in_bounds_and_survives_a_save(strategy, growth, backoff, interval, steps):
    def make():
        factors = {"growth_factor": growth, "backoff_factor": backoff, "growth_interval": interval}
        return LossScaler(strategy=strategy, initial_scale=64, min_scale=0.5, max_scale=4096, **factors)

    scaler, resumed = make(), make()
    for overflow, peak in steps:
        scaler.record(overflow, peak)
        resumed.record(overflow, peak)
        saved, resumed = json.dumps(resumed.state_dict(), allow_nan=False), make()
        resumed.load_state_dict(json.loads(saved))
        assert 0.5 <= scaler.loss_scale <= 4096
        assert resumed.statistics == scaler.statistics


@settings(max_examples=40)
@given(st.integers(1, 4), st.text("x..", max_size=24).filter(lambda steps: "xxxxx" not in steps))
def test_it_stands_in_for_torchs_scaler(interval, steps):
    def train(scaler):
        weight, optimizer = weight_and_optimizer(1.0, 2.0)
        history = []
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(weight.square().sum() * (math.inf if step == "x" else 0.1)).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            history.append((scaler.get_scale(), weight.tolist()))
        return history

    ours = LossScaler(growth_interval=interval, min_scale=1e-9, max_scale=1e15)
    assert train(ours) == train(torch.amp.GradScaler("cpu", growth_interval=interval))


def test_state_goes_to_and_from_torchs_scaler():
    ours, theirs = LossScaler(initial_scale=256, growth_interval=7), torch.amp.GradScaler("cpu")
    scales(ours, [True, False, False])
    theirs.load_state_dict(ours.state_dict())
    assert (theirs.get_scale(), theirs.get_growth_interval()) == (128, 7)
    back, kept = LossScaler(), LossScaler(growth_interval=3)
    back.load_state_dict(theirs.state_dict())
    assert scales(back, [False] * 5) == [128] * 4 + [256]
    kept.load_state_dict(theirs.state_dict(), keep_settings=True)
    assert scales(kept, [False]) == [256]


@pytest.mark.parametrize("hidden", [1, 30], ids=["weights overflow first", "activations overflow first"])
def test_auto_skips_far_less_than_dynamic_and_keeps_the_scale_high(hidden):
    peaks = torch.randn(2000, generator=torch.Generator().manual_seed(0)).mul(0.3).exp().tolist()
    skips = {}
    for strategy in ("dynamic", "auto"):
        scaler = LossScaler(strategy=strategy, initial_scale=64, growth_interval=10)
        for peak in peaks:
            scaler.record(peak * hidden * scaler.loss_scale > 65504, peak * scaler.loss_scale)
        skips[strategy] = scaler.statistics.overflow_steps
        assert scaler.loss_scale * hidden >= 2048
    assert skips["auto"] * 4 <= skips["dynamic"]


def test_auto_backs_off_before_an_overflow():
    scaler = LossScaler(strategy="auto", initial_scale=1024)
    untouched = copy.deepcopy(scaler)
    scaler.record(False, peak=40000)
    untouched.record(False, peak=4000)
    assert (scaler.loss_scale, untouched.loss_scale, scaler.statistics.overflow_steps) == (512, 1024, 0)


def test_frequent_overflows_warn_but_a_settling_scale_does_not():
    counter = OverflowCounter()
    for epoch in ("xxxxx" + "." * 15, "...x" * 5, "." * 19 + "x"):
        for step in epoch:
            counter.record(step == "x")
        counter.end_epoch()
    assert [each.overflows for each in counter.epochs] == [5, 5, 1]
    assert [each.warning for each in counter.epochs] == [
        None,
        "5 of this epoch's 20 steps (25%) overflowed and were skipped.",
        None,
    ]
