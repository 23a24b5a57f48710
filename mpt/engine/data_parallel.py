"""Synchronous data parallelism: all workers take each step together."""

from dataclasses import asdict

from mpt.engine.base import Engine, ScalerStats
from mpt.engine.rounds import Round, RoundResult
from mpt.engine.step import AddRequests


class DataParallel(Engine):
    """Gradients are summed, so a step equals one device's on all of the round's samples."""

    def train(self, planned: Round, add_requests: AddRequests) -> list[RoundResult]:
        stepper, multiplier = self._stepper, self._schedule(planned.start)
        done = stepper.step(planned.stop, planned.batches, planned.samples, multiplier, add_requests)
        self._state.update_ema(done.applied)
        result = RoundResult(
            planned,
            done.table,
            multiplier,
            done.grad_norm,
            updates=done.applied,
            skipped=planned.stop - planned.start if done.skipped else 0,
            non_finite_streak=stepper.non_finite_streak,
            scale=stepper.scaler.loss_scale if stepper.scaler else None,
        )
        return [result]

    def scaler_stats(self) -> tuple[ScalerStats | None, list[ScalerStats | None]]:
        scaler = self._stepper.scaler
        return (asdict(scaler.statistics) if scaler else None), []
