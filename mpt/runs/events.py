"""The events of a run. The writers and every reader use these types.

Rank 0 writes `events/workers.jsonl` for all workers, and the first host's launcher writes
`events/launcher.jsonl`. A line is one event's fields, led by `"event"`, its class name in lower case.
`step` is always the number of batches done. A number that is not finite is stored as null.
"""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["info", "warning", "error"]
Status = Literal["running", "completed", "interrupted", "diverged", "failed"]
StartupPhase = Literal["imports", "data", "model", "memory", "weights", "trials", "build"]


@dataclass(kw_only=True)
class Event:
    time: float = field(default_factory=time.time)


@dataclass(kw_only=True)
class Launched(Event):
    """The launcher starts workers: for a new run, a resume or a restart."""

    format: int = 1
    name: str
    host: str
    pid: int
    command: list[str]
    restart: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    git_dirty: bool = False
    folder: str | None = None  # where the run was, so that a moved project is recognised
    workdir: str | None = None
    source_files: dict[str, str] | None = None  # the SHA-256 of the user's code, by path from `workdir`
    data_files: dict[str, str] = field(default_factory=dict)  # digests of data.train and data.val
    secret_keys: list[str] = field(default_factory=list)  # the config's credentials, which were not saved
    config_file: str | None = None  # where to look for those again, from `workdir`


@dataclass(kw_only=True)
class WorkerPlan:
    """What one worker is, and what `auto` chose for it."""

    rank: int
    host: str
    device: str
    hardware: str
    threads: int
    precision: str
    emulated: bool = False
    precision_reason: str = ""
    pass_seconds: dict[str, float] = field(default_factory=dict)  # by precision, where measured
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None
    fast_path: list[str] = field(default_factory=list)  # what passed the check at start-up
    loader_workers: int = 0
    spare_cores: int | None = None  # that its loaders could have
    slowdown: float = 1.0
    share: int = 0  # samples of the first batch
    memory_limit_bytes: int = 0  # its cap, or what was free at the start
    planned_peak_bytes: int | None = None  # None where there was too much room for that to be worked out
    state_share: float = 1.0  # of the master weights and optimizer state
    gradient_checkpointing: bool = False
    cast_model: bool = False
    blocks: int = 0  # of the model's, that it runs
    streamed_blocks: int = 0  # of those, whose frozen weights it keeps on the host


@dataclass(kw_only=True)
class Starting(Event):
    """Set-up has reached a phase."""

    phase: StartupPhase


@dataclass(kw_only=True)
class Started(Event):
    """Set-up is done. Earlier events past `step` were lost with their workers and no longer count."""

    step: int
    total_steps: int
    steps_per_epoch: int | None  # None for a stream
    batch_size: int
    train_samples: int | None
    val_samples: int | None
    parameters: int
    trainable_parameters: int
    policy: str  # the one in force: el-che runs as balanced on one worker
    link: str  # none, shared memory, gloo or nccl
    sharding: str = "none"
    offload: str = "none"
    channels_last: bool = False
    sync_delay: float = 0.0
    growth_interval: int | None = None
    workers: list[WorkerPlan]
    resumed_from: str | None = None
    model_origin: dict[str, Any] = field(default_factory=dict)
    step_bytes: int = 0  # what crosses between the workers in a step
    phase_seconds: dict[str, float] = field(default_factory=dict)  # of this start-up


@dataclass(kw_only=True)
class Steps(Event):
    """One row for each sync since the last such event, in columns.

    A row is one batch, or under el-che the mean over one window.
    """

    step: list[int]
    seconds: list[float]  # the run's train_seconds so far
    loss: list[float | None]
    lr: list[float]
    grad_norm: list[float | None]
    scale: list[float] = field(default_factory=list)  # after the step, the lowest; empty without fp16
    skipped: list[int] = field(default_factory=list)  # the `step` of a row, once for each step it skipped
    scalars: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass(kw_only=True)
