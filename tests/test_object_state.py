import io
import logging
import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

from mpt.object_state import ObjectState, mark_written, restored
from tests.support import parts

CALLS = 0


@dataclass
class Helper:
    seen: list = field(default_factory=list)


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Holder(nn.Module):
    instances = 0

    def __init__(self):
        super().__init__()
        self.inner, self.count, self.table = nn.Linear(2, 2), 0, {"a": [1]}
        self.helper, self.slotted, self.queue, self.names = Helper(), Slotted(), deque([1], 2), {"x"}
        self.tensor, self.array, self.file = torch.zeros(2), np.zeros(2), io.BytesIO(b"abcdef")
        self.generators = [torch.Generator(), random.Random(0), np.random.default_rng(0)]
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.register_buffer("lazy", None)

    def forward(self, inputs):
        global CALLS
        CALLS += 1
        return self.inner(inputs)


def described(model):
    """By other means than the code under test."""
    inner, (of_torch, of_python, of_numpy) = model.inner, model.generators
    plain = {k: v for k, v in sorted(vars(model).items()) if k != "generators"}
    hooks = inner._forward_hooks, dict(inner.weight._backward_hooks or {})
    streams = of_torch.get_state().tolist(), of_python.getstate(), of_numpy.bit_generator.state
    rest = inner.training, list(model.parameters()), vars(inner.weight), model.file.tell()
    return repr((plain, hooks, streams, rest, Holder.instances, CALLS))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "count", 1),
        lambda m: setattr(m, "new", 1),
        lambda m: delattr(m, "count"),
        lambda m: m.table["a"].append(2),
        lambda m: m.helper.seen.append(1),
        lambda m: setattr(m.slotted, "count", 1),
        lambda m: m.queue.extend([2, 3]),
        lambda m: m.names.add("y"),
        lambda m: m.tensor.add_(1),
        lambda m: m.tensor.add_(m.inner.bias),
        lambda m: m.array.fill(1),
        lambda m: m.file.read(2),
        lambda m: torch.rand(1, generator=m.generators[0]),
        lambda m: m.generators[1].random(),
        lambda m: m.generators[2].random(),
        lambda m: setattr(m, "cache", torch.ones(5)),
        lambda m: m.cache.resize_(5).fill_(1),
        lambda m: setattr(m, "lazy", torch.ones(1)),
        lambda m: m.register_buffer("late", torch.ones(1)),
        lambda m: setattr(m, "late", nn.Linear(1, 1)),
        lambda m: m.inner.eval(),
        lambda m: m.inner.requires_grad_(False),
        lambda m: m.inner.register_forward_hook(print),
        lambda m: m.inner.weight.register_hook(print),
        lambda m: setattr(m.inner.weight, "tag", 1),
        lambda m: setattr(m.inner.weight, "data", m.inner.weight.data * 2),
        lambda m: setattr(Holder, "instances", 1),
        lambda m: m(torch.ones(2)),
    ],
)
def test_every_kind_of_state_is_put_back(change):
    model = Holder()
    before = described(model)
    with restored({"model": model}):
        change(model)
        assert described(model) != before
    assert described(model) == before


def test_a_closure_is_put_back_but_not_the_model_that_it_holds():
    model, calls = Holder(), 0

    def step():
        nonlocal calls
        calls += 1
        model.count += 1

    with restored({"step": step}, apart_from=model):
        step()
    assert (calls, model.count) == (0, 1)


def test_only_a_weight_that_is_known_to_be_written_is_copied():
    model = nn.Linear(2, 2)
    model.view = model.weight.data[0]
    mark_written(model.bias)
    copies = [name for name, value in ObjectState({"m": model}).values.items() if torch.is_tensor(value)]
    assert copies == ["m.bias"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*jit")
def test_a_scripted_modules_buffers_are_put_back():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    with restored({"model": model}):
        model(torch.arange(6.0).view(3, 2))
    torch.testing.assert_close(model.state_dict(), nn.Sequential(nn.BatchNorm1d(2)).state_dict())


def test_a_variable_of_another_of_the_users_files_is_put_back():
    def step():
        parts.PASSES += 1

    before = parts.PASSES
    with restored({"step": step}):
        step()
    assert before == parts.PASSES


def test_other_libraries_objects_are_left_alone():
    model = nn.Linear(2, 2)
    model.logger = logging.getLogger("object-state-test")
    with restored({"model": model}):
        model.logger.setLevel(5)
    assert model.logger.level == 5
