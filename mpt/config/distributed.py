"""The `distributed` section."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, SerializeAsAny, StringConstraints, TypeAdapter

from mpt.config.intervals import Seconds
from mpt.config.section import Conflict, Section
from mpt.config.sharding import Offload, Sharding
from mpt.config.sizes import Size
from mpt.config.values import (
    AtLeastOne,
    AutoCount,
    AutoSwitch,
    Count,
    Folded,
    Fraction,
    Natural,
    Positive,
    PrecisionMode,
    expecting,
)


class Worker(Section):
    device: Annotated[str, StringConstraints(to_lower=True, strip_whitespace=True, min_length=1)] = Field(
        description="`cpu`, or a GPU such as `cuda:0`."
    )
    precision: PrecisionMode | None = Field(None, description="In place of `precision.mode`.")
    micro_batch_size: Count | None = Field(None, description="In place of `train.micro_batch_size`.")
    memory: Size | None = Field(
        None, description="The most that this worker may take, such as `22GiB`. By default, what is free."
    )
    blocks: Count | None = Field(
        None, description="How many of the model's blocks it runs. It implies `sharding: pipeline`."
    )
    streamed_blocks: Count | None = Field(
        None,
        description="Under `offload: frozen`, the fewest blocks that it streams, even if they would fit.",
    )
    threads: Count | None = Field(None, description="CPU threads. By default, its share of the usable cores.")
    slowdown: AtLeastOne = Field(1.0, description="Rehearsal: sleep so as to be this many times slower.")

    @classmethod
    def _expand(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"device": given}
        if isinstance(given, dict) and given.get("micro_batch_size") == "auto":
            return {**given, "micro_batch_size": None}
        return given


def _read_workers(given: Any) -> Any:
    if isinstance(given, list | tuple) and given:
        return TypeAdapter(list[Worker]).validate_python(given)
    count = Annotated[AutoCount, expecting("auto, a count from 1 or a list such as [{device: cpu}]")]
    return TypeAdapter(count).validate_python(given)


Workers = Annotated[
    Literal["auto"] | int | list[Worker],
    PlainValidator(_read_workers, json_schema_input_type=AutoCount | list[Worker]),
    SerializeAsAny(),
]


class SpeedHint(Section):
    slow_rank: Natural = Field(description="The rank of the slow worker.")
    ratio: AtLeastOne = Field(description="How many times slower it is than the others.")


class ElCheConfig(Section):
    average: Annotated[Literal["weights", "gradients"], Folded] = Field(
        "weights", description="`weights`: local steps, then an average. `gradients`: one step a window."
    )
    local_batch: Annotated[Literal["whole", "share"], Folded] = Field(
        "share", description="What a local step sees: a whole batch, or the worker's share of one."
    )
    anchor: AutoCount = Field(
        "auto",
        description="The slowest worker's steps between syncs. mpt may raise a number that you give.",
    )
    max_anchor: Natural = Field(200, description="The anchor's ceiling. At 0, `el-che` runs as `balanced`.")
    overhead_target: Fraction = Field(
        0.1, description="Sync time over compute time to stay under, held to 0.01 to 0.5."
    )
    max_batch_diff: Natural | None = Field(
        None, description="The most by which a worker's steps in a window change from one window to the next."
    )
    speed_hint: SpeedHint | None = Field(None, description="Sets the first split, until there are readings.")
    overlap: AutoSwitch = Field(
        "auto", description="Sync during the next window, and apply the average late."
    )
    drift_guard: bool = Field(True, description="Shorten the window while the replicas keep drifting apart.")


class DistributedConfig(Section):
    policy: Annotated[Literal["ddp", "balanced", "el-che"], Folded] = Field(
        "balanced", description="Equal shares, shares by speed, or local steps between syncs."
    )
    workers: Workers = Field(
        "auto", description="This host's workers: every usable GPU (else the CPU), a count, or a list."
    )
    sharding: Annotated[Literal["auto", Sharding], Folded] = Field(
        "auto",
        description="What the workers divide among them. `optimizer`: its state, by their memory. "
        "`pipeline`: the model's blocks, in stages. `full`: every weight (FSDP2). "
        "`auto` takes the fastest that fits.",
    )
    offload: Annotated[Literal["auto", Offload], Folded] = Field(
        "auto",
        description="What is kept in host memory: the `frozen` blocks that do not fit, the `optimizer`'s "
        "state, or all `weights`. `auto` takes the fastest that fits.",
    )
    backend: Annotated[Literal["auto", "nccl", "gloo"], Folded] = Field(
        "auto", description="What GPU workers sync through. `auto` tries NCCL first, and takes what works."
    )
    timeout: Seconds = Field(600.0, description="No progress for this long is a hang.")
    max_restarts: Natural = Field(0, description="How often a crashed run restarts from its checkpoint.")
    sync_delay: Seconds = Field(0.0, description="Rehearsal: time added to each sync.")
    shared_memory: bool = Field(
        True, description="Let the CPU workers of one host sum through shared memory."
    )
    bucket_cap_mb: Positive | None = Field(
        None, description="MiB of gradients to send at a time. By default 25, or all at once among CPUs."
    )
    el_che: ElCheConfig = Field(default_factory=ElCheConfig, description="In force under `policy: el-che`.")

    @property
    def counts_blocks(self) -> bool:
        return isinstance(self.workers, list) and any(worker.blocks for worker in self.workers)

    def _conflicts(self) -> Iterator[Conflict]:
        if self.timeout == 0:
            yield "timeout", "must be above 0"
