"""What the launcher hands to its workers, and what they hand back."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from mpt.config import Config
from mpt.config.secrets import remember_secrets
from mpt.worker.memory_plan import MemoryPlan, Role
from mpt.worker.retry import MemoryRetry


class WorkerSpec(BaseModel):
    """One worker of this host, with its device and threads decided."""

    device: str
    threads: int
    cores: list[int] | None = None  # to pin it to
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch_size: int | None = None
    slowdown: float = 1.0
    memory_bytes: int | None = None  # its cap, where the config gives one
    blocks: int | None = None  # of its pipeline stage, where the config gives them
    streamed_blocks: int | None = None
    id: str = ""  # the same at each start of one launch, whoever is left out
    failed_role: Role | None = None  # in which it ran out of memory at an earlier start


class Job(BaseModel):
    config: Config
    workers: list[WorkerSpec]  # by local rank
    run_dir: Path  # on other hosts, and under `mpt check`, a scratch folder
    scratch: Path  # private to this launch and host
    checkpoint: Path | None = None  # verified; only the first host has it
    retries: list[MemoryRetry] = []  # why earlier starts of this launch were given up
    plan: MemoryPlan | None = None  # of memory, in place of the one that the workers would make
    check: bool = False
    samples: int = 0  # how many training samples to show
    profile: bool = False
    keep: bool = True  # checkpoints and final weights; a benchmark has no use for them
    launched_at: float  # of these workers
    began_at: float | None = None  # of the command, so earlier after a restart; for `max_time`

    def model_post_init(self, context: Any, /) -> None:
        remember_secrets(self.config)  # a worker reads no config file, and must hide them as well


class Outcome(BaseModel):
    """How training ended, when it ended in good order. All workers agree on it."""

    reason: Literal["completed", "signal", "max_time", "diverged"]
    signal: int | None = None
    message: str = ""


class ExitReport(BaseModel):
    """How a worker ended, written as it exits. One that was killed leaves none."""

    kind: Literal["finished", "bad_input", "error", "peer_lost"]
    time: float
    outcome: Outcome | None = None
    message: str = ""
    traceback: str | None = None
    retry: MemoryRetry | None = None  # with an error that another memory plan may cure
    peak_memory_bytes: int = 0
