"""The file lock that keeps a second launcher out of a run folder."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator

from mpt.errors import InputError, MptError
from mpt.launch.workers.processes import is_alive
from mpt.runs.folder import RunFolder

_READER_SECONDS = 0.5  # a reader takes the lock for an instant, to see whether the run is alive
_CLEANUP_SECONDS = 30.0


@contextlib.contextmanager
def locked(folder: RunFolder) -> Iterator[int]:
    """Hold the folder's lock. Yields its descriptor, which the cleanup process has to share."""
    existed = folder.lock.exists()
    file = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        began = time.monotonic()
        while not _try_lock(file):
            pid, _, host = os.pread(file, 512, 0).decode(errors="replace").strip().partition(" ")
            cleaning_up = host == socket.gethostname() and pid.isdecimal() and not is_alive(int(pid))
            if time.monotonic() - began > (_CLEANUP_SECONDS if cleaning_up else _READER_SECONDS):
                holder = f" (process {pid} on {host})" if pid else ""
                raise InputError(
                    f"{folder.path} is in use by another run{holder}. Stop it, or choose another --run-dir."
                )
            time.sleep(0.02)
        with contextlib.suppress(OSError):  # the name is a courtesy, and the disk may be full
            os.ftruncate(file, 0)
            os.pwrite(file, f"{os.getpid()} {socket.gethostname()}\n".encode(), 0)
        try:
            yield file
        except MptError:
            if not existed:  # a refusal leaves the folder as it was
                folder.lock.unlink(missing_ok=True)
            raise
        finally:
            with contextlib.suppress(OSError):
                os.ftruncate(file, 0)
    finally:
        os.close(file)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some cluster file systems have no locks, and runs must still start there
    return True
