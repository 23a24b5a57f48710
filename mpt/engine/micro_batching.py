"""Cutting a worker's share of a batch into micro-batches that fit its memory, and loading them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mpt.data.loading.prefetch import Prefetcher
from mpt.devices.errors import DeviceRuntimeError, OutOfMemory
from mpt.devices.local import NO_CUDNN_ENGINE
from mpt.engine.micro_batch import ForwardContext, MicroBatch
from mpt.engine.rounds import LocalBatch
from mpt.engine.token_budget import TokenBudget
from mpt.runs.events import Note


class MicroBatchLoader:
    """Makes even micro-batches of at most `size` samples, unless that would leave one under `minimum`.

    With a `budget`, they are cut by their tokens too.
    """

    def __init__(
        self,
        context: ForwardContext,
        size: int | None,
        minimum: int,
        loader_workers: int,
        budget: TokenBudget | None = None,
    ) -> None:
        self._budget = budget
        self.size = size  # shrinks when memory runs out
        self.has_divided = False  # whether a batch has taken several passes
        self.loaded = 0  # samples since the last `cut`, less those that a collate function left out
        self._context, self._minimum = context, minimum
        self._prefetcher = Prefetcher(context.source, context.device, loader_workers)
        self._unread = 0
        self._passes = 0  # to aim at, where other workers need more than this one
        self._filler: MicroBatch | None = None

    @property
    def tokens(self) -> int | None:
        return self._budget.tokens if self._budget else None

    def prefetch(self, batch: LocalBatch) -> None:
        batch.prefetched = self._cut(batch, self._passes)
        self.has_divided |= len(batch.prefetched) > 1
        for indices in batch.prefetched:
            self._prefetcher.push(indices, batch.epoch)

    def cut(self, batches: Sequence[LocalBatch], agree: Callable[[int], int]) -> list[MicroBatch]:
        """The micro-batches of one step. Follow it with `load`, and then `drop_unread`.

        `agree` takes the number that this worker needs, and returns the number that it is to aim at.
        """
        micro_batches, stale, self.loaded = [], False, 0
        fewest = [self._cut(batch) for batch in batches]
        needed = sum(map(len, fewest))
        self._passes = agreed if (agreed := agree(needed)) > needed else 0
        for batch, cuts in zip(batches, fewest, strict=True):
            cuts = self._cut(batch, self._passes) if self._passes else cuts
            # They differ after a retry, or where the size has shrunk since.
            stale |= len(cuts) != len(batch.prefetched) or not all(
                map(np.array_equal, cuts, batch.prefetched)
            )
            self._unread += len(batch.prefetched)
            batch.prefetched = []
            micro_batches += [
                MicroBatch(self._context, batch.step, batch.epoch, number, indices)
                for number, indices in enumerate(cuts)
            ]
        self.has_divided |= len(micro_batches) > len(batches)
        if stale:
            self.drop_unread()
        return micro_batches

    def load(self, micro_batch: MicroBatch) -> Any:
        """The data of the step's next micro-batch, on the device."""
        if self._unread:
            self._unread -= 1
            data = self._prefetcher.pop()
        else:
            data = micro_batch.fetch()
        if data is not None:
            self.loaded += max(1, self._context.objective.count(data, len(micro_batch.indices)))
        return data

    def filler(self) -> Tensor:
        """The loss of the smallest pass, for a worker that must take a pass and has no samples left."""
        if self._filler is None:
            lengths = self._context.source.lengths
            shortest = np.arange(self._minimum) if lengths is None else np.argsort(lengths)[: self._minimum]
            self._filler = MicroBatch(self._context, 0, 0, 0, shortest).loaded()
        return self._filler.replay().loss

    def learn(self, batches: Sequence[LocalBatch], seconds: float) -> None:
        """Take the time of a step's passes, from which a better size of pass may follow."""
        if self._budget and batches:
            self._budget.learn(np.concatenate([batch.indices for batch in batches]), seconds)

    def drop_unread(self) -> None:
        while self._unread:
            self._unread -= 1
            self._prefetcher.pop()

    def stage_next(self) -> bool:
        """Start copying the next step's first micro-batch to the GPU. Returns whether there was one."""
        return self._prefetcher.stage()

    def shrink(self, indices: np.ndarray, error: BaseException) -> Note:
        """Take smaller micro-batches, after one of these samples ran out of memory."""
        failed = len(indices)
        if self._budget and (note := self._budget.shrink(indices, self._minimum, self._context.rank)):
            return note
        # An odd share can leave one pass over the limit, and a retry would cut it the same way.
        self.size, note = halved(min(failed, self.size or failed), self._minimum, self._context.rank, error)
        return note

    def close(self) -> None:
        self._prefetcher.close()

    def _cut(self, batch: LocalBatch, passes: int = 0) -> list[np.ndarray]:
        """Given `passes`, it makes about as many even ones, so that workers in lockstep end each together."""
        samples, size = len(batch.indices), self.size
        if passes:
            size = min(-(-samples // passes), size or samples)
        if self._budget:
            cuts = self._budget.cut(batch.indices, size, self._minimum)
            return self._cut(batch) if 0 < passes < len(cuts) else cuts
        if size is None or samples <= size:
            return [batch.indices]
        return np.array_split(batch.indices, max(1, min(-(-samples // size), samples // self._minimum)))


def halved(failed: int, least: int, rank: int, error: BaseException) -> tuple[int, Note]:
    """The micro-batch size to try after a pass of `failed` samples ran out of memory."""
    smaller = max(failed // 2, least)
    if smaller >= failed and NO_CUDNN_ENGINE in str(error):
        raise DeviceRuntimeError(
            f"cuDNN found no way to run a convolution, even on the smallest pass ({least}). Either it is out "
            "of memory, or it has no kernel for this precision on this card. Try "
            "precision.gradient_checkpointing=true, or another precision.mode."
        ) from error
    if smaller >= failed:
        raise OutOfMemory(
            f"even on the smallest pass that this model allows ({least}): "
            f"{str(error).partition(chr(10))[0]}\nTry precision.gradient_checkpointing=true, a half "
            "precision.mode, precision.cast_model=true, or shorter samples."
        ) from error
    message = (
        f"Rank {rank} ran out of memory on {failed} samples in one pass, and now takes {smaller} at a time. "
        "The batch is the same. Set that worker's micro_batch_size to start there."
    )
    return smaller, Note(severity="warning", code="out-of-memory", rank=rank, message=message)
