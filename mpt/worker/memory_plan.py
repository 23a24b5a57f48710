"""The memory planner's answer: how the model's state is divided, and what each worker does to fit."""

from dataclasses import dataclass

from mpt.config.sharding import Offload, Sharding


def slot_count(is_host: bool) -> int:
    """Return how many streamed blocks a worker holds: one that runs, and on a GPU one that arrives."""
    return 1 if is_host else 2


def streamed_indices(blocks: int, streamed: int) -> list[int]:
    """Return which of the blocks are streamed: evenly spread, so that resident ones hide their uploads."""
    return [(2 * place + 1) * blocks // (2 * streamed) for place in range(streamed)]


@dataclass(frozen=True, kw_only=True)
class Role:
    """Everything about one worker's part in an arrangement that decides its memory, but the pass's size."""

    sharding: Sharding = "none"
    offload: Offload = "none"
    keeps_gradients: bool = True
    state_share: float = 1.0
    gradient_checkpointing: bool = False
    cast_model: bool = False
    first_block: int = 0
    blocks: int = 0
    later_stages: int = 0
    streamed_blocks: int = 0


@dataclass(frozen=True, kw_only=True)
class WorkerMemory:
    """One worker's part of a plan."""

    memory_bytes: int  # the most that it may take
    peak_bytes: int  # what it is expected to take
    used: bool = True
    state_share: float = 1.0  # its fraction of the master weights and optimizer state
    micro_batch_size: int | None = None  # of the longest samples; None where memory sets no limit
    micro_batch_tokens: int | None = None  # the same limit, where passes are cut by their tokens
    gradient_checkpointing: bool = False
    cast_model: bool = False
    stage: int = 0  # its place in a pipeline, which need not be its rank
    # These count the model's outermost repeated blocks, in order. Only a pipeline stage runs fewer than all.
    first_block: int = 0
    blocks: int = 0
    streamed_blocks: int = 0
    needs_half: bool = False  # it would not fit in fp32
    reason: str = ""  # why it is not used


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """An arrangement of all the workers, listed by rank."""

    workers: tuple[WorkerMemory, ...]
    sharding: Sharding = "none"
    offload: Offload = "none"
    keeps_gradients: bool = True  # every worker has room to add up whole gradients over its micro-batches
    # Under sharding: optimizer, the rank that owns each trainable tensor, in the model's own order.
    owners: tuple[int, ...] = ()
    traced: bool = True  # false where there is so much room that the peaks leave activations out
    host_bytes: int = 0  # what `offload` keeps in host memory, on all hosts together
    step_bytes: int = 0  # what crosses between the workers in a step
    step_seconds: float = 0.0  # the planner's estimate, where it made one

    def role(self, rank: int) -> Role:
        worker = self.workers[rank]
        return Role(
            sharding=self.sharding,
            offload=self.offload,
            keeps_gradients=self.keeps_gradients,
            state_share=worker.state_share,
            gradient_checkpointing=worker.gradient_checkpointing,
            cast_model=worker.cast_model,
            first_block=worker.first_block,
            blocks=worker.blocks,
            later_stages=sum(other.stage > worker.stage for other in self.workers),
            streamed_blocks=worker.streamed_blocks,
        )
