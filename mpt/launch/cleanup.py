"""A small process that outlives the launcher, to clear up after one that was killed."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mpt.launch.workers.processes import kill_processes


@contextlib.contextmanager
def guarded_scratch(run_dir: Path | None = None, lock: int | None = None) -> Iterator[Path]:
    """A scratch folder that goes, with every process started under it, when this block or this process ends.

    The cleanup process shares the run folder's `lock`, so nobody resumes while old workers might still write.
    """
    scratch = Path(tempfile.mkdtemp(prefix="mpt-")).absolute()
    cleaner = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(scratch), *([str(run_dir)] if run_dir else [])],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=() if lock is None else (lock,),
        start_new_session=True,
    )
    with cleaner:
        try:
            yield scratch
        finally:
            kill_processes(scratch)
            shutil.rmtree(scratch, ignore_errors=True)
            cleaner.kill()


def _clean_up(scratch: str, run_dir: str | None = None) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()  # returns when the launcher's end of the pipe closes
    kill_processes(Path(scratch))
    shutil.rmtree(scratch, ignore_errors=True)
    if run_dir:
        from mpt.launch.run_folder.recorder import close_abandoned

        close_abandoned(Path(run_dir))


if __name__ == "__main__":
    _clean_up(*sys.argv[1:])
