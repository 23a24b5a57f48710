import pytest
from torch import zeros

from mpt.data.batches import count_samples


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ([zeros(3, 4), zeros(3)], 3),
        ([zeros(1, 4), zeros(1)], 1),
        ({"tokens": zeros(2, 9), "names": ["a", "b"]}, 2),
        (None, 0),
        pytest.param((zeros(8, 5), zeros(8)), 4, id="two-views"),
        pytest.param((zeros(3, 4), zeros(3, 4)), 4, id="time-first"),
        pytest.param({"tokens": zeros(1, 40), "positions": zeros(1, 40)}, 4, id="packed"),
        pytest.param([zeros(3, 8, 8)] * 4, 4, id="uncollated"),
    ],
)
def test_only_samples_that_were_left_out_lower_the_count(batch, count):
    assert count_samples(batch, 4) == count
