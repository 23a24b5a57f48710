"""What a launcher knows of its workers at one moment. Other hosts send theirs to the first."""

from typing import Protocol

from pydantic import BaseModel

from mpt.worker.heartbeat import Phase
from mpt.worker.job import ExitReport


class WorkerState(BaseModel):
    rank: int
    world_size: int = 1
    host: str | None = None  # set where there are several
    beats: int = 0
    phase: Phase = Phase.LOADING
    at_prompt: bool = False  # of a debugger
    suspended: bool = False
    gone: bool = False
    exit_report: ExitReport | None = None
    exit_code: int | None = None
    stack: str | None = None

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {self.host}" if self.host else f"rank {self.rank}"

    @property
    def ended(self) -> bool:
        return self.gone or self.exit_report is not None

    @property
    def failed(self) -> bool:
        return self.gone if self.exit_report is None else self.exit_report.kind != "finished"


class GroupState(BaseModel):
    workers: list[WorkerState] = []  # none until torchrun has started them all
    output: list[tuple[int, str]] = []  # by rank, since the last state
    stop_signal: int = 0
    failure: str | None = None  # not any one worker's: torchrun's, or the link's


class WorkerGroup(Protocol):
    """The workers of one host."""

    def poll(self) -> GroupState: ...

    def kill(self, stacks: bool = False) -> GroupState:
        """Kill the workers, and return their state just before, with all that is known of any death."""
