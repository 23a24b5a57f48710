"""The choice of torch.distributed backend, and of the ways in which to try NCCL. Pure functions."""

from collections.abc import Collection, Sequence

NO_PEER_TO_PEER = "NCCL_P2P_DISABLE"
NO_SHARED_MEMORY = "NCCL_SHM_DISABLE"
# NCCL takes about 10 MB of /dev/shm for each channel between two cards. Docker gives a container 64 MB.
ENOUGH_SHARED_MEMORY = 512 * 2**20


def why_not_nccl(identities: Sequence[str | None], builds: Sequence[str] = ()) -> str | None:
    """What rules NCCL out, given each rank's GPU uuid (None for a CPU worker) and torch version."""
    if not identities or None in identities:
        return "NCCL takes only GPU workers"
    if len(set(identities)) < len(identities):
        return "NCCL refuses two workers on one card"
    if len(set(builds)) > 1:
        return "NCCL needs the same build of torch on every worker"
    return None


def nccl_attempts(shared_memory_bytes: int, set_by_user: Collection[str]) -> list[tuple[str, ...]]:
    """The environment variables to set to 1 in each attempt, fastest transport first.

    A variable that the user has set stays as it is.
    """
    suspect = NO_SHARED_MEMORY if shared_memory_bytes < ENOUGH_SHARED_MEMORY else NO_PEER_TO_PEER
    attempts = [(), (suspect,), (NO_PEER_TO_PEER, NO_SHARED_MEMORY)]
    return list(dict.fromkeys(tuple(name for name in each if name not in set_by_user) for each in attempts))
