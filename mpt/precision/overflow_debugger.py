"""Decides when a step is worth replaying, so that diagnosis stays a small part of a run."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from mpt.precision.diagnosis import Diagnosis, bad_samples, bad_samples_note
from mpt.precision.mode import Precision
from mpt.precision.modules import fp32_members
from mpt.precision.origin import find_origin
from mpt.precision.ranges import sample_ranges
from mpt.precision.replay import ReplayablePass, replaying, stays_finite
from mpt.runs.events import Event, ModuleRange, Note, RangeSampled

if TYPE_CHECKING:
    from mpt.config import PrecisionConfig

SAMPLE_EVERY = 500
_MOST_INPUT_NOTES = 10


@dataclass
class _Allowance:
    """At most `most` uses at once, and one more for every `every` steps."""

    most: int
    every: int
    _used_until: int = 0

    def take(self, step: int) -> bool:
        used_until = max(self._used_until, step) + self.every
        if used_until > step + self.most * self.every:
            return False
        self._used_until = used_until
        return True


class OverflowDebugger:
    """Explains one worker's non-finite steps, and in fp16 samples its modules' ranges now and then."""

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        config: "PrecisionConfig",
        rank: int,
        mode_key: str = "precision.mode",
        code_preserved: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`code_preserved` undoes what replays do to the step's state and the data set's."""
        self._code_preserved = code_preserved
        self._model, self._precision, self._config, self._rank = model, precision, config, rank
        self._diagnosis = Diagnosis(model, precision, config, mode_key)
        self._enabled = config.diagnose
        self._next_sample: float = 0 if precision.name == "fp16" else math.inf
        self._streak = 0
        self._forward_replays = _Allowance(most=20, every=100)
        self._backward_replays = _Allowance(most=3, every=500)
        self._traces = _Allowance(most=3, every=2000)
        self._said: set[object] = set()
        self._bad_samples: set[int] = set()
        self._input_notes = 0

    def samples_at(self, step: int) -> bool:
        """Whether `after_step` will replay a pass of this step even if it is finite."""
        return self._enabled and step >= self._next_sample

    def after_step(
        self, step: int, scale: float, finite: bool, passes: Sequence[ReplayablePass]
    ) -> list[Event]:
        """Call after every step. `scale` is the one that the step ran at."""
        self._streak = 0 if finite else self._streak + 1
        if (finite and step < self._next_sample) or not passes or not self._enabled:
            return []
        try:
            with self._code_preserved():
                events = (
                    self._sample(step, scale, passes[0]) if finite else self._explain(step, scale, passes)
                )
        except Exception as error:
            # Diagnosis must never end a run: a replay in fp32 may not fit, or a step may refuse a rerun.
            if finite:
                self._next_sample = math.inf
            task = "sample fp16's range" if finite else "explain a non-finite step"
            message = f"A replay to {task} failed with {type(error).__name__}: {error}"
            events = self._once(task, Note(severity="info", code="replay-failed", message=message))
        return [
            replace(each, rank=self._rank, step=step) if isinstance(each, Note) else each for each in events
        ]

    def _once(self, key: object, note: Note | None) -> list[Event]:
        if note is None or key in self._said:
            return []
        self._said.add(key)
        return [note]

    def _sample(self, step: int, scale: float, replay: ReplayablePass) -> list[Event]:
        self._next_sample = step + SAMPLE_EVERY
        skip = fp32_members(self._model, self._config.fp32_modules)
        ranges = sample_ranges(self._model, replay.forward, self._precision.device, scale, skip)
        ranges = [each for each in ranges if math.isfinite(each.gradient_max + each.activation_max)]
        if not ranges:
            return []
        modules = [
            ModuleRange(
                module=each.module,
                activation_max=each.activation_max,
                gradient_max=each.gradient_max,
                flushed=each.flushed,
            )
            for each in ranges
        ]
        return [
            RangeSampled(step=step, rank=self._rank, scale=scale, modules=modules),
            *self._once("underflow", self._diagnosis.underflow_note(ranges, scale)),
            *self._once("headroom", self._diagnosis.headroom_note(ranges)),
        ]

    def _explain(self, step: int, scale: float, passes: Sequence[ReplayablePass]) -> list[Event]:
        if self._bad_samples and (samples := [index for each in passes for index in bad_samples(each)]):
            return self._report_samples(samples)
        # A run about to be stopped gets its explanation whatever has been spent.
        last_chance = self._streak == self._config.max_skipped_steps
        if not last_chance and self._streak.bit_count() != 1:
            return []
        suspects: Sequence[ReplayablePass] = []
        if last_chance or self._forward_replays.take(step):
            suspects = [each for each in passes if not self._loss_is_finite(each)]
        if not suspects and (last_chance or self._backward_replays.take(step)):
            lowest = self._diagnosis.lowest_scale
            suspects = [each for each in passes if not self._is_finite(each, lowest)]
            if not suspects:
                return self._explain_scale(scale, passes)
        if not suspects or not (last_chance or self._traces.take(step)):
            return []
        return self._explain_fault(suspects[0], passes)

    def _loss_is_finite(self, replay: ReplayablePass) -> bool:
        with replaying(self._model, self._precision), self._precision.forward():
            return bool(torch.isfinite(replay.forward()))

    def _is_finite(self, replay: ReplayablePass, scale: float) -> bool:
        return stays_finite(self._model, replay.forward, self._precision, scale)

    def _explain_scale(self, scale: float, passes: Sequence[ReplayablePass]) -> list[Event]:
        """A lower scale cures this step. That is no alarm, unless the scale cannot move."""
        if self._precision.name != "fp16" or self._config.scaler.strategy != "fixed" or "scale" in self._said:
            return []
        culprit = next((each for each in passes if not self._is_finite(each, scale)), None)
        return (
            self._once("scale", self._diagnosis.fixed_scale_note(culprit.forward, scale)) if culprit else []
        )

    def _explain_fault(self, replay: ReplayablePass, passes: Sequence[ReplayablePass]) -> list[Event]:
        origin = find_origin(self._model, replay.forward, self._precision, self._diagnosis.lowest_scale)
        if origin is None or (place := (origin.module, origin.backward, origin.given)) in self._said:
            return []
        note = self._diagnosis.fault_note(replay, origin)
        if note.code == "bad-input":
            return self._report_samples([index for each in passes for index in bad_samples(each)])
        return self._once(place, note)

    def _report_samples(self, samples: list[int]) -> list[Event]:
        fresh = sorted(set(samples) - self._bad_samples)
        if not fresh or self._input_notes == _MOST_INPUT_NOTES:
            return []
        self._bad_samples.update(fresh)
        self._input_notes += 1
        return [bad_samples_note(fresh)]
