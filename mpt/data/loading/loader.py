"""One loader process, and the thread that talks to it."""

import contextlib
import fcntl
import functools
import gc
import os
import pickle
import signal
import stat
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch
import torch.multiprocessing

from mpt.data.batches import map_tensors, pinned
from mpt.data.source import Source
from mpt.devices.local import device_for
from mpt.errors import MptError
from mpt.forking import start_fork

# These reach the whole process group, and the worker still needs batches on its way to a checkpoint.
IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
WITHOUT_LOADERS = "data.loader_workers=0 loads in the worker itself."
_KEPT_FLAGS = os.O_RDWR | os.O_APPEND


@dataclass(frozen=True)
class OpenFile:
    """A fork shares a file's position with its parent, so one that seeks and then reads gets other bytes."""

    descriptor: int
    position: int
    flags: int

    def reopen(self) -> None:
        """Open the same file again under the same descriptor, where Python's file objects will find it."""
        with contextlib.suppress(OSError):  # closed since
            own = os.open(f"/proc/self/fd/{self.descriptor}", self.flags & _KEPT_FLAGS)
            os.lseek(own, self.position, os.SEEK_SET)
            os.dup2(own, self.descriptor, inheritable=os.get_inheritable(self.descriptor))
            os.close(own)


def files_being_read() -> list[OpenFile]:
    """Call it before the fork, since the parent may move on before the child has started."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            descriptor = int(name)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            # Output must go on at the shared position. A temporary file counts, though it has no name.
            if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode) and not flags & os.O_WRONLY:
                found.append(OpenFile(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR), flags))
    return found


class Loader:
    def __init__(self, source: Source, pin_for: torch.device | None) -> None:
        self._connection, theirs = torch.multiprocessing.Pipe()
        self.process = _start(source, theirs)
        theirs.close()
        self._pin_for = pin_for
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mpt-loader")

    def submit(self, indices: np.ndarray, epoch: int) -> Future[Any]:
        return self._thread.submit(self._fetch, indices, epoch)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(OSError):
            self._connection.send(None)
        self.process.join(0.5)
        self.process.kill()
        self.process.join()

    def _fetch(self, indices: np.ndarray, epoch: int) -> Any:
        try:
            self._connection.send((indices, epoch))
            batch, error = self._connection.recv()
        except (EOFError, OSError):
            self.process.join(1)
            raise MptError(
                f"a loader process died (exit code {self.process.exitcode}), perhaps for lack of memory. "
                f"{WITHOUT_LOADERS}"
            ) from None
        if error is not None:
            raise error
        if self._pin_for is None:
            return batch
        with device_for(self._pin_for).as_current():
            return map_tensors(pinned, batch)


def _start(source: Source, connection: Connection) -> BaseProcess:
    serve = functools.partial(_serve, source, connection, os.getpid())
    # Forking shares the dataset's memory and needs no pickling, but is safe only on Linux.
    if sys.platform != "linux":
        process = torch.multiprocessing.get_context("spawn").Process(target=serve, args=([],), daemon=True)
        process.start()
        return process
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)  # until the child ignores them
    try:
        return start_fork(functools.partial(serve, files_being_read()))
    except ChildProcessError as error:
        raise MptError(f"cannot start a loader: {error}. {WITHOUT_LOADERS}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(source: Source, connection: Connection, parent: int, inherited: list[OpenFile]) -> None:
    gc.freeze()  # the worker's garbage may hold CUDA tensors and events, which a fork must not free
    for file in inherited:
        file.reopen()
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)
    sharing = True
    with contextlib.suppress(EOFError, ConnectionError):
        while (request := connection.recv()) is not None:
            try:
                sharing = _send(connection, source.fetch(*request), sharing)
            except MptError as error:
                connection.send((None, error))
            except Exception:
                connection.send((None, MptError(f"loading a batch failed:\n{traceback.format_exc()}")))


def _send(connection: Connection, batch: Any, sharing: bool) -> bool:
    """Returns whether tensors can still go through shared memory, and not through the pipe itself.

    A container may have too little of it, and a long TMPDIR has no room for the socket that hands it over.
    """
    if sharing:
        with contextlib.suppress(RuntimeError, OSError):
            connection.send((batch, None))
            return True
    connection.send_bytes(pickle.dumps((batch, None)))
    return False


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
