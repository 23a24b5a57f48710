import math

import pytest
import torch

from mpt.precision.gradients import (
    clip_by_global_norm,
    clip_by_value,
    global_norm,
    has_non_finite,
    tensor_norm,
)


def test_norms_sum_in_fp32():
    assert tensor_norm(torch.tensor([3.0, 4.0])) == 5
    assert global_norm([torch.tensor([60000.0]).half()] * 4 + [None, torch.empty(0)]) == 120000
    assert global_norm([]) == 0


def test_clipping_by_norm_reports_the_norm_before():
    gradients = [torch.tensor([3.0]), torch.tensor([4.0])]
    assert clip_by_global_norm(iter(gradients), 2.5) == 5
    assert clip_by_global_norm(gradients, 10) == 2.5
    assert gradients == [1.5, 2]


def test_sparse_gradients_count_by_their_sums():
    gradient = torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2.0, -4.0], (3,), check_invariants=True)
    assert tensor_norm(gradient) == 5
    clip_by_value(gradient, 2.5)
    assert gradient.to_dense().tolist() == [2.5, -2.5, 0]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_one_bad_value_is_found(value, dtype):
    values = torch.full((100,), torch.finfo(dtype).max, dtype=dtype)
    assert not has_non_finite([torch.ones(2), values])
    values[37] = value
    assert has_non_finite([torch.ones(2), values])


@pytest.mark.parametrize("clip", [clip_by_value, clip_by_global_norm])
def test_a_limit_must_be_positive(clip):
    with pytest.raises(ValueError, match="above 0"):
        clip(torch.ones(2), -1)
