"""Finding and killing the processes of a launch."""

import contextlib
import os
import signal
import time
from pathlib import Path

from mpt.worker.heartbeat import SCRATCH_VARIABLE

_KILL_SECONDS = 10.0  # a process stuck in a driver or on a dead disk may never die


def kill_processes(scratch: Path) -> None:
    """Kill what was started under `scratch`, orphans included."""
    import psutil  # the cleanup process seldom needs it, so it starts without

    deadline = time.monotonic() + _KILL_SECONDS
    victims: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if Path(process.environ().get(SCRATCH_VARIABLE, "")).is_relative_to(scratch):
                    victims.add(process)
                    # A worker's group also holds any child that was given a fresh environment.
                    kill = os.killpg if os.getpgid(process.pid) == process.pid else os.kill
                    kill(process.pid, signal.SIGKILL)
        if not victims:
            break
        while (victims := {each for each in victims if is_alive(each.pid)}) and time.monotonic() < deadline:
            time.sleep(0.005)


def is_alive(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False