class WorkerTotals:
    """One worker's totals over the whole run, and its state now."""

    rank: int
    samples: int = 0
    data_seconds: float = 0.0
    compute_seconds: float = 0.0
    optimizer_seconds: float = 0.0
    wait_seconds: float = 0.0
    sync_seconds: float = 0.0
    share: float = 0.0  # of the samples since the last Progress
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    scaler: dict[str, float] | None = None  # its own, under local steps


@dataclass(kw_only=True)
class Progress(Event):
    """Totals over the whole run, across resumes, so a reader may pass over any but the last."""

    step: int
    epoch: float
    samples: int
    tokens: int | None = None
    skipped_steps: int
    train_seconds: float
    startup_seconds: float
    validation_seconds: float
    checkpoint_seconds: float
    scaler: dict[str, float] | None = None
    anchor: int | None = None
    drift: float | None = None
    effective_batch: float | None = None  # samples behind one optimizer step, under el-che
    window_samples: float | None = None  # samples between two syncs, under el-che
    workers: list[WorkerTotals]


@dataclass(kw_only=True)
class Gain(Event):
    """Early in a run: the speed of all workers together over the fastest one's alone."""

    step: int
    ratio: float
    alone_rank: int
    message: str
    fix: str | None = None


@dataclass(kw_only=True)
class Confusion:
    classes: list[str]
    counts: list[list[int]]  # a row for each true class, a column for each predicted one


@dataclass(kw_only=True)
class Validated(Event):
    step: int
    seconds: float  # the run's train_seconds so far
    metrics: dict[str, float | None]  # val_loss, val_accuracy, val_perplexity, and the user's own
    confusion: Confusion | None = None  # of a classifier


@dataclass(kw_only=True)
class Previewed(Event):
    step: int
    files: list[str]  # relative to the run folder


@dataclass(kw_only=True)
class Answer:
    prompt: str
    reference: str  # the data's own answer
    text: str  # the model's


@dataclass(kw_only=True)
class Answered(Event):
    """A generating model's answers to a few held-out prompts, with the weights of this step."""

    step: int
    answers: list[Answer]


@dataclass(kw_only=True)
class Saved(Event):
    """A checkpoint is whole on disk."""

    step: int
    name: str
    best: bool = False


@dataclass(kw_only=True)
class Restored(Event):
    """After an early stop, the run's final weights are those of this step, which validated best."""

    step: int


@dataclass(kw_only=True)
class Note(Event):
    """Something to tell the user, in words. It becomes a finding.

    `fix` holds overrides as typed on the command line, such as `precision.mode=bf16`.
    """

    severity: Severity
    code: str
    message: str
    fix: str | None = None
    rank: int | None = None
    step: int | None = None  # None during set-up


@dataclass(kw_only=True)
class ModuleRange:
    module: str
    activation_max: float | None
    gradient_max: float | None  # scaled, as fp16 has to hold it
    flushed: float  # the share of its non-zero gradient values that fp16 turns to zero


@dataclass(kw_only=True)
class RangeSampled(Event):
    """How close each module of one fp16 worker is to the ends of fp16's range."""

    step: int
    rank: int
    scale: float
    modules: list[ModuleRange]


@dataclass(kw_only=True)
class PrecisionTrial:
    precision: str
    emulated: bool
    seconds: float
    memory_bytes: int
    loss: float | None
    loss_difference: float | None  # relative to fp32's
    gradient_cosine: float | None
    worst_modules: list[tuple[str, float | None]] = field(default_factory=list)  # with their cosines


@dataclass(kw_only=True)
class SamplePart:
    name: str
    summary: str
    pieces: list[tuple[str, bool]] = field(default_factory=list)  # of text, and whether the loss counts each


@dataclass(kw_only=True)
class Sampled(Event):
    """One training sample as the model gets it. Only `mpt check` writes these."""

    index: int
    parts: list[SamplePart]


@dataclass(kw_only=True)
class Compared(Event):
    """One batch in fp32 and in each half precision, on one worker."""

    rank: int
    trials: list[PrecisionTrial]


@dataclass(kw_only=True)
class Ended(Event):
    status: Status
    exit_status: int
    message: str = ""
    rank: int | None = None
    traceback: str | None = None
    peak_memory_bytes: dict[int, int] = field(default_factory=dict)  # by rank, read as each worker exited
