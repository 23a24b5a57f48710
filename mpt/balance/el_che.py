"""The El Che controller: how many batches each worker takes between two syncs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mpt.balance.drift import DriftGuard
from mpt.balance.shares import hinted_speeds, split_batch

DEAD_ZONE = 0.1
JUMP = 1.5  # a reading this many times off may be a stall, so it waits for a second one
CALM_WINDOWS = 20  # before the drift guard lets the anchor grow by a quarter


def _round_up(value: float) -> int:
    return math.ceil(value - 1e-9)  # 10 × 0.3 ÷ 0.1 is 30, whatever floating point says


@dataclass
class _Pace:
    """One worker's smoothed seconds a batch."""

    seconds: float | None = None
    before_jump: float | None = None

    def read(self, new: float, steady: bool) -> None:
        doubted, self.before_jump = self.before_jump, None
        old = doubted or self.seconds
        if old is None:
            self.seconds = new
            return
        if steady and not old / JUMP <= new <= old * JUMP:
            if doubted and self.seconds and (new > old) == (self.seconds > old):
                self.seconds = new
                return
            self.before_jump = old
            new = min(max(new, old / JUMP), old * JUMP)
        self.seconds = old + min(max(abs(new - old) / old, 0.1), 0.8) * (new - old)


@dataclass
class _Window:
    """What the anchor's rules remember."""

    syncs: list[float] = field(default_factory=list)
    raised_from: int = 0
    raised_by_sync: float = 0.0
    drift_ceiling: int | None = None
    calm: int = 0


