"""Getting words from any worker to rank 0, which writes the events. No file system need be shared."""

from collections.abc import Iterable

from mpt.distributed.group import Group
from mpt.runs.events import Event, Note
from mpt.runs.writer import EventWriter
from mpt.training.columns import MAX_SCALARS, SCALARS


class Mail:
    """Other ranks raise a flag in their post, and all deliver at the next pause."""

    def __init__(self, group: Group) -> None:
        self.scalars: dict[str, int] = {}  # the user's logged scalars, and their columns
        self._group = group
        self._writer: EventWriter | None = None
        self._events: list[Event] = []
        self._new_scalars: list[str] = []
        self._seen_scalars: set[str] = set()

    @property
    def waiting(self) -> bool:
        return bool(self._events or self._new_scalars)

    def open(self, writer: EventWriter) -> None:
        self._writer = writer

    def send(self, *events: Event) -> None:
        if self._writer:
            for event in events:
                self._writer.write(event)
        else:
            self._events += events

    def announce(self, *events: Event) -> None:
        """Send what every worker knows, once."""
        if self._group.rank == 0:
            self.send(*events)

    def meet_scalars(self, names: Iterable[str]) -> None:
        """A scalar is logged from the delivery after it is first seen, when all agree on its column."""
        for name in names:
            if name not in self._seen_scalars:
                self._seen_scalars.add(name)
                self._new_scalars.append(name)

    def deliver(self) -> None:
        posted = self._group.gather((self._events, self._new_scalars))
        self._events, self._new_scalars = [], []
        said = set()
        for events, names in posted:
            for event in events:
                words = (event.code, event.message) if isinstance(event, Note) else id(event)
                if words not in said:
                    said.add(words)
                    self.announce(event)
            for name in names:
                self._place(name)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _place(self, name: str) -> None:
        self._seen_scalars.add(name)
        if name in self.scalars:
            return
        if len(self.scalars) < MAX_SCALARS:
            self.scalars[name] = SCALARS + 2 * len(self.scalars)
        else:
            message = f'The scalar "{name}" is not logged in training: a step may log {MAX_SCALARS} at most.'
            self.announce(Note(severity="warning", code="too-many-scalars", message=message))
