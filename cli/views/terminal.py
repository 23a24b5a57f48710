"""What the terminal views share. Users' words go in as Text, so they are never read as markup."""

import os
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from mpt.printing import printable
from mpt.runs.findings.finding import Finding

STATUS_STYLES = {
    "running": "cyan",
    "completed": "green",
    "interrupted": "yellow",
    "diverged": "red",
    "failed": "red",
    "dead": "red",
}
SEVERITY_STYLES = {"info": "cyan", "warning": "yellow", "error": "red"}
PART_STYLES = {"compute": "green", "optimizer": "green", "data": "blue", "wait": "yellow", "sync": "magenta"}

_PIPED_WIDTH = 2000  # a log is searched by the line, so nothing in it is wrapped


class _PrintableConsole(Console):
    """A console whose only escape codes are rich's own, however a view has built its text."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(printable(segment.text), segment.style)


def is_interactive() -> bool:
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    return sys.stdout.isatty() and not in_ci and os.environ.get("TERM") not in ("dumb", "unknown")


def make_console() -> Console:
    """A console that is styled on a terminal, and writes no escape codes when piped or in CI."""
    interactive = is_interactive()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # a locale that lacks a character must not end a run
    return _PrintableConsole(
        force_terminal=interactive,
        force_jupyter=False,
        color_system="auto" if interactive else None,
        width=None if interactive else _PIPED_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def show(console: Console, *renderables: RenderableType) -> None:
    """Print without the spaces that rich pads table rows with."""
    with console.capture() as capture:
        console.print(Group(*renderables))
    console.file.write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))
    console.file.flush()


def heading(title: str) -> Text:
    return Text(f"\n{title}", "bold")


def facts(rows: Iterable[tuple[str, str | Text]]) -> Table:
    """Labelled lines. Those with nothing to say are left out."""
    grid = Table.grid(padding=(0, 1, 0, 0))
    grid.add_column(style="dim", min_width=10)
    grid.add_column(overflow="fold")
    for label, value in rows:
        if value:
            grid.add_row(text(label), text(value) if isinstance(value, str) else value)
    return grid


def table(header: Sequence[str], rows: Iterable[Sequence[str | Text]], left: int = 1) -> Table:
    """A table whose first `left` columns are aligned left, and the rest right."""
    grid = Table(box=None, pad_edge=False, header_style="dim", padding=(0, 1))
    for index, title in enumerate(header):
        grid.add_column(text(title), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid


def findings_list(findings: Iterable[Finding]) -> Table:
    grid = Table.grid(padding=(0, 1, 0, 0))
    grid.add_column(min_width=10)
    grid.add_column(overflow="fold")
    for finding in findings:
        grid.add_row(Text(finding.severity, SEVERITY_STYLES[finding.severity]), text(finding.message))
        if finding.fix:
            grid.add_row("", Text.assemble(("try: ", "dim"), text(finding.fix, "bold")))
    return grid
