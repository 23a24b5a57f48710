import uuid

import pytest
import torch
from torch import nn

from mpt.config import PrecisionConfig
from mpt.precision import choice
from mpt.precision.compare import compare_precisions
from mpt.precision.layout import to_channels_last
from mpt.precision.mode import Precision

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


@pytest.fixture
def choose(monkeypatch):
    """Choose on described hardware: which types it has, and how long a pass takes in each."""

    def choose(model, forward, seconds, requested="auto", native=True, key=None):
        def time_pass(model, forward, precision):
            choice.pass_result(model, forward, precision)
            return seconds[precision.name]

        monkeypatch.setattr(choice, "is_native", lambda *_: native)
        monkeypatch.setattr(choice, "time_pass", time_pass)
        return choice.choose_precision(requested, model, forward, CPU, PrecisionConfig(), key or uuid.uuid4())

    return choose


@pytest.mark.parametrize(
    ("bf16", "fp16", "chosen"),
    [(2.0, 9.0, "fp32"), (0.95, 0.95, "fp32"), (0.5, 0.48, "bf16"), (0.8, 0.5, "fp16")],
)
def test_a_half_precision_must_win_clearly(choose, bf16, fp16, chosen):
    found = choose(*job(), {"fp32": 1.0, "bf16": bf16, "fp16": fp16})
    assert (found.precision.name, found.notes) == (chosen, [])


def test_without_half_hardware_auto_runs_nothing(choose):
    assert choose(nn.Linear(1, 1), pytest.fail, {}, native=False).precision.name == "fp32"


def test_a_slow_precision_is_obeyed_with_a_warning(choose):
    found = choose(*job(), {"fp32": 1.0, "fp16": 1.8}, requested="fp16", native=False)
    [note] = found.notes
    assert (found.precision.name, note.severity) == ("fp16", "warning")
    assert "1.8× as long" in note.message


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
    [note] = found.notes
    assert found.precision.name == "fp16"
    assert "bf16" in note.message and why in note.message


def test_half_is_taken_when_fp32_does_not_fit(choose):
    model, forward = job(failing_in(torch.float32, torch.OutOfMemoryError()))
    assert choose(model, forward, {"bf16": 1.0, "fp16": 1.0}).precision.name == "bf16"


def test_the_users_own_error_is_not_swallowed(choose):
    with pytest.raises(KeyError):
        choose(*job(failing_in(torch.float32, KeyError())), {})


def test_times_are_remembered_but_agreement_is_not(choose):
    assert choose(*job(), {"fp32": 1.0, "bf16": 0.5, "fp16": 2.0}, key="same").precision.name == "bf16"
    assert choose(*job(), {}, key="same").precision.name == "bf16"
    assert choose(*job(drowned), {}, key="same").precision.name == "fp32"


def test_the_comparison_ranks_precisions_and_names_the_worst_module():
    fp32, bf16, fp16 = compare_precisions(*job(drowned), CPU, PrecisionConfig())
    assert (fp32.loss_difference, fp32.gradient_cosine) == (0, pytest.approx(1))
    assert bf16.gradient_cosine < 0.98 < fp16.gradient_cosine < 1
    assert bf16.loss_difference > fp16.loss_difference
    assert bf16.worst_modules[0][0] == "0"
    assert 0 < fp16.memory_bytes < fp32.memory_bytes


def test_random_draws_and_half_weights_do_not_pass_for_disagreement():
    model, forward = job(lambda values: values + 5 * torch.randn_like(values))
    trials = compare_precisions(model.half(), forward, CPU, PrecisionConfig())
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
    seconds = choice.measure_channels_last(model, lambda: model(images).sum(), Precision("fp32", CPU), 2)
    assert (seconds is not None) == safe
    assert model[0](images).is_contiguous()
    to_channels_last(model)
    assert model[0](images).is_contiguous(memory_format=torch.channels_last)


def test_channels_last_needs_a_convolution():
    assert choice.measure_channels_last(*job(), Precision("fp32", CPU), 2) is None
