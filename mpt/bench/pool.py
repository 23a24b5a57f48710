"""A pool of workers that run one trial after another, so that a benchmark pays for one launch."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from mpt.bench.trial import Measurement, Trial
from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.launch.cleanup import guarded_scratch
from mpt.launch.placement import place_workers
from mpt.launch.root_cause import BAD_INPUT, root_cause
from mpt.launch.signals import Signals
from mpt.launch.supervisor import POLL_SECONDS
from mpt.launch.watchdog import Watchdog
from mpt.launch.workers.group import LocalWorkerGroup
from mpt.launch.workers.state import WorkerState
from mpt.runs.folder import RunFolder
from mpt.runs.reader import EventReader
from mpt.worker.heartbeat import Heartbeat, WorkerFiles
from mpt.worker.job import Job, Outcome, WorkerSpec

TRIAL_FILE = "trial.json"
STOCK = "stock"  # the worker's argument for a process without mpt's allocator settings


class TrialFailed(MptError):
    """One trial crashed, hung or diverged. The pool can still run others."""


def trial_queue(scratch: Path, rank: int) -> Path:
    """A named pipe of trial folders, one a line. An idle worker sleeps on it and takes no CPU."""
    return scratch / f"trials-{rank}"


def result_file(folder: Path, rank: int) -> Path:
    """Written when a worker is done with a trial: its peak memory in bytes, then its outcome."""
    return folder / f"result-{rank}"


class WorkerPool:
    """Runs trials of all of a config's workers, or of any one of them.

    mpt and the baselines each get processes of their own, so neither inherits the other's settings. With
    `fresh_processes` each trial does, so that its peak memory is its own.
    """

    def __init__(self, config: Config, scratch: Path, fresh_processes: bool) -> None:
        self._config, self._scratch, self._fresh = config, scratch, fresh_processes
        self._specs = place_workers(config)
        self._launches: dict[bool, _Launch] = {}

    @classmethod
    @contextlib.contextmanager
    def open(cls, config: Config, fresh_processes: bool = False) -> Iterator["WorkerPool"]:
        with guarded_scratch() as scratch:
            pool = cls(config, scratch, fresh_processes)
            try:
                yield pool
            finally:
                for launch in pool._launches.values():
                    launch.kill()

    def run(self, trial: Trial) -> Measurement:
        if len(trial.workers) not in (1, len(self._specs)):
            raise ValueError(f"a trial takes one worker or all {len(self._specs)}, not {len(trial.workers)}")
        stock = trial.runner != "mpt"
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        if stock not in self._launches:
            self._launches[stock] = _Launch(self._config, self._specs, folder.with_suffix(".launch"), stock)
        try:
            measurement, outcome = self._launches[stock].run(trial, folder)
        except MptError:
            self._launches.pop(stock).kill()
            raise
        if self._fresh:
            self._launches.pop(stock).kill()
        shutil.rmtree(folder, ignore_errors=True)
        if outcome.reason == "diverged":
            raise TrialFailed("it diverged")
        if all(loss is None for loss in measurement.losses):  # too short to diverge, and quick for its skips
            raise TrialFailed("no step had a finite loss")
        return measurement


class _Launch:
    def __init__(self, config: Config, workers: list[WorkerSpec], scratch: Path, stock: bool) -> None:
        unpinned = [spec.model_copy(update={"cores": None}) for spec in workers]  # each trial pins its own
        job = Job(config=config, workers=unpinned, run_dir=scratch, scratch=scratch, launched_at=time.time())
        self._group = LocalWorkerGroup(job, ["mpt.bench.worker", *([STOCK] if stock else [])], Signals())
        self._queues = []
        for rank in range(len(workers)):
            os.mkfifo(trial_queue(scratch, rank))
            self._queues.append(os.open(trial_queue(scratch, rank), os.O_RDWR))

    def run(self, trial: Trial, folder: Path) -> tuple[Measurement, Outcome]:
        (folder / TRIAL_FILE).write_text(trial.model_dump_json(), encoding="utf-8")
        heartbeats = [Heartbeat.create(WorkerFiles(folder, i).heartbeat) for i in range(len(trial.workers))]
        for rank in trial.ranks:
            os.write(self._queues[rank], os.fsencode(folder) + b"\n")
        measurement, events = Measurement(), EventReader(RunFolder(folder).worker_events)
        timeout = trial.config.distributed.timeout
        watchdog, done = Watchdog(timeout), False
        while not done:
            time.sleep(POLL_SECONDS)
            done = all(result_file(folder, rank).exists() for rank in trial.ranks)
            self._check_workers()
            states = [WorkerState(rank=0, beats=each.beats, phase=each.phase) for each in heartbeats]
            if watchdog.is_hung(states, time.monotonic()):
                raise TrialFailed(f"no progress for {timeout:g} s")
            for event in events.read():
                measurement.take(event)
            if measurement.is_enough_for(trial):
                heartbeats[0].request_stop(signal.SIGTERM)
        results = [result_file(folder, rank).read_text("utf-8").split("\n", 1) for rank in trial.ranks]
        measurement.memory_bytes = max(int(memory) for memory, _ in results) or None
        return measurement, Outcome.model_validate_json(results[0][1])

    def kill(self) -> None:
        self._group.kill()
        for pipe in self._queues:
            os.close(pipe)

    def _check_workers(self) -> None:
        state = self._group.poll()
        if not state.failure and not any(worker.ended for worker in state.workers):
            return
        time.sleep(0.5)  # for the true cause to arrive, if a peer complained first
        ended = root_cause([self._group.poll()])
        if ended.exit_status == BAD_INPUT:
            raise InputError(ended.message)
        raise TrialFailed("\n".join(filter(None, [ended.message, ended.traceback])))
