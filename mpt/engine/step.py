"""One optimizer step: scale, backward, sum, check, clip, update."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpt.config import Config
from mpt.distributed.event_queue import EventQueue
from mpt.distributed.step_stats import STEP, USED, Column, StepStats
from mpt.engine.accumulation import GradientAccumulator
from mpt.engine.rounds import LocalBatch
from mpt.engine.state.base import ModelState
from mpt.optim.base import Update
from mpt.precision.mode import Precision
from mpt.precision.overflow_debugger import OverflowDebugger
from mpt.precision.scaler import LossScaler

AddRequests = Callable[[StepStats], None]
"""Lets the training loop add its own columns to a worker's statistics, just before they are sent."""


@dataclass(frozen=True)
class StepOutcome:
    table: np.ndarray
    grad_norm: float
    applied: bool
    skipped: bool  # for not being finite. A step with no weight at all is neither


@dataclass
class Stepper:
    """Takes a step together with all workers that share `state`.

    There is a `scaler` when any of them runs fp16, and all of them keep it in step.
    """

    config: Config
    state: ModelState
    accumulator: GradientAccumulator
    precision: Precision
    scaler: LossScaler | None
    debugger: OverflowDebugger
    events: EventQueue
    non_finite_streak: int = 0

    def step(
        self,
        step: int,
        batches: Sequence[LocalBatch],
        shares: Sequence[int],
        multiplier: float,
        add_requests: AddRequests | None = None,
    ) -> StepOutcome:
        """`shares` are the samples of each worker, and `multiplier` scales the learning rate."""
        state, scaler, train = self.state, self.scaler, self.config.train
        scale = (
            scaler.loss_scale
            if scaler and (self.precision.name == "fp16" or state.passes_are_shared)
            else 1.0
        )
        stats = StepStats(USED + state.parameter_count)
        while True:
            state.begin_step(shares)
            micro_batches = self.accumulator.run(batches, stats, scale)
            stats.row[Column.SAMPLES_RANGES] = self.debugger.samples_at(step)
            if add_requests:
                add_requests(stats)
            reduced = state.reduce(stats)
            totals = reduced.table[:, :USED].sum(axis=0)
            if not totals[Column.RETRY]:
                break
            state.discard_step()
            stats.clear(STEP)

        divisor = float(totals[Column.WEIGHT]) / state.unit
        norm = math.sqrt(reduced.squares) / divisor if divisor else 0.0
        finite = math.isfinite(norm) and math.isfinite(totals[Column.LOSS])
        applied = finite and divisor != 0
        if applied:
            # The optimizer's kernel divides the gradients anyway, so clipping costs no pass of its own.
            clipping = 1.0 if train.max_grad_norm is None else max(1.0, (norm + 1e-6) / train.max_grad_norm)
            update = Update(reduced.table[:, USED:].max(axis=0) > 0, multiplier, divisor * clipping)
            state.apply(update, None if train.clip_value is None else train.clip_value * update.divisor)
        else:
            state.discard_step()
        if divisor:
            self.non_finite_streak = 0 if finite else self.non_finite_streak + 1
            if scaler:
                peak = float(reduced.table[:, Column.PEAK].max())
                scaler.record(not finite, peak if scaler.watches_peak and peak else None)
            with state.replaying() if totals[Column.SAMPLES_RANGES] or not finite else nullcontext():
                self.events.send(*self.debugger.after_step(step, scale, finite, micro_batches))
        return StepOutcome(reduced.table, norm, applied, not finite)

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self.scaler.state_dict() if self.scaler else None, "stuck": self.non_finite_streak}

    def load_state_dict(self, workers: Sequence[dict[str, Any]], reset_scale: bool) -> None:
        """Go on from the lowest scale and the longest streak of these workers."""
        scalers = [worker["scaler"] for worker in workers if worker["scaler"]]
        if self.scaler and scalers:
            lowest = min(scalers, key=lambda state: state["scale"])
            if reset_scale:
                lowest = {**lowest, "scale": self.scaler.initial_scale}
            self.scaler.load_state_dict(lowest, keep_settings=True)
        streak = max(worker["stuck"] for worker in workers)
        self.non_finite_streak = streak if streak < self.config.precision.max_skipped_steps else 0
