"""Forking a process that has other threads, as every worker has."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

START_SECONDS = (2.0, 10.0, 60.0)  # to wait at each attempt; a start takes some milliseconds


def start_fork(target: Callable[[], None]) -> BaseProcess:
    """Run `target` in a daemon child, and return once it has begun, or has died.

    A child that is forked while another thread holds one of the interpreter's locks hangs before it runs any
    code (CPython's gh-112275). Gloo's threads cannot be stopped for the fork, so such a child is replaced.
    """
    for seconds in START_SECONDS:
        if child := _started_within(seconds, target):
            return child
    raise ChildProcessError(f"a forked process did not start, in {len(START_SECONDS)} attempts")


def _started_within(seconds: float, target: Callable[[], None]) -> BaseProcess | None:
    ours, theirs = multiprocessing.Pipe()

    def run() -> None:
        ours.close()
        with theirs:
            theirs.send_bytes(b"started")
            theirs.recv_bytes()  # a child that is about to be replaced must not begin
        target()

    child = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    with ours, theirs:
        child.start()
        ready = []
        try:
            ready = wait([ours, child.sentinel], seconds)
        finally:
            if not ready:
                child.kill()
                child.join()
        if ours in ready:
            ours.send_bytes(ours.recv_bytes())
    return child if ready else None
