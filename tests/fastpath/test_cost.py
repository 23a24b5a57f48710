from types import SimpleNamespace

import pytest

from mpt.fastpath.cost import sample_costs
from tests.support.tiny_lms import chat_batch


def test_a_samples_cost_counts_its_own_tokens_the_head_and_attention():
    batch = chat_batch((10, 30))  # five tokens in common, and 3 and 23 counted
    settings = SimpleNamespace(hidden_size=100, num_hidden_layers=2, vocab_size=4800)
    apart = sample_costs(batch, settings, shared_prefixes=False)
    assert apart == pytest.approx([10 + 3 * 2 + 10**2 / 300, 30 + 23 * 2 + 30**2 / 300])
    assert sample_costs(batch, settings, shared_prefixes=True) == pytest.approx(apart - 5)
    assert sample_costs(batch, SimpleNamespace(), shared_prefixes=False).tolist() == [10, 30]
