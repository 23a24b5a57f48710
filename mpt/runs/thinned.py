"""A long run's thinned series, kept beside its events so that they are not parsed again at every look."""

import contextlib
import hashlib
import os
import zipfile

import numpy as np

from mpt.runs.folder import RunFolder, replacing
from mpt.runs.series import Series

_TAIL = 4096


def events_mark(folder: RunFolder, limit: int) -> str:
    """Fingerprint the events file by its length and last bytes, which suffice as it is only appended to."""
    try:
        with folder.worker_events.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TAIL))
            return f"{limit} {size} {hashlib.sha256(file.read(_TAIL)).hexdigest()}"
    except OSError:
        return ""


def keep_thinned(folder: RunFolder, series: Series, mark: str) -> None:
    """Cache a thinned series. Take `mark` before reading the events, so that a later one makes it stale."""
    if not series.thinned:
        return
    with contextlib.suppress(OSError), replacing(folder.thinned) as draft, draft.open("wb") as file:
        np.savez(file, mark=mark, names=series.names, rows=series.as_rows())


def kept_thinned(folder: RunFolder, limit: int) -> Series | None:
    """The cached series, or None if it is missing, damaged or stale."""
    try:
        with np.load(folder.thinned) as kept:
            if str(kept["mark"]) == events_mark(folder, limit):
                return Series.from_rows(kept["names"].tolist(), kept["rows"], limit)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass
    return None
