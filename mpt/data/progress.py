"""A progress bar that also works from a worker, whose output reaches the user a line at a time."""

import sys
import time

WIDTH = 24


class ProgressBar:
    """Silent for work that takes under a second. Through a pipe, it prints a line for each tenth."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = max(total, 1)
        self._done = 0
        self._started = self._drawn_at = time.monotonic()
        self._drawn: float | None = None
        self._redraws = sys.stderr.isatty()

    def advance(self, amount: int) -> None:
        self._done += amount
        share, now = min(self._done / self._total, 1.0), time.monotonic()
        waited = now - self._drawn_at
        if waited >= 1 and share < 1 and (self._redraws or waited >= 30 or share - (self._drawn or 0) >= 0.1):
            left = (now - self._started) * (1 - share) / max(share, 1e-9)
            self._draw(share, f"{left:.0f} s left", "\r" if self._redraws else "\n")

    def finish(self) -> None:
        if self._drawn is not None:
            self._draw(1.0, f"done in {time.monotonic() - self._started:.0f} s", "\n")

    def _draw(self, share: float, remark: str, end: str) -> None:
        bar = ("#" * round(share * WIDTH)).ljust(WIDTH, "-")
        print(f"{self._title} [{bar}] {share:4.0%} {remark:<16}", end=end, file=sys.stderr, flush=True)
        self._drawn, self._drawn_at = share, time.monotonic()
