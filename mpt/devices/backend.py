"""The choice of torch.distributed backend."""

from collections.abc import Sequence
from typing import Literal


def choose_backend(identities: Sequence[str | None], builds: Sequence[str] = ()) -> Literal["nccl", "gloo"]:
    """Given each rank's GPU uuid, or None for a CPU worker, and each rank's torch version.

    NCCL takes only GPU tensors, refuses two ranks on one card, and must be one release on all of them.
    """
    one_gpu_each = None not in identities and len(set(identities)) == len(identities)
    return "nccl" if identities and one_gpu_each and len(set(builds)) <= 1 else "gloo"
