"""The interface of a model's state, wherever its weights, gradients and optimizer state are held."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from mpt.checkpoint.tensors import Tensors
from mpt.distributed.reducer import Reduced
from mpt.distributed.step_stats import StepStats
from mpt.optim.base import Update

NamedTensors = Iterable[tuple[str, Tensor]]


class ModelState(Protocol):
    """All workers that share a state call its methods alike, except for those about a single pass."""

    transport: str  # how gradients travel, for the report
    divides_update: bool  # each worker runs the optimizer on only a part of the weights
    evaluates_in_fp32: bool  # there are fp32 weights to validate on
    forwards_together: bool  # a forward pass of the step runs collectives, so all take them at once
    passes_are_shared: bool  # each pass goes through all workers, so its gradient carries one loss scale
    parameter_count: int  # of trainable tensors
    base_lr: float  # of the first parameter group
    unit: float  # the step's gradients are held divided by this, which keeps them near a mean's size

    def begin_step(self, shares: Sequence[int]) -> None:
        """Clear the gradients for a step in which each worker takes this many samples."""

    def agree_on_passes(self, own: int) -> int:
        """Given the micro-batches that this worker needs in the step, return how many it is to aim at."""

    def accumulating(self, weight: Tensor | float, scale: float, last: bool) -> AbstractContextManager[None]:
        """Add the gradients of a backward pass inside, times `weight` and divided by the loss `scale`."""

    def skip_backward(self, loss: Tensor) -> None:
        """End a pass that adds no gradient."""

    def no_accumulation(self) -> AbstractContextManager[None]:
        """Keep the gradients of any backward pass inside out of the step."""

    def replaying(self) -> AbstractContextManager[None]:
        """Let each worker run any passes, or none, apart from the step. No collective may run inside."""

    def reduce(self, stats: StepStats) -> Reduced:
        """Sum the gradients over workers. Returns their sum of squares, and every worker's statistics."""

    def apply(self, update: Update, limit: float | None) -> None:
        """Clamp the summed gradients to ±`limit`, step the optimizer, and give all workers the weights."""

    def discard_step(self) -> None:
        """Undo what the step's passes did to the model's buffers."""

    def update_ema(self, updates: int) -> None:
        """Move the weights' moving average, if there is one, on by this many optimizer steps."""

    def realign(self) -> None:
        """Give every worker rank 0's weights, where each holds a copy that may have drifted."""

    def evaluating(self, ema: bool) -> AbstractContextManager[None]:
        """Run the model on its fp32 weights, or their moving average. Its buffers are put back after.

        All workers enter it, and no collective may run inside.
        """

    def trainable_weights(self, ema: bool) -> Tensors:
        """The fp32 weights by name, or their moving average. Rank 0 may load them, one at a time."""

    def optimizer_state(self) -> tuple[dict[str, Any], Tensors]:
        """The optimizer's JSON values, and its tensors in the form of `trainable_weights`."""

    def load_optimizer_state(self, values: dict[str, Any], tensors: NamedTensors) -> None: ...

    def ema_updates(self) -> int | None:
        """How many optimizer steps the moving average has seen, if there is one."""

    def load_ema(self, updates: int, weights: NamedTensors) -> None: ...

    def close(self) -> None: ...
