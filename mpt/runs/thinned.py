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
    """Events are only appended, so their length and last bytes tell whether they are still the same."""
    try:
        with folder.worker_events.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _TAIL))
            return f"{limit} {size} {hashlib.sha256(file.read(_TAIL)).hexdigest()}"
    except OSError:
        return ""


def keep_thinned(folder: RunFolder, series: Series, mark: str) -> None:
    """`mark` is of the events from before they were read, so one that came meanwhile makes this stale."""
    if not series.thinned:
        return
    with contextlib.suppress(OSError), replacing(folder.thinned) as draft, draft.open("wb") as file:
        np.savez(file, mark=mark, names=series.names, rows=series.as_rows())


def kept_thinned(folder: RunFolder, limit: int) -> Series | None:
    """None if there is none, or it is damaged, or the events have changed."""
    try:
        with np.load(folder.thinned) as kept:
            if str(kept["mark"]) == events_mark(folder, limit):
                return Series.from_rows(kept["names"].tolist(), kept["rows"], limit)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass
    return None
