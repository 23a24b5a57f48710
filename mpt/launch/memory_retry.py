"""The launcher's side of a memory retry: hearing that workers ask for one, and saying so."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpt.launch.workers.state import GroupState
from mpt.runs.events import Ended, Note
from mpt.worker.retry import MemoryRetry

MOST_RETRIES = 8


@dataclass(kw_only=True)
class RetryAsked(Ended):
    """Workers have ended so as to be started again. It is a failure only if that is not done."""

    retry: MemoryRetry

    @property
    def note(self) -> Note:
        if not self.retry.failed:
            return Note(severity="info", code="left-out", message=self.message)
        message = f"{self.message} The workers start again, from any checkpoint, under a leaner memory plan."
        return Note(severity="warning", code="memory-step-down", message=message, rank=self.rank)


def asked_retry(groups: Sequence[GroupState]) -> RetryAsked | None:
    """What the workers asked for together, unless the first of them to fail had another reason."""
    reports = [(w.exit_report, w.rank) for group in groups for w in group.workers if w.exit_report]
    causes = sorted((pair for pair in reports if pair[0].kind == "error"), key=lambda pair: pair[0].time)
    if not causes or (first := causes[0][0].retry) is None:
        return None
    failed = {worker: role for each, _ in causes if each.retry for worker, role in each.retry.failed.items()}
    retry = first.model_copy(update={"failed": failed})
    return RetryAsked(status="failed", exit_status=1, message=retry.message, rank=causes[0][1], retry=retry)
