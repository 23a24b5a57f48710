"""Functions that the pool runs on each of its ranks."""

import gc
import resource
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mpt.distributed.collective_reducer import CollectiveReducer, cut_buckets
from mpt.distributed.reducer import BufferSizes
from mpt.distributed.shared_memory import open_shared_memory
from mpt.distributed.step_stats import StepStats
from mpt.errors import PeerLost
from tests.support import oracle, pool, toys


def stock_ddp(group):
    model = oracle.seeded(toys.mlp)
    wrapped, data = DistributedDataParallel(model, process_group=group.handle), toys.points(48)
    optimizer = oracle.sgd(model.parameters())
    for batch in oracle.in_order(48):
        optimizer.zero_grad()
        oracle.loss_of(wrapped, data, batch[group.rank :: group.size]).backward()
        optimizer.step()
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def bucketed_sum(group, arrivals):
    """Three parameters, a bucket each. Returns how many sums began early, any need to retry, and the sums."""
    buckets = cut_buckets([0, 4, 8, 12], [0, 1, 2], elements=4)
    reducer = CollectiveReducer(group, BufferSizes(12, 0, 1), torch.device("cpu"), buckets=buckets)
    reducer.payload.copy_(torch.arange(12) * (group.rank + 1))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as early:
        for index in arrivals[group.rank]:
            reducer.mark_ready(index)
    needs_retry, stats = reducer.needs_retry, StepStats(1)
    stats.add(0, 10 + group.rank)
    reduced = reducer.reduce(stats, with_norm=True)
    return early.call_count, needs_retry, reducer.payload.tolist(), reduced.table.tolist(), reduced.squares


def train_with_small_files(group, job, most_bytes):
    """Shared memory is a file too, so this limit stands for a small /dev/shm."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        return pool.train_on_rank(group, job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def opens_shared_memory(group, size):
    opened = open_shared_memory(group, size)
    if opened:
        opened.close()
    return opened is not None


def notices_a_lost_peer(group):
    opened = open_shared_memory(group, 4096)
    opened.barrier()
    try:
        if group.rank == 0:
            opened.barrier()
    except PeerLost:
        return True
    finally:
        opened.close()
    return False


def collectives_in(group, job):
    """Trains, and counts the all-reduces."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        pool.train_on_rank(group, job)
    return all_reduce.call_count


_WEIGHTS = []


def tracked_mlp():
    model = toys.mlp()
    _WEIGHTS.extend(map(weakref.ref, model.parameters()))
    return model


def weights_built_and_left(group, job):
    _WEIGHTS.clear()
    pool.train_on_rank(group, job)
    gc.collect()
    return len(_WEIGHTS), sum(weight() is not None for weight in _WEIGHTS)
