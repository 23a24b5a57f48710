"""Errors that are shown to the user as a message, without mpt's traceback."""

import errno
import os
from typing import Any

from mpt.printing import printable

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class MptError(Exception):
    """Something failed. The message says what, where, and what to do."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(MptError):
    """Bad usage, config or data, found before training."""

    exit_status = 2


class TrainingFailed(MptError):
    """A run of `mpt.train` began, and failed. `run` is what `load_run` reads of it."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run


class TrainingDiverged(TrainingFailed):
    """Too many steps in a row were not finite. The run keeps its last good weights."""

    exit_status = 3


class PeerLost(MptError):
    """A collective failed because another worker is gone. The cause is that worker's, not this one's."""


def describe_full_disk(error: BaseException | None, path: object = None) -> str | None:
    """One line, if `error` or one of its causes is a write that found no room. `path` is what was written."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # safetensors, tokenizers and torch raise their own types, which only quote the system's message.
        for number in _NO_ROOM:
            if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
                place = path or getattr(error, "filename", None) or "a file"
                cause = (
                    "the limit on a file's size is reached" if number == errno.EFBIG else "the disk is full"
                )
                remedy = "raise `ulimit -f`" if number == errno.EFBIG else "free some space"
                return f"cannot write {place}: {cause} ({os.strerror(number)}); {remedy}"
        error = error.__cause__ or error.__context__
    return None
