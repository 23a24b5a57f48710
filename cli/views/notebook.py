"""Showing a run in a notebook: one progress bar that updates in place, with notes printed below it."""

import html
import importlib
import sys
import time
from typing import Any

from mpt.printing import printable
from mpt.runs import phrases
from mpt.runs.events import Event, Validated
from mpt.runs.folder import RunFolder
from mpt_cli.views.live import RunView
from mpt_cli.views.log_lines import progress_line

_REDRAW_SECONDS = 0.5


def in_notebook() -> bool:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")


class NotebookView(RunView):
    """Needs no widget extension, and its last state stays in the saved notebook."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._live = None
        display = importlib.import_module("IPython.display").display
        self._handle: Any = display(self._bar(), raw=True, display_id=True)

    def refresh(self) -> None:
        for event in self._follower.poll():
            self._announce(event)
        if time.monotonic() >= self._next_draw:
            self._handle.update(self._bar(), raw=True)
            self._next_draw = time.monotonic() + _REDRAW_SECONDS

    def _announce(self, event: Event) -> None:
        if not isinstance(event, Validated):  # the bar has a line for the latest
            super()._announce(event)

    def _bar(self) -> dict[str, str]:
        run = self.run
        lines = [progress_line(run) or "starting the workers"]
        if run.validations:
            last = run.validations[-1]
            lines.append(f"validation at step {last.step:,}: {phrases.metrics(last.metrics)}")
        text = printable("\n".join(lines))
        extent = f'value="{run.step}" max="{run.started.total_steps}"' if run.started else ""
        return {
            "text/plain": text,
            "text/html": f'<progress {extent} style="width: 100%"></progress>'
            f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>',
        }
