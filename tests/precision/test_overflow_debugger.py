import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpt.config import PrecisionConfig
from mpt.precision.mode import Precision
from mpt.precision.modules import checkpoint_modules
from mpt.precision.overflow_debugger import OverflowDebugger
from tests.support import faults, toys


class CountedPass:
    def __init__(self, model, poisoned=()):
        self.model, self.batch, self.indices, self.runs = model, toys.points(16, 0, poisoned)[:], range(16), 0

    def forward(self):
        self.runs += 1
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        return F.cross_entropy(self.model(self.batch[0]), self.batch[1])


def doctor_of(model, name="fp16"):
    return OverflowDebugger(model, Precision(name, "cpu"), PrecisionConfig(), rank=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.mark.parametrize("finite", [True, False])
def test_a_replay_changes_no_state(finite):
    model = faults.around(norm=torch.nn.BatchNorm1d(8), **({} if finite else {"loud": faults.Loud(8, 8)}))
    model.head.half()
    model.stem.weight.grad = gradient = torch.ones(8, 8)
    replay, before = CountedPass(model), copy.deepcopy(model.state_dict())
    streams = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    [event] = doctor_of(model).after_step(0, 1024.0, finite, [replay])
    assert getattr(event, "code", None) == (None if finite else "forward-overflow")
    assert streams == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.stem.weight.grad is gradient and gradient.eq(1).all() and model.head.weight.grad is None
    assert not any(each._forward_hooks or "forward" in vars(each) for each in model.modules())


@pytest.mark.parametrize(("name", "most"), [("fp16", 10), ("bf16", 0)])
def test_clean_steps_are_rarely_replayed(name, most):
    replay = CountedPass(faults.healthy())
    doctor = doctor_of(replay.model, name)
    for step in range(5000):
        doctor.after_step(step, 1024.0, True, [replay])
    assert replay.runs == most


def test_frequent_overflows_are_rarely_replayed_and_a_fatal_fault_is_still_explained():
    replay = CountedPass(faults.around(up=faults.Times(), norm=torch.nn.LayerNorm(8)))
    doctor = doctor_of(replay.model)
    events = [
        each for step in range(5000) for each in doctor.after_step(step, 1024.0, step % 2 == 1, [replay])
    ]
    assert replay.runs < 100
    assert not any(hasattr(each, "code") for each in events)
    replay.model.up.ahead = 1e6
    [note] = [each for step in range(5000, 5050) for each in doctor.after_step(step, 1.0, False, [replay])]
    assert '"up"' in note.message


def test_the_module_is_named_under_gradient_checkpointing():
    replay = CountedPass(faults.backward_overflow())
    checkpoint_modules(replay.model, ["*"])
    [note] = doctor_of(replay.model).after_step(0, 1.0, False, [replay])
    assert (note.code, '"steep"' in note.message) == ("backward-overflow", True)


def test_weights_that_are_not_finite_are_named():
    replay = CountedPass(faults.healthy())
    replay.model.head.bias.data[0] = torch.nan
    [note] = doctor_of(replay.model).after_step(0, 1.0, False, [replay])
    assert (note.code, "head.bias" in note.message) == ("bad-weights", True)


def test_a_replay_that_fails_does_not_end_the_run():
    replay = CountedPass(faults.healthy())
    replay.batch = None
    [note] = doctor_of(replay.model).after_step(0, 1.0, True, [replay])
    assert (note.code, note.severity) == ("replay-failed", "info")
