"""Running a function in a forked child, so that nothing it imports, allocates or changes stays behind."""

import multiprocessing
import os
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch

from mpt.errors import InputError
from mpt.forking import start_fork

Result = TypeVar("Result")


def in_child(function: Callable[[], Result], idle_seconds: float = 15, busy_seconds: float = 300) -> Result:
    """Return what `function` does. Raises `ChildProcessError` if it fails, but for bad input.

    It has failed too once it has stood idle, as in a collective that nobody joins, or computed for that long.
    """
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        torch.set_num_threads(1)  # the parent's thread pool did not survive the fork
        try:
            theirs.send(function())
        except InputError as error:
            theirs.send(error)
        except Exception as error:
            theirs.send(ChildProcessError(f"{type(error).__name__}: {error}"))
        finally:
            os._exit(0)  # without flushing files that are the parent's

    with ours:
        with theirs:
            child = start_fork(run)
        try:
            process, used = psutil.Process(child.pid), 0.0
            while not ours.poll(idle_seconds):
                before, used = used, sum(process.cpu_times()[:2])
                if used == before or used > busy_seconds:
                    raise ChildProcessError("it did not finish")
            result = ours.recv()
        except EOFError:
            raise ChildProcessError("its process died") from None
        finally:
            child.kill()
            child.join()
    if isinstance(result, Exception):
        raise result
    return result
