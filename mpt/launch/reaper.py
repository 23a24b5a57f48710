"""A small process that outlives the launcher, to clear up after one that was killed."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from mpt.worker.heartbeat import SCRATCH_VARIABLE

_SWEEP_SECONDS = 10.0  # a process stuck in a driver or on a dead disk may never die


@contextlib.contextmanager
def guarded_scratch(run_dir: Path | None = None, lock: int | None = None) -> Iterator[Path]:
    """A scratch folder that goes, with every process started under it, when this block or this process ends.

    The reaper shares the run folder's `lock`, so nobody resumes while old workers might still write.
    """
    scratch = Path(tempfile.mkdtemp(prefix="mpt-")).absolute()
    reaper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(scratch), *([str(run_dir)] if run_dir else [])],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=() if lock is None else (lock,),
        start_new_session=True,
    )
    with reaper:
        try:
            yield scratch
        finally:
            sweep(scratch)
            shutil.rmtree(scratch, ignore_errors=True)
            reaper.kill()


def sweep(scratch: Path) -> None:
    """Kill what was started under `scratch`, orphans included."""
    import psutil  # most reapers never wake, so they start without it

    deadline = time.monotonic() + _SWEEP_SECONDS
    victims: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if Path(process.environ().get(SCRATCH_VARIABLE, "")).is_relative_to(scratch):
                    victims.add(process)
                    # A worker's group also holds any child that was given a fresh environment.
                    (os.killpg if os.getpgid(process.pid) == process.pid else os.kill)(
                        process.pid, signal.SIGKILL
                    )
        if not victims:
            break
        while (victims := {process for process in victims if is_alive(process.pid)}) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.005)


def is_alive(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


def _reap(scratch: str, run_dir: str | None = None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()  # returns when the launcher's end of the pipe closes
    sweep(Path(scratch))
    shutil.rmtree(scratch, ignore_errors=True)
    if run_dir:
        from mpt.launch.ledger import close_abandoned

        close_abandoned(Path(run_dir))


if __name__ == "__main__":
    _reap(*sys.argv[1:])
