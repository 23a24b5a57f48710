"""Starting the workers again under another memory plan: without one that is left out, or a step down."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel

from mpt.errors import MptError
from mpt.worker.memory_plan import Role

if TYPE_CHECKING:
    from mpt.worker.job import WorkerSpec


class MemoryRetry(BaseModel):
    """What the next start of the workers must know. Workers go by `WorkerSpec.id`, as ranks may change."""

    message: str
    left_out: list[str] = []
    failed: dict[str, Role] = {}  # the role in which a worker ran out of memory
    no_stages: str | None = None  # why the model cannot run as a pipeline


class RetryNeeded(MptError):
    """Ends a worker, and asks the launcher to start all of them again."""

    def __init__(self, retry: MemoryRetry) -> None:
        super().__init__(retry)
        self.retry = retry

    def __str__(self) -> str:
        return self.retry.message


def after_retries(
    specs: Sequence["WorkerSpec"], retries: Sequence[MemoryRetry], node: int = 0
) -> list["WorkerSpec"]:
    """The workers that a host starts, of those that its config gives it."""
    failed = {worker: role for retry in retries for worker, role in retry.failed.items()}
    return [
        specs[index].model_copy(update={"id": name, "failed_role": failed.get(name)})
        for index, name in remaining_ids(len(specs), retries, node).items()
    ]


def remaining_ids(workers: int, retries: Sequence[MemoryRetry], node: int) -> dict[int, str]:
    """Of a host's workers, those that are not left out, by their places in its list."""
    left_out = {worker for retry in retries for worker in retry.left_out}
    return {index: name for index in range(workers) if (name := f"{node}.{index}") not in left_out}
