"""Functions that the pool runs on each of its ranks."""

import gc

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mpt.distributed import arena
from mpt.distributed.collective import CollectiveLink, cut_buckets
from mpt.distributed.link import Cargo
from mpt.distributed.post import Post
from mpt.errors import PeerLost
from mpt.precision.master import MasterWeights
from mpt.training import wiring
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
    """Three parameters, a bucket each. Returns how many sums began early, the sum, and if it was spoiled."""
    buckets = cut_buckets([0, 4, 8, 12], [0, 1, 2], elements=4)
    link = CollectiveLink(group, Cargo(12, 0, 1), torch.device("cpu"), buckets=buckets)
    link.payload.copy_(torch.arange(12) * (group.rank + 1))
    for index in arrivals[group.rank]:
        link.arrived(index)
    early, spoiled, post = len(link._started), link.spoiled(), Post(1)
    post.add(0, 10 + group.rank)
    summed = link.sum(post, [link.payload])
    return early, spoiled, link.payload.tolist(), summed.table.tolist(), summed.squares


def use_buckets(group, enabled):
    """Have CPU workers on gloo send small buckets during the backward pass, as GPUs do with large ones."""
    if not enabled:
        wiring.Wiring._collective = wiring.Wiring._plain_collective
        return

    def collective(self, cargo, layout):
        buckets = cut_buckets(layout.offsets, wiring._positions(self._materials.built.module, layout), 1)
        return CollectiveLink(self._group, cargo, self._materials.device, buckets=buckets)

    wiring.Wiring._plain_collective, wiring.Wiring._collective = wiring.Wiring._collective, collective


def use_shared_folder(group, folder):
    arena.SHARED_FOLDER = folder


def opens_arena(group, size):
    opened = arena.open_arena(group, size)
    if opened:
        opened.close()
    return opened is not None


def notices_a_lost_peer(group):
    opened = arena.open_arena(group, 4096)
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
    calls, real = [], dist.all_reduce
    dist.all_reduce = lambda *args, **kwargs: (calls.append(1), real(*args, **kwargs))[1]
    try:
        pool._train(group, job, None)
    finally:
        dist.all_reduce = real
    return len(calls)


def models_left_after(group, job):
    before = _models()
    pool._train(group, job, None)
    return _models() - before


def _models():
    gc.collect()
    return sum(type(each) is MasterWeights for each in gc.get_objects())
