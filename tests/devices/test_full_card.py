"""Running out of memory on a pretend GPU that really fills up."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support import toys
from tests.support.oracle import assert_weights, job, plain_loop, seeded
from tests.support.pool import Finished, train_on_rank
from tests.support.pretend_cuda import PretendGpu

SAMPLE_BYTES = 2**20


class Bulky(nn.Module):
    """A pass holds two blocks of memory for each sample. With `in_cycle`, a failed one leaves a cycle."""

    def __init__(self, in_cycle):
        super().__init__()
        self.inner, self.in_cycle = toys.mlp(), in_cycle

    def forward(self, inputs):
        if not inputs.is_cuda:
            return self.inner(inputs)
        held = [inputs.new_zeros(len(inputs), SAMPLE_BYTES // 4)]
        if self.in_cycle:
            held.append(held)
        held[0].clone()
        held.clear()
        return self.inner(inputs)


def train_as_the_card_fills(group, given):
    """For `Pool.call`. After the first step, another program leaves room for seven samples in a pass."""
    with PretendGpu().installed() as gpu, mock.patch.object(torch.distributed, "destroy_process_group"):

        def fill():
            if gpu.free > 15 * SAMPLE_BYTES:
                gpu.workspace = gpu.free - 15 * SAMPLE_BYTES

        gc.disable()  # or a collection that came by chance would hide the fault
        try:
            return train_on_rank(group, given, None, fill), gpu.log
        finally:
            gc.enable()


@pytest.mark.parametrize("in_cycle", [False, True])
def test_the_halved_pass_gets_the_memory_of_the_one_that_failed(pool, tmp_path, in_cycle):
    model = {"target": f"{__name__}:Bulky", "args": {"in_cycle": in_cycle}}
    given = pool.job(job({"distributed": {"workers": ["cuda:0"]}}, model=model), tmp_path)
    [(outcome, log)] = pool.call(1, train_as_the_card_fills, given)
    assert log.count("out of memory") == 1
    assert "cache emptied" in log[log.index("out of memory") :]
    expected = seeded(Bulky, in_cycle=False)
    plain_loop(expected, toys.points())
    assert_weights(Finished(given.run_dir, outcome).weights(), expected)


def test_the_pretend_gpu_fills_up_and_empties():
    with PretendGpu(memory=4000).installed() as gpu:
        held = torch.ones(500, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            held + 1
        assert torch.cuda.mem_get_info() == (1000, 4000)
        del held
        gc.collect()
        assert (gpu.allocated, gpu.peak) == (0, 2000)
