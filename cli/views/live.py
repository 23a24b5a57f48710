"""Showing a run while it trains: the dashboard on a terminal, plain lines elsewhere."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Self

from rich.live import Live
from rich.text import Text

from mpt.printing import printable
from mpt.runs.events import Ended, Event, Gain, Note, Progress, Started, Starting, Validated
from mpt.runs.folder import RunFolder
from mpt.runs.load import RunFollower
from mpt_cli.views.dashboard import dashboard
from mpt_cli.views.log_lines import announce, progress_line
from mpt_cli.views.terminal import SEVERITY_STYLES, is_interactive, make_console, text

_ROWS = 4096
_REDRAW_SECONDS = 0.5
_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class RunView:
    """Shows a run at each `refresh`. An `attached` view watches a run that another process launched."""

    def __init__(self, folder: RunFolder, attached: bool = False) -> None:
        self._follower = RunFollower(folder, _ROWS)
        self.run = self._follower.run
        self._attached = attached
        self._console = make_console()
        self._live: Live | None = None
        if is_interactive():
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
        self._above: list[Text] = []
        self._opened = time.monotonic()
        self._next_draw = 0.0
        self._shown_step: int | None = None

    def __enter__(self) -> Self:
        self._catch_up()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._next_draw = 0.0
            self.refresh()
        finally:
            if self._live:
                with contextlib.suppress(OSError):
                    self._live.stop()

    def refresh(self) -> None:
        for event in self._follower.poll():
            self._announce(event)
        now = time.monotonic()
        if self._live:
            if now >= self._next_draw or self._above:
                self._draw(self._live)
                self._next_draw = now + _REDRAW_SECONDS * 0.9
        elif now >= self._next_draw and self.run.progress and self.run.progress.step != self._shown_step:
            self._write(printable(progress_line(self.run)))
            self._shown_step = self.run.progress.step
            # Often at first, to show that training has begun; then seldom enough for a log of days.
            self._next_draw = now + min(60.0, max(1.0, (now - self._opened) / 10))

    def print(self, text: str) -> None:
        """Show a worker's output. On the dashboard it goes out with the next redraw, in one piece."""
        text = printable(_ESCAPE_CODE.sub("", text.removesuffix("\n")))
        if self._live:
            self._above.append(Text(text))
        else:
            self._write(text)

    def pause(self) -> None:
        """Leave the terminal to someone else, such as a debugger, until the next `refresh`."""
        if self._live:
            self._draw(self._live)
            with self._output():
                self._live.stop()

    def _catch_up(self) -> None:
        """Read the events so far, and print only the notes of the current launch."""
        unseen: list[Event] = []
        trained_until = 0.0
        for event in self._follower.poll():
            if isinstance(event, Progress):
                trained_until = event.time
            elif isinstance(event, Ended):
                unseen.clear()
            elif isinstance(event, Note) and event.time > trained_until and event.code != "tracker":
                unseen.append(event)
        if self._attached and self.run.started:
            unseen = [self.run.started, *self.run.notes]
        elif self.run.progress:
            self._shown_step = self.run.progress.step
        for event in unseen:
            self._announce(event)

    def _announce(self, event: Event) -> None:
        if self._live and (
            isinstance(event, Validated | Starting) or (isinstance(event, Gain) and not event.fix)
        ):
            return  # the dashboard has a line for each
        for line in announce(self.run, event):
            if not self._live:
                self._write(printable(line))
                continue
            styled = text(line, "dim" if isinstance(event, Started) else "")
            if isinstance(event, Note):
                styled.stylize(SEVERITY_STYLES[event.severity], 0, len(event.severity) + 1)
            self._above += styled.wrap(self._console, self._console.width)

    def _draw(self, live: Live) -> None:
        above, self._above = self._above, []
        width, height = self._console.size
        with self._output():
            live.start()
            live.update(dashboard(self.run, width, height, time.time()), refresh=True)
            if above:
                self._console.print(Text("\n").join(above), soft_wrap=True)

    def _write(self, line: str) -> None:
        with self._output():
            print(line, file=self._console.file, flush=True)

    @contextlib.contextmanager
    def _output(self) -> Iterator[None]:
        """A closed pipe or a lost terminal must not end the run that is being shown."""
        try:
            yield
        except OSError:
            if self._attached:
                raise
