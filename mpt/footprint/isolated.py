"""Running a function in a forked child, so that nothing it imports, allocates or changes stays behind."""

import multiprocessing
import os
from collections.abc import Callable
from typing import TypeVar

import torch

from mpt.errors import InputError

Result = TypeVar("Result")


def in_child(function: Callable[[], Result], seconds: float) -> Result:
    """Return what `function` does. Raises `ChildProcessError` if it fails or is late, but for bad input."""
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

    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    with ours:
        with theirs:
            child.start()
        try:
            if not ours.poll(seconds):
                raise ChildProcessError(f"it took over {seconds:g} s")
            result = ours.recv()
        except EOFError:
            raise ChildProcessError("its process died") from None
        finally:
            child.kill()
            child.join()
    if isinstance(result, Exception):
        raise result
    return result
