"""Showing a run while it trains: the dashboard on a terminal, plain lines elsewhere."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from rich.live import Live
from rich.text import Text

from mpt.runs.events import Ended, Event, Gain, Note, Progress, Started, Validated
from mpt.runs.folder import RunFolder
from mpt.runs.load import RunFollower
from mpt_cli.dashboard import dashboard
from mpt_cli.lines import announce, progress_line
from mpt_cli.terminal import SEVERITY_STYLES, is_interactive, make_console, printable, text

if TYPE_CHECKING:
    from mpt.runs.tensorboard import TensorBoardLog

_ROWS = 4096
_REDRAW_SECONDS = 0.5
_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class RunView:
    """Call `refresh` a few times a second. A `guest` watches another process's run, and writes nothing."""

    def __init__(self, folder: RunFolder, guest: bool = False) -> None:
        self._follower = RunFollower(folder, _ROWS)
        self.run = self._follower.run
        self._guest = guest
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
        self._board: TensorBoardLog | None = None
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
            if self._board:
                self._board.close()

    def refresh(self) -> None:
        for event in self._follower.poll():
            self._log(event)
            self._announce(event)
        now = time.monotonic()
        if self._live:
            if now >= self._next_draw or self._above:
                self._draw(self._live)
                self._next_draw = now + _REDRAW_SECONDS * 0.9
        elif now >= self._next_draw and self.run.progress and self.run.progress.step != self._shown_step:
            self._write(printable(progress_line(self.run)))
            self._shown_step = self.run.progress.step
            # Often at first, to show life; then seldom enough for a log of days.
            self._next_draw = now + min(60.0, max(1.0, (now - self._opened) / 10))

    def print(self, text: str) -> None:
        """Show a worker's output. On the dashboard it goes out with the next redraw, in one piece."""
        text = text.removesuffix("\n")
        if self._live:
            self._above.append(Text.from_ansi(text))
        else:
            self._write(_ESCAPE_CODE.sub("", text))

    def pause(self) -> None:
        """Leave the terminal to someone else, such as a debugger, until the next `refresh`."""
        if self._live:
            self._draw(self._live)
            with self._output():
                self._live.stop()

    def _catch_up(self) -> None:
        """Earlier launches were shown when they ran. Only this one's notes are news."""
        news: list[Event] = []
        trained_until = 0.0
        for event in self._follower.poll():
            if isinstance(event, Progress):
                trained_until = event.time
            elif isinstance(event, Ended):
                news.clear()
            elif isinstance(event, Note) and event.time > trained_until:
                news.append(event)
        if self._guest and self.run.started:
            news = [self.run.started, *self.run.notes]
        elif self.run.progress:
            self._shown_step = self.run.progress.step
        for event in news:
            self._announce(event)

    def _announce(self, event: Event) -> None:
        if self._live and (isinstance(event, Validated) or (isinstance(event, Gain) and not event.fix)):
            return  # the dashboard has a line for each
        for line in announce(self.run, event):
            if not self._live:
                self._write(printable(line))
                continue
            styled = text(line, "dim" if isinstance(event, Started) else "")
            if isinstance(event, Note):
                styled.stylize(SEVERITY_STYLES[event.severity], 0, len(event.severity) + 1)
            self._above += styled.wrap(self._console, self._console.width)

    def _log(self, event: Event) -> None:
        wanted = not self._guest and self.run.setting("log.tensorboard")
        if wanted and self._board is None and isinstance(event, Started):
            try:
                from mpt.runs.tensorboard import TensorBoardLog
            except ImportError:
                self.print("warning: log.tensorboard needs `pip install tensorboard`; going on without it.")
            else:
                self._board = TensorBoardLog(self.run.folder.tensorboard)
        if self._board:
            self._board.write(event)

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
            if self._guest:
                raise
