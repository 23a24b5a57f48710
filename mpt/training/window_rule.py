"""How long an El Che window is, and whether its sync hides behind the next one."""

import math
import statistics
from collections import deque
from typing import Any

from mpt.balance import ElChe
from mpt.config.distributed import ElCheConfig

# Syncs to see before trusting their median: the first ones fault pages in and open connections.
SETTLING = 3
# A sync is worth hiding once a blocking one would need a longer window than this.
LONGEST_BLOCKING = 3
# A window that only just covers its sync is as slow as the sync whenever compute is quick.
COVER = 1.15
# How far past the shortest window to look for one that whole batches fill evenly.
ROUNDING_SEARCH = 10


class WindowRule:
    """Drives the controller. Under `anchor: auto` it keeps the shortest window that meets the target.

    `can_hide` says that a sync is mostly waiting, which compute can overlap, and not itself compute.
    """

    def __init__(self, config: ElCheConfig, workers: int, can_hide: bool) -> None:
        self._auto = config.anchor == "auto"
        hint = config.speed_hint
        self.hint = (hint.slow_rank, hint.ratio) if hint else None
        self.controller = ElChe(
            workers,
            anchor=1 if config.anchor == "auto" else config.anchor,
            max_anchor=config.max_anchor,
            overhead_target=config.overhead_target,
            max_batch_diff=config.max_batch_diff,
            speed_hint=self.hint,
        )
        local = config.average == "weights"
        self.whole = config.local_batch == "whole"
        self.overlap = local and config.overlap is True
        self._may_overlap = local and config.overlap == "auto" and self._auto and can_hide
        self._guarded = config.drift_guard
        self._target = self.controller.overhead_target
        self.shared_batches = self.controller.anchor  # a window's length when batches are cut into shares
        self._syncs: deque[float] = deque(maxlen=7)

    def report(self, seconds: list[float], batches: list[Any], sync: float, drift: float) -> None:
        controller = self.controller
        if sync > 0:
            self._syncs.append(sync)
        paces = [pace for pace, done in zip(controller.readings, batches, strict=True) if pace and done]
        if not paces or len(self._syncs) < SETTLING:
            controller.report(seconds, batches, math.nan)
            return
        budget = self._target * max(paces)  # the sync time that each batch of the anchor pays for
        cost = statistics.median(self._syncs)
        if self._may_overlap and cost > LONGEST_BLOCKING * budget:
            self.overlap = True
        if self.overlap:
            # The window need only cover the sync: this is over the target exactly when it does not.
            cost *= self._target * COVER
        wanted = max(1, math.ceil(cost / budget))
        if self._auto and self.whole:
            wanted = self._evenly_filled(wanted, paces)
            cost = max(cost, (wanted - 0.5) * budget)
        controller.report(seconds, batches, cost, drift=drift if self._guarded else None)
        if self._auto and wanted < controller.anchor:
            controller.nudge(wanted / controller.anchor)
        change, most = controller.anchor - self.shared_batches, controller.max_batch_diff
        self.shared_batches += change if most is None else min(max(change, -most), most)

    def state_dict(self) -> dict[str, Any]:
        return {
            "controller": self.controller.state_dict(),
            "overlap": self.overlap,
            "syncs": list(self._syncs),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.controller.load_state_dict(state["controller"])
        self.overlap, self.shared_batches = state["overlap"], self.controller.anchor
        self._syncs.extend(state["syncs"])

    def _evenly_filled(self, least: int, paces: list[float]) -> int:
        """The first anchor from `least` up at which rounding the counts wastes less than the target."""
        speeds = [max(paces) / pace for pace in paces]

        def waste(anchor: int) -> float:
            counts = [math.floor(anchor * speed + 0.5) for speed in speeds]
            longest = max(count / speed for count, speed in zip(counts, speeds, strict=True))
            return 1 - sum(counts) / (longest * sum(speeds))

        anchors = range(least, least + ROUNDING_SEARCH)
        return next((anchor for anchor in anchors if waste(anchor) <= self._target), anchors[-1])
