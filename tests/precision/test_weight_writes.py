import pytest
import torch
from torch import nn

from mpt.precision.weight_writes import WeightWrites


def clamp_data(weight):
    weight.data.clamp_(-0.1, 0.1)


def assign_data(weight):
    weight.data = weight.data * 2


def write_a_row(weight):
    with torch.no_grad():
        weight[0] = 1


def write_through_out(weight):
    torch.mul(weight.data, 2, out=weight.data)


def write_a_list(weight):
    torch._foreach_mul_([weight.data], 2)


def renormalise(weight):
    nn.functional.embedding(torch.tensor([0, 1]), weight, max_norm=0.01)


@pytest.mark.parametrize(
    "write", [clamp_data, assign_data, write_a_row, write_through_out, write_a_list, renormalise]
)
def test_a_write_is_undone_however_it_is_made_and_however_often(write):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    before = model.weight.detach().clone()
    writes = WeightWrites(model)
    for _ in range(2):
        with writes.watching():
            write(model.weight)
    assert not torch.equal(model.weight, before)
    assert writes.undo()
    assert torch.equal(model.weight, before)


def test_weights_that_are_only_read_are_not_copied():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(inplace=True))
    with torch.profiler.profile(profile_memory=True) as profile:
        writes = WeightWrites(model)
        with writes.watching():
            model(torch.ones(1, 256))
        assert not writes.undo()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < model[0].weight.nbytes / 10
