"""The choice of torch.distributed back end."""

from collections.abc import Sequence
from typing import Literal


def choose_backend(identities: Sequence[str | None]) -> Literal["nccl", "gloo"]:
    """Given each rank's GPU uuid, or None for a CPU worker.

    NCCL takes only GPU tensors, and refuses two ranks on one card.
    """
    one_gpu_each = None not in identities and len(set(identities)) == len(identities)
    return "nccl" if identities and one_gpu_each else "gloo"
