from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mpt.data.datasets.collate import PadTokens
from mpt.data.datasets.map_style import DatasetSource
from mpt.devices.errors import OutOfMemory
from mpt.engine.micro_batch import ForwardContext
from mpt.engine.micro_batching import MicroBatchLoader
from mpt.engine.rounds import LocalBatch
from mpt.engine.token_budget import PassSizeSearch, TokenBudget

LENGTHS = [30, 4, 9, 28, 5, 12, 7, 3]


def source():
    """Each sample's tokens are its index."""
    return DatasetSource(
        [{"input_ids": [index] * n} for index, n in enumerate(LENGTHS)], PadTokens(0, False), 0
    )


@pytest.mark.parametrize("joined", [True, False])
def test_running_out_of_memory_shrinks_passes_until_one_sample_is_left(joined):
    data, error = source(), RuntimeError("out of memory")
    objective = SimpleNamespace(count=lambda batch, samples: samples)
    context = ForwardContext(None, objective, data, torch.device("cpu"), 0, 0)
    loader, sizes = MicroBatchLoader(context, 5, 1, 0, TokenBudget(data, 64, joined)), []
    with pytest.raises(OutOfMemory, match="smallest pass"):
        while True:
            batch = LocalBatch(0, 0, np.arange(8), 8)
            loader.prefetch(batch)
            fullest = max(batch.prefetched, key=len)
            sizes.append(len(fullest))
            assert loader.shrink(fullest, error).code == "out-of-memory"
            passes = loader.cut([batch], lambda own: own)
            loaded = [loader.load(each)["input_ids"][:, 0].tolist() for each in passes]
            assert loaded == [each.indices.tolist() for each in passes]
            assert sorted(index for own in loaded for index in own) == list(range(8))
    assert sizes[0] <= 5 and sizes[-1] == 1


def test_validation_batches_keep_to_the_tokens():
    shapes = [batch["input_ids"].shape for batch, _ in source().one_pass(4, 0, 1, most_tokens=29)]
    assert shapes == [(1, 30), (2, 9), (1, 28), (2, 12), (2, 7)]


@pytest.mark.parametrize(
    ("rates", "step_tokens", "most", "tried"),
    [
        ({1024: 100, 2048: 130, 4096: 138}, 9000, None, [1024, 2048, 4096, 4096]),
        ({1024: 100, 2048: 130, 4096: 131}, 9000, None, [1024, 2048, 4096, 2048]),
        ({1024: 100, 2048: 200}, 1500, None, [1024, 2048, 2048, 2048]),
        ({1024: 100, 1500: 200}, 9000, 1500, [1024, 1500, 1500, 1500]),
        ({1024: 100}, 900, None, [1024] * 4),
    ],
    ids=["gains fade", "no gain", "whole share", "memory", "small steps"],
)
def test_the_pass_size_doubles_while_that_pays(tmp_path, rates, step_tokens, most, tried):
    search, sizes = PassSizeSearch(str(tmp_path), most), [1024]
    for step in range(7):
        slowdown = 1 + step % 2  # every other step is slowed by other load
        size = sizes[-1]
        sizes.append(size if search.is_done else search.next_size(size, step_tokens, slowdown / rates[size]))
    assert sizes[::2] == tried
    assert PassSizeSearch.remembered(str(tmp_path)) == (tried[-1] if step_tokens > 1024 else None)
