"""Appending events to a run's JSON Lines files."""

import os
from pathlib import Path

from pydantic_core import to_json

from mpt.redaction import redact
from mpt.runs.events import Event


class EventWriter:
    """Appends whole lines, one system call each, so that threads and readers never see them mixed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        size = os.fstat(self._file).st_size
        if size and os.pread(self._file, 1, size - 1) != b"\n":
            os.write(self._file, b"\n")  # a killed writer's torn line must not swallow the next event

    def write(self, event: Event) -> None:
        fields = {"event": type(event).__name__.lower(), **vars(event)}
        fields |= {name: redact(fields[name]) for name in ("message", "fix", "traceback") if fields.get(name)}
        line = to_json(fields, inf_nan_mode="null") + b"\n"
        try:
            while line:  # a disk that fills takes part of a line, and only the next write says why
                line = line[os.write(self._file, line) :]
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None

    def close(self) -> None:
        os.close(self._file)