class ElChe:
    """The slowest worker does `anchor` batches between syncs, and each other as many as fit in that time.

    `min_anchor` is the floor of the overhead rule, by default the starting anchor. With `steady`, one
    stalled window or a slow first sync leaves no lasting mark: a large jump in a reading counts in full
    only when the next window confirms it. Without it every reading is believed at once.

    Each report smooths the workers' seconds a batch, by a weight of 0.1 to 0.8 that grows with the change.
    The overhead is the sync time over the longest compute time. Above `overhead_target`, the anchor rises to
    meet it; under half of it, the anchor falls by 1. A steady rise in drift halves the anchor. A worker's
    count is the anchor times its relative speed, and ignores changes of up to 10% unless the anchor moved.
    """

    def __init__(
        self,
        workers: int,
        *,
        anchor: int = 10,
        min_anchor: int | None = None,
        max_anchor: int = 200,
        overhead_target: float = 0.1,
        max_batch_diff: int | None = None,
        speed_hint: tuple[int, float] | None = None,
        steady: bool = True,
    ) -> None:
        if workers < 2:
            raise ValueError(f"El Che needs two workers or more, got {workers}")
        for name, value in {"anchor": anchor, "min_anchor": min_anchor, "max_anchor": max_anchor}.items():
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")
        if max_batch_diff is not None and max_batch_diff < 0:
            raise ValueError(f"max_batch_diff must not be negative, got {max_batch_diff}")
        self.min_anchor = min(min_anchor or anchor, max_anchor)
        self.max_anchor = max_anchor
        self.anchor = min(max(anchor, self.min_anchor), max_anchor)
        self.overhead_target = min(max(overhead_target, 0.01), 0.5)
        self.max_batch_diff = max_batch_diff
        self._steady = steady
        self._hinted = hinted_speeds(workers, speed_hint)
        self._paces = [_Pace() for _ in range(workers)]
        self._window = _Window()
        self._guard = DriftGuard()
        self.counts = self._ideal_counts()

    @property
    def readings(self) -> list[float | None]:
        """Each worker's smoothed seconds a batch; None until it has been measured."""
        return [pace.seconds for pace in self._paces]

    def report(
        self,
        compute_seconds: Sequence[float],
        batches_done: Sequence[int],
        sync_seconds: float,
        drift: float | None = None,
    ) -> None:
        """Take one window's timings, by rank, and set `anchor` and `counts` for the next.

        Time spent waiting for a peer belongs in neither `compute_seconds` nor `sync_seconds`.
        """
        if not len(compute_seconds) == len(batches_done) == len(self._paces):
            raise ValueError(f"expected a time and a count for each of {len(self._paces)} workers")
        first, anchor, longest = not any(self.readings), self.anchor, 0.0
        for pace, seconds, done in zip(self._paces, compute_seconds, batches_done, strict=True):
            if done > 0 and 0 < seconds / done < math.inf:
                pace.read(seconds / done, self._steady)
                # A window cut short at an epoch's end is judged as the whole one that it stands for.
                longest = max(longest, seconds, seconds / done * anchor)
        if not longest:
            return
        if not self._guard_drift(drift) and 0 <= sync_seconds < math.inf:
            self._follow_overhead(sync_seconds, longest)
        if self.anchor > anchor:
            self._guard.reset()
        if first:
            self.counts = self._ideal_counts()
        else:
            self._move_counts(dead_zone=DEAD_ZONE if self.anchor == anchor else 0)

    def nudge(self, factor: float) -> None:
        """Shorten the window now. The anchor may go under its floor."""
        self._scale_anchor(factor)
        self._move_counts(dead_zone=0)

    def capped(self, total: int) -> list[int]:
        """The counts, scaled down to sum to `total` if they exceed it. One may then be 0."""
        return list(self.counts) if sum(self.counts) <= total else split_batch(self.counts, total, minimum=0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "anchor": self.anchor,
            "counts": list(self.counts),
            "paces": [asdict(pace) for pace in self._paces],
            "window": asdict(self._window),
            "guard": self._guard.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["counts"]) != len(self._paces):
            raise ValueError(f"the state is of {len(state['counts'])} workers, not {len(self._paces)}")
        self.anchor = min(state["anchor"], self.max_anchor)
        self._paces = [_Pace(**pace) for pace in state["paces"]]
        self._window = _Window(**state["window"])
        self._guard.load_state_dict(state["guard"])
        self.counts = list(state["counts"]) if self.anchor == state["anchor"] else self._ideal_counts()

    def _scale_anchor(self, factor: float) -> None:
        self.anchor = max(1, _round_up(self.anchor * min(max(factor, 0.1), 1.0)))

    def _guard_drift(self, drift: float | None) -> bool:
        """Whether the guard shortened the window. Its ceiling stops the overhead rule from undoing that."""
        window = self._window
        if drift is not None and (factor := self._guard.observe(drift)):
            self._scale_anchor(factor)
            window.drift_ceiling, window.calm = self.anchor, 0
            return True
        if window.drift_ceiling is not None:
            window.calm += 1
            if window.calm == CALM_WINDOWS:
                ceiling = _round_up(window.drift_ceiling * 1.25)
                window.drift_ceiling, window.calm = (ceiling if ceiling < self.max_anchor else None), 0
                self.anchor = max(self.anchor, min(ceiling, self.min_anchor))
        return False

    def _follow_overhead(self, sync: float, longest: float) -> None:
        window = self._window
        if self._steady:
            window.syncs = [*window.syncs[-4:], sync]
            sync = statistics.median_low(window.syncs)
        overhead = sync / longest
        needed = _round_up(min(self.anchor * overhead / self.overhead_target, self.max_anchor))
        if overhead > self.overhead_target:
            raised = min(needed, window.drift_ceiling or needed)
            if raised > self.anchor:
                window.raised_from, window.raised_by_sync = self.anchor, sync
                self.anchor = raised
        elif self._steady and sync < window.raised_by_sync / 2:
            # The sync that raised the anchor was not typical. Falling by 1 a window would take too long.
            self.anchor = min(self.anchor, max(needed, window.raised_from))
            window.raised_by_sync = sync
        elif overhead < self.overhead_target / 2 and self.anchor > self.min_anchor:
            self.anchor -= 1

    def _ideal_counts(self) -> list[int]:
        slowest = max(reading or 0.0 for reading in self.readings)
        speeds = [slowest / reading if reading else 1.0 for reading in self.readings]
        return [max(1, int(self.anchor * speed + 0.5)) for speed in (speeds if slowest else self._hinted)]

    def _move_counts(self, dead_zone: float) -> None:
        counts = []
        for old, new in zip(self.counts, self._ideal_counts(), strict=True):
            change = new - old if abs(new - old) > dead_zone * old else 0
            if self.max_batch_diff is not None:
                change = min(max(change, -self.max_batch_diff), self.max_batch_diff)
            counts.append(old + change)
        self.counts = counts
