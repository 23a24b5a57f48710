"""A worker's link to its launcher: its job, heartbeat, signals and exit report."""

import atexit
import contextlib
import faulthandler
import gc
import io
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import NoReturn, Self

from mpt.errors import MptError, describe_full_disk
from mpt.runs.folder import replacing
from mpt.worker.exit_report import describe_failure
from mpt.worker.heartbeat import JOB_FILE, SCRATCH_VARIABLE, Heartbeat, Phase, WorkerFiles
from mpt.worker.job import ExitReport, Job, Outcome, WorkerSpec

__all__ = ["Phase", "WorkerContext"]


class WorkerContext:
    """Wraps a worker's main function. Leaving the `with` block reports how it went and ends the process."""

    def __init__(self, job: Job, rank: int, local_rank: int, world_size: int) -> None:
        self.job = job
        self.rank = rank
        self.local_rank = local_rank
        self.world_size = world_size
        self._files = WorkerFiles(job.scratch, local_rank)
        self._heartbeat = Heartbeat(self._files.heartbeat)
        self.beat = self._heartbeat.beat
        self.read_peak_memory: Callable[[], int] = lambda: 0  # set once the worker has a device
        self._pid = os.getpid()
        self._saves_taken = 0
        self._turns = 0
        self._outcome = Outcome(reason="completed")

    @classmethod
    def attach(cls) -> Self:
        if SCRATCH_VARIABLE not in os.environ:
            raise MptError("A worker is started by `mpt train`, not on its own.")
        job = Job.model_validate_json((Path(os.environ[SCRATCH_VARIABLE]) / JOB_FILE).read_bytes())
        return cls(job, *(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")))

    def __enter__(self) -> Self:
        self._handle_signals()
        if self.spec.cores:
            pin_threads(self.spec.cores)
        os.chdir(self.job.config.workdir)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid:  # a child that users' code forked must not write the worker's report
            return
        finished = ExitReport(kind="finished", time=time.time(), outcome=self._outcome)
        report = finished if error is None else describe_failure(error)
        with contextlib.suppress(Exception):  # a device that has failed may not answer
            report.peak_memory_bytes = self.read_peak_memory()
        try:
            with replacing(self._files.exit_report) as draft:
                draft.write_text(report.model_dump_json(), encoding="utf-8")
        except OSError as failure:  # the launcher still relays what is printed
            print(describe_full_disk(failure, self.job.scratch) or failure, file=sys.stderr)
        finally:
            _exit_quickly(0 if error is None else 1)

    @property
    def spec(self) -> WorkerSpec:
        return self.job.workers[self.local_rank]

    @property
    def stop_signal(self) -> int:
        """0, or the signal that asked this worker to stop. Other workers may not have heard yet."""
        return self._heartbeat.stop_signal

    def take_save_request(self) -> bool:
        """Whether SIGUSR1 has come since the last call."""
        taken, self._saves_taken = self._saves_taken, self._heartbeat.save_requests
        return self._saves_taken != taken

    @contextlib.contextmanager
    def build_turn(self) -> Iterator[None]:
        """Run the block on this host's first worker before the others, so that downloads don't race."""
        self._turns += 1
        done = self.job.scratch / f"turn-{self._turns}"
        while self.local_rank and not done.exists():
            time.sleep(0.005)
        yield
        done.touch()

    def finish(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def _handle_signals(self) -> None:
        # Schedulers signal every process of a job, so a worker may hear before its launcher does.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: self._heartbeat.request_stop(received))
        signal.signal(signal.SIGUSR1, lambda *_: self._heartbeat.request_save())
        # multiprocessing ends its children with SIGTERM, and would hang on one that kept our handler.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        stack = os.open(self._files.stack, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR2, stack)


def pin_threads(cores: list[int]) -> None:
    """Pin every thread to `cores`: affinity is per thread, and importing torch has started some."""
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(int(thread), cores)


def _exit_quickly(status: int) -> NoReturn:
    """Do what users' code relies on at exit, and skip tearing torch down, which is slow and can hang."""
    try:
        for child in multiprocessing.active_children():
            if child.daemon:
                child.kill()
        gc.unfreeze()
        writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
        files = [item for item in gc.get_objects() if type(item) in writers]
        for file in (*files, sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
        atexit._run_exitfuncs()
    finally:
        os._exit(status)
