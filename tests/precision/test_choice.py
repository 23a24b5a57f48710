import uuid

import pytest
import torch
from torch import nn

from mpt.config import PrecisionConfig
from mpt.devices.cpu import Cpu
from mpt.errors import InputError
from mpt.precision.choice import Choice, choose_precision, precision_notes
from mpt.precision.layout import measure_channels_last, to_channels_last
from mpt.precision.probe import Probe

CPU = torch.device("cpu")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def job(function=torch.tanh):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), Apply(function), nn.Dropout(0.5), nn.Linear(16, 4))

    def forward():
        torch.manual_seed(1)
        return model(torch.randn(32, 16)).float().square().mean()

    return model, forward


def drowned(values):
    """bf16 keeps too few digits to get the values back; fp16 keeps enough."""
    return (values + 128 - 128).square()


def failing_in(dtype, error):
    def function(values):
        if values.dtype == dtype:
            raise error
        return values

    return function


def probe_of(model, forward, key=None):
    return Probe(model, forward, CPU, PrecisionConfig(), key or uuid.uuid4())


@pytest.fixture
def choose(monkeypatch):
    """Choose on described hardware: which types it has, and how long a pass takes in each."""

    def choose(model, forward, seconds, native=("bf16", "fp16"), key=None, **options):
        monkeypatch.setattr(Cpu, "native_halves", lambda _: frozenset(native))
        monkeypatch.setattr(Probe, "time", lambda _, name: seconds[name])
        return choose_precision(probe_of(model, forward, key), **options)

    return choose


@pytest.mark.parametrize(
    ("bf16", "fp16", "chosen"),
    [(2.0, 9.0, "fp32"), (0.95, 0.95, "fp32"), (0.5, 0.48, "bf16"), (0.8, 0.5, "fp16")],
)
def test_a_half_precision_must_win_clearly(choose, bf16, fp16, chosen):
    found = choose(*job(), {"fp32": 1.0, "bf16": bf16, "fp16": fp16})
    assert (found.name, found.rejected) == (chosen, {})


def test_without_half_hardware_auto_runs_nothing(choose):
    assert choose(nn.Linear(1, 1), pytest.fail, {}, native=()).name == "fp32"


@pytest.mark.parametrize(("fp32_would_do", "fix"), [(True, "precision.mode=fp32"), (False, None)])
def test_an_emulated_precision_is_obeyed_and_said_to_be_slow(monkeypatch, fp32_would_do, fix):
    monkeypatch.setattr(Cpu, "native_halves", lambda _: frozenset())
    probe = probe_of(nn.Linear(1, 1), pytest.fail)
    [note] = precision_notes(probe, Choice("fp16", "as configured"), "precision.mode", fp32_would_do)
    assert (note.fix, "emulated" in note.message) == (fix, True)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (drowned, "disagree with fp32's"),
        (failing_in(torch.bfloat16, torch.OutOfMemoryError()), "out of memory"),
        (failing_in(torch.bfloat16, NotImplementedError("no such kernel")), "no such kernel"),
    ],
)
def test_the_fastest_is_passed_over_with_the_reason(choose, function, why):
    found = choose(*job(function), {"fp32": 1.0, "bf16": 0.3, "fp16": 0.6})
    assert found.name == "fp16" and why in found.rejected["bf16"]


def test_a_gradient_that_turns_at_any_nudge_of_the_weights_is_not_held_against_bf16(choose):
    torch.manual_seed(0)
    layers = (each for _ in range(24) for each in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()))
    model, inputs, labels = (
        nn.Sequential(*layers, nn.Linear(64, 4)),
        torch.randn(128, 64),
        torch.arange(128) % 4,
    )

    def forward():
        return nn.functional.cross_entropy(model(inputs), labels)

    before = [weight.clone() for weight in model.parameters()]
    assert probe_of(model, forward).compare(["fp32", "bf16"])[1].gradient_cosine < 0.9
    assert choose(model, forward, {"fp32": 1.0, "bf16": 0.5}, native=["bf16"]).name == "bf16"
    assert all(map(torch.equal, model.parameters(), before))


def test_half_is_taken_when_fp32_does_not_fit(choose):
    model, forward = job(failing_in(torch.float32, torch.OutOfMemoryError()))
    assert choose(model, forward, {"bf16": 1.0, "fp16": 1.0}).name == "bf16"


def overflowing(values):
    return values * 1e6 / 1e6


@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({"fitting": ["bf16", "fp16"]}, "bf16"),
        ({"fitting": ["bf16", "fp16"], "stored": "fp16"}, "bf16"),
        ({"compares": False}, "fp32"),
    ],
)
def test_an_fp16_that_overflows_is_never_taken(choose, options, chosen):
    found = choose(*job(overflowing), {}, native=["fp16"], **options)
    assert found.name == chosen and "not finite" in found.rejected["fp16"]


def test_a_device_with_no_precision_that_works_is_refused(choose):
    def function(values):
        return failing_in(torch.bfloat16, NotImplementedError("no such kernel"))(overflowing(values))

    with pytest.raises(InputError, match="not finite in fp16"):
        choose(*job(function), {}, native=["fp16"], fitting=["bf16", "fp16"])


def test_the_users_own_error_is_not_swallowed(choose):
    with pytest.raises(KeyError):
        choose(*job(failing_in(torch.float32, KeyError())), {})


def test_times_are_remembered_but_agreement_is_not(choose):
    assert choose(*job(), {"fp32": 1.0, "bf16": 0.5, "fp16": 2.0}, key="same").name == "bf16"
    assert choose(*job(), {}, key="same").name == "bf16"
    assert choose(*job(drowned), {}, key="same").name == "fp32"


def test_the_comparison_ranks_precisions_and_names_the_worst_module():
    fp32, bf16, fp16 = probe_of(*job(drowned)).compare()
    assert (fp32.loss_difference, fp32.gradient_cosine) == (0, pytest.approx(1))
    assert bf16.gradient_cosine < 0.98 < fp16.gradient_cosine < 1
    assert bf16.loss_difference > fp16.loss_difference
    assert bf16.worst_modules[0][0] == "0"
    assert 0 < fp16.memory_bytes < fp32.memory_bytes


def test_random_draws_and_half_weights_do_not_pass_for_disagreement():
    model, forward = job(lambda values: values + 5 * torch.randn_like(values))
    trials = probe_of(model.half(), forward).compare()
    assert [trial.gradient_cosine for trial in trials] == pytest.approx([1, 1, 1], abs=1e-3)
    assert (model[0].weight.dtype, model[0].weight.grad, model[2].p) == (torch.float16, None, 0.5)


@pytest.mark.parametrize(
    ("flatten", "safe"),
    [
        (lambda values: values.flatten(1), True),
        (lambda values: values.view(2, -1), False),
        (lambda values: values.as_strided((2, 36), (36, 1)), False),
    ],
)
def test_channels_last_is_measured_only_where_it_is_safe(flatten, safe):
    torch.manual_seed(0)
    model, images = (
        nn.Sequential(nn.Conv2d(1, 4, 3), Apply(flatten), nn.Linear(36, 1)),
        torch.randn(2, 1, 5, 5),
    )
    seconds = measure_channels_last(probe_of(model, lambda: model(images).sum()), "fp32")
    assert (seconds is not None) == safe
    assert model[0](images).is_contiguous()
    to_channels_last(model)
    assert model[0](images).is_contiguous(memory_format=torch.channels_last)


def test_channels_last_needs_a_convolution():
    assert measure_channels_last(probe_of(*job()), "fp32") is None
