"""Relaying workers' output and the launcher's messages to the user."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Protocol

from mpt.launch.workers.state import GroupState
from mpt.printing import PrintableStream

_REFRESH_SECONDS = 0.25
_LONGEST_LINE = 2**16


class View(Protocol):
    def refresh(self) -> None: ...

    def print(self, text: str) -> None: ...

    def pause(self) -> None:
        """Leave the terminal alone until the next `refresh`."""


class PlainView:
    """Prints lines to standard error, and draws nothing."""

    def refresh(self) -> None:
        sys.stderr.flush()

    def print(self, text: str) -> None:
        print(text, file=PrintableStream(sys.stderr))

    def pause(self) -> None:
        sys.stderr.flush()


class OutputRelay:
    """Shows output in whole lines, and gives the terminal up to a debugger."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._unfinished: dict[int, str] = {}
        self._several = False
        self._debugging = False
        self._refreshed_at = 0.0

    def show(self, groups: list[GroupState]) -> None:
        workers = [worker for group in groups for worker in group.workers]
        self._several = self._several or any(worker.world_size > 1 for worker in workers)
        debugged = {worker.rank for worker in workers if worker.at_prompt and not worker.ended}
        if debugged and not self._debugging:
            self._attempt(self._view.pause)
        self._debugging = bool(debugged)
        for rank, text in (chunk for group in groups for chunk in group.output):
            text = self._unfinished.pop(rank, "") + text
            if rank in debugged:
                with contextlib.suppress(OSError):
                    print(text, end="", flush=True)
                continue
            *lines, rest = text.replace("\r\n", "\n").split("\n")
            self._unfinished[rank] = rest[-_LONGEST_LINE:]
            self._print_lines(rank, lines)
        if not debugged and time.monotonic() - self._refreshed_at >= _REFRESH_SECONDS:
            self._attempt(self._view.refresh)
            self._refreshed_at = time.monotonic()

    def say(self, text: str) -> None:
        self._attempt(lambda: self._view.print(text))

    def flush(self) -> None:
        """Show the lines that workers never finished."""
        for rank, text in self._unfinished.items():
            self._print_lines(rank, [text] if text.strip() else [])
        self._unfinished.clear()

    def _print_lines(self, rank: int, lines: list[str]) -> None:
        prefix = f"[rank {rank}] " if self._several else ""
        if lines:  # of a progress bar that redraws itself, only the last state is shown
            self.say("\n".join(prefix + line.rstrip("\r").rpartition("\r")[2] for line in lines))

    def _attempt(self, draw: Callable[[], None]) -> None:
        """Call `draw`, and fall back to plain output if it fails. rich exits on a broken pipe."""
        try:
            draw()
        except (Exception, SystemExit) as error:
            if not isinstance(self._view, PlainView):
                self._view = PlainView()
                self.say(f"warning: the display failed, and training goes on without it: {error!r}")
