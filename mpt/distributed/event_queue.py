"""Carrying events from any worker to rank 0, which writes them. Hosts need no shared file system."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from mpt.distributed.group import Group
from mpt.distributed.step_stats import MAX_SCALARS, SCALARS
from mpt.runs.events import Event, Note
from mpt.runs.writer import EventWriter


class EventQueue:
    """Rank 0 writes its events at once. Other ranks hold theirs until all workers call `flush`."""

    def __init__(self, group: Group) -> None:
        self.scalars: dict[str, int] = {}  # the user's logged scalars, and their columns in StepStats
        self._group = group
        self._writer: EventWriter | None = None
        self._events: list[Event] = []
        self._new_scalars: list[str] = []
        self._seen_scalars: set[str] = set()

    @property
    def pending(self) -> bool:
        return bool(self._events or self._new_scalars)

    def open(self, writer: EventWriter) -> None:
        self._writer = writer

    def send(self, *events: Event) -> None:
        if self._writer:
            for event in events:
                self._writer.write(event)
        else:
            self._events += events

    def write_now(self, event: Event, path: Path) -> None:
        """Write an event from rank 0 before `open`, while all others wait for the start to succeed."""
        if self._group.rank == 0:
            with contextlib.closing(EventWriter(path)) as writer:
                writer.write(event)

    def announce(self, *events: Event) -> None:
        """Send events that every worker has, from rank 0 alone."""
        if self._group.rank == 0:
            self.send(*events)

    def register_scalars(self, names: Iterable[str]) -> None:
        """Log these scalars from the next `flush` on, when all workers agree on their columns."""
        for name in names:
            if name not in self._seen_scalars:
                self._seen_scalars.add(name)
                self._new_scalars.append(name)

    def flush(self) -> None:
        gathered = self._group.gather((self._events, self._new_scalars))
        self._events, self._new_scalars = [], []
        written = set()
        for events, names in gathered:
            for event in events:
                key = (event.code, event.message) if isinstance(event, Note) else id(event)
                if key not in written:
                    written.add(key)
                    self.announce(event)
            for name in names:
                self._assign_column(name)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _assign_column(self, name: str) -> None:
        self._seen_scalars.add(name)
        if name in self.scalars:
            return
        if len(self.scalars) < MAX_SCALARS:
            self.scalars[name] = SCALARS + 2 * len(self.scalars)
        else:
            message = f'The scalar "{name}" is not logged in training: a step may log {MAX_SCALARS} at most.'
            self.announce(Note(severity="warning", code="too-many-scalars", message=message))
