import dataclasses

import numpy as np
import pytest
import torch

from mpt.devices.errors import InvalidValue
from mpt.parity.block import reference
from mpt.parity.cases import fixed_case, random_case
from mpt.parity.checks import Checker, Results
from mpt.parity.torch_backend import run_block


def test_the_fixed_case_holds_the_published_values():
    block = fixed_case()
    assert block.input.ravel().tolist() == [(13 * i % 71 - 35) / 19 for i in range(16)]
    assert block.weight.ravel().tolist() == [(17 * i % 53 - 26) / 31 for i in range(108)]
    assert np.allclose([block.bias, block.gamma, block.beta], [[-0.05, 0.02], [0.92, 1.02], [-0.03, 0]])
    assert reference(block).output.size == 128


@pytest.mark.parametrize("block", [fixed_case(), *map(random_case, range(6))], ids=lambda block: block.name)
def test_the_reference_agrees_with_torch_in_float64(block):
    expected = run_block(block, torch.device("cpu"), torch.float64)
    np.testing.assert_allclose(reference(block).output, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "change",
    [
        {"groups": 3},
        {"padding": (0, 0, 0)},
        {"stride": (1, 0, 1)},
        {"bias": np.zeros(3)},
        {"input": np.ones(2)},
    ],
)
def test_an_impossible_block_is_an_invalid_value(change):
    with pytest.raises(InvalidValue):
        dataclasses.replace(fixed_case(), **change)


@pytest.mark.parametrize("glitch", [[0, 0.5], [0, np.nan], [np.inf, 0], [0]])
def test_one_bad_run_among_good_ones_fails(glitch):
    runs = iter([np.zeros(2), np.array(glitch), np.zeros(2)])
    check = Checker("torch", "cpu", "flaky", "fp32", repeats=3).check("op", runs.__next__, np.zeros(2), 0.1)
    assert not check.passed
    assert check.max_abs_err == 0.5 or (check.max_abs_err is None and check.error)


def test_running_nothing_is_not_a_pass():
    assert not Results(skipped=["everything"]).passed
