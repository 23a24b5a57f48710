"""Dealing samples to workers. Each runs a sampler on the same numbers, so they agree without talking."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from mpt.balance import split_batch
from mpt.balance.samples import deal_by_cost
from mpt.data.loading.order import SampleOrder
from mpt.distributed.step_stats import Column
from mpt.engine.rounds import LocalBatch, Round
from mpt.training.window_rule import WindowRule


class Splitter(Protocol):
    def split(self, size: int, lengths: Sequence[int] | None = None) -> list[int]: ...
    def deal(self, costs: np.ndarray) -> list[np.ndarray]: ...
    def report(self, units: Sequence[float], seconds: Sequence[float]) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class EqualSplitter:
    def __init__(self, workers: int, minimum: int) -> None:
        self._shares, self._minimum = [1 / workers] * workers, minimum
        self._known: dict[int, list[int]] = {}

    def split(self, size: int, lengths: Sequence[int] | None = None) -> list[int]:
        if size not in self._known:
            self._known[size] = split_batch(self._shares, size, self._minimum)
        return self._known[size]

    def deal(self, costs: np.ndarray) -> list[np.ndarray]:
        return deal_by_cost(costs, self._shares, self._minimum)

    def report(self, units: Sequence[float], seconds: Sequence[float]) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class ShareSampler:
    """A round is one batch, cut into shares.

    `busy` are the columns of seconds that a worker spends before it can meet the others. `lengths`
    are each sample's tokens, where they vary. With `costs`, which gives the work of each sample of a batch,
    samples are dealt by that; otherwise a share is a run of samples, padded to its longest.
    """

    anchor: int | None = None

    def __init__(
        self,
        order: SampleOrder,
        splitter: Splitter,
        rank: int,
        workers: int,
        busy: slice,
        lengths: np.ndarray | None = None,
        costs: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._costs = costs
        self._order, self._splitter, self._lengths = order, splitter, lengths
        self._rank, self._workers, self._busy = rank, workers, busy
        self._by_length = lengths is not None and not isinstance(splitter, EqualSplitter)

    def deal(self, start: int, limit: int) -> Round:
        """Return the round that begins at step `start` and ends by step `limit`."""
        return self._shared(start, start + 1)

    def report(self, table: np.ndarray, multiplier: float = 1.0) -> None:
        """Take the statistics of a round that ran at this multiple of the learning rate."""
        batches = np.maximum(table[:, Column.BATCHES], 1)
        seconds = table[:, self._busy].sum(axis=1)
        self._splitter.report((table[:, Column.UNITS] / batches).tolist(), (seconds / batches).tolist())

    def state_dict(self) -> dict[str, Any]:
        return {"splitter": self._splitter.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._splitter.load_state_dict(state["splitter"])

    def _shared(self, start: int, stop: int) -> Round:
        dealt = Round(start, stop, [0] * self._workers)
        for step in range(start, stop):
            indices, lengths = self._order.batch(step), None
            if self._costs is not None:
                costs = self._costs(indices)
                for rank, own in enumerate(self._splitter.deal(costs)):
                    self._give(dealt, rank, step, indices[own], costs[own].sum())
                continue
            if self._by_length and self._lengths is not None:
                # Like lengths side by side waste the least on padding.
                indices = indices[np.argsort(-self._lengths[indices].astype(np.int64), kind="stable")]
                lengths = self._lengths[indices].tolist()
            first = 0
            for rank, count in enumerate(self._splitter.split(len(indices), lengths)):
                self._give(dealt, rank, step, indices[first : first + count])
                first += count
        return dealt

    def _give(self, dealt: Round, rank: int, step: int, indices: np.ndarray, cost: float = 0) -> None:
        if not len(indices):
            return
        dealt.samples[rank] += len(indices)
        units = len(indices)
        if self._lengths is not None:
            lengths = self._lengths[indices]
            dealt.tokens += int(lengths.sum())
            units *= int(lengths.max())
        if rank == self._rank:
            dealt.batches.append(LocalBatch(step, self._order.augmentation_key(step), indices, cost or units))


class StageSampler(ShareSampler):
    """A round is one batch, which every stage of a pipeline gets whole."""

    def deal(self, start: int, limit: int) -> Round:
        dealt, indices = Round(start, start + 1, [0] * self._workers, shared=True), self._order.batch(start)
        self._give(dealt, self._rank, start, indices)
        dealt.samples = [len(indices)] * self._workers
        return dealt


class WindowSampler(ShareSampler):
    """A round is a window: whole batches in El Che's counts, or `anchor` batches cut into shares."""

    def __init__(
        self,
        order: SampleOrder,
        splitter: Splitter,
        rank: int,
        workers: int,
        busy: slice,
        lengths: np.ndarray | None,
        costs: Callable[[np.ndarray], np.ndarray] | None,
        rule: WindowRule,
    ) -> None:
        super().__init__(order, splitter, rank, workers, busy, lengths, costs)
        self._rule, self._whole = rule, rule.whole

    def deal(self, start: int, limit: int) -> Round:
        limit = min(limit, self._order.epoch_end(start) or limit)
        self.anchor = self._rule.controller.anchor if self._whole else self._rule.shared_batches
        if self._whole:
            dealt = self._whole_batches(start, self._rule.controller.capped(limit - start))
        else:
            dealt = self._shared(start, min(limit, start + self.anchor))
        dealt.overlap = self._rule.overlap
        return dealt

    def report(self, table: np.ndarray, multiplier: float = 1.0) -> None:
        batches = table[:, Column.BATCHES]
        if not self._whole:
            super().report(table)
        elif batches.any():
            # In batches of the window's mean size, so that long samples don't make a worker look slow.
            batches = table[:, Column.UNITS] * batches.sum() / table[:, Column.UNITS].sum()
        self._rule.report(
            table[:, self._busy].sum(axis=1).tolist(),
            batches.tolist(),
            float(table[:, Column.TRANSFER if self._rule.overlap else Column.SYNC].min()),
            mean_drift(table) / multiplier if multiplier else 0.0,  # or warm-up would read as a rise
        )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "el_che": self._rule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._rule.load_state_dict(state["el_che"])

    def _whole_batches(self, start: int, counts: list[int]) -> Round:
        """Each worker's batches are spread over the window, so all follow the schedule at one pace."""
        turns = sorted(((turn + 0.5) / n, rank) for rank, n in enumerate(counts) for turn in range(n))
        dealt = Round(start, start + len(turns), [0] * self._workers, whole=True)
        for step, (_, rank) in enumerate(turns, start):
            indices = self._order.batch(step)
            self._give(dealt, rank, step, indices, self._costs(indices).sum() if self._costs else 0)
        return dealt


def mean_drift(table: np.ndarray) -> float:
    work = table[:, Column.WORK]
    return float(table[:, Column.DRIFT] @ work / (work.sum() or 1))
