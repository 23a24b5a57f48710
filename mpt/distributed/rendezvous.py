"""Joining the other workers."""

from datetime import timedelta

import torch.distributed as dist

from mpt.worker.context import WorkerContext

# The launcher's watchdog decides what a hang is. It can tell one from a download or a debugger; gloo cannot.
COLLECTIVE_TIMEOUT = timedelta(days=7)


def join(context: WorkerContext) -> None:
    """Make the default process group, on gloo. A lone worker has none."""
    if context.world_size == 1:
        return
    # On one host a file stands in for torch's TCP store, which would listen on every interface.
    one_host = context.world_size == len(context.job.workers)
    store = dist.FileStore(str(context.job.scratch / "store"), context.world_size) if one_host else None
    if store is not None:
        store.set_timeout(COLLECTIVE_TIMEOUT)
    dist.init_process_group(
        "gloo", store=store, rank=context.rank, world_size=context.world_size, timeout=COLLECTIVE_TIMEOUT
    )
