"""Standing workers that run one trial after another, so that a benchmark pays for one launch."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from mpt.bench.trial import Reading, Trial
from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.launch.crew import LocalCrew
from mpt.launch.placement import place_workers
from mpt.launch.reaper import guarded_scratch
from mpt.launch.signals import Signals
from mpt.launch.state import WorkerState
from mpt.launch.supervisor import POLL_SECONDS
from mpt.launch.verdict import BAD_INPUT, verdict
from mpt.launch.watchdog import Watchdog
from mpt.runs.folder import RunFolder
from mpt.runs.reader import EventReader
from mpt.worker.heartbeat import Heartbeat, WorkerFiles
from mpt.worker.job import Job, Outcome, WorkerSpec

TRIAL_FILE = "trial.json"
STOCK = "stock"  # the worker's argument for a process without mpt's allocator settings


class TrialFailed(MptError):
    """One trial crashed, hung or diverged. The rig can still run others."""


def inbox(scratch: Path, rank: int) -> Path:
    """A named pipe of trial folders, one a line. An idle worker sleeps on it and takes no CPU."""
    return scratch / f"inbox-{rank}"


def receipt(folder: Path, rank: int) -> Path:
    """Written when a worker is done with a trial: its peak memory in bytes, then its outcome."""
    return folder / f"receipt-{rank}"


class Rig:
    """Runs trials of all of a config's workers, or of any one of them.

    mpt and the baselines each get processes of their own, so neither inherits the other's settings.
    """

    def __init__(self, config: Config, scratch: Path) -> None:
        self._config, self._scratch = config, scratch
        self._seats = place_workers(config)
        self._launches: dict[bool, _Launch] = {}

    @classmethod
    @contextlib.contextmanager
    def open(cls, config: Config) -> Iterator["Rig"]:
        with guarded_scratch() as scratch:
            rig = cls(config, scratch)
            try:
                yield rig
            finally:
                for launch in rig._launches.values():
                    launch.halt()

    def run(self, trial: Trial) -> Reading:
        if len(trial.seats) not in (1, len(self._seats)):
            raise ValueError(f"a trial takes one worker or all {len(self._seats)}, not {len(trial.seats)}")
        stock = trial.runner != "mpt"
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        if stock not in self._launches:
            self._launches[stock] = _Launch(self._config, self._seats, folder.with_suffix(".launch"), stock)
        try:
            reading, outcome = self._launches[stock].run(trial, folder)
        except MptError:
            self._launches.pop(stock).halt()
            raise
        shutil.rmtree(folder, ignore_errors=True)
        if outcome.reason == "diverged":
            raise TrialFailed("it diverged")
        if all(loss is None for loss in reading.losses):  # too short to diverge, and quick for its skips
            raise TrialFailed("no step had a finite loss")
        return reading


class _Launch:
    def __init__(self, config: Config, seats: list[WorkerSpec], scratch: Path, stock: bool) -> None:
        unpinned = [seat.model_copy(update={"cores": None}) for seat in seats]  # each trial pins its own
        job = Job(config=config, workers=unpinned, run_dir=scratch, scratch=scratch, launched_at=time.time())
        self._crew = LocalCrew(job, ["mpt.bench.worker", *([STOCK] if stock else [])], Signals())
        self._inboxes = []
        for rank in range(len(seats)):
            os.mkfifo(inbox(scratch, rank))
            self._inboxes.append(os.open(inbox(scratch, rank), os.O_RDWR))

    def run(self, trial: Trial, folder: Path) -> tuple[Reading, Outcome]:
        (folder / TRIAL_FILE).write_text(trial.model_dump_json(), encoding="utf-8")
        pulses = [Heartbeat.create(WorkerFiles(folder, index).pulse) for index in range(len(trial.seats))]
        for rank in trial.ranks:
            os.write(self._inboxes[rank], os.fsencode(folder) + b"\n")
        reading, events = Reading(), EventReader(RunFolder(folder).worker_events)
        timeout = trial.config.distributed.timeout
        watchdog, done = Watchdog(timeout), False
        while not done:
            time.sleep(POLL_SECONDS)
            done = all(receipt(folder, rank).exists() for rank in trial.ranks)
            self._check_workers()
            states = [WorkerState(rank=0, beats=pulse.beats, phase=pulse.phase) for pulse in pulses]
            if watchdog.is_hung(states, time.monotonic()):
                raise TrialFailed(f"no progress for {timeout:g} s")
            for event in events.read():
                reading.take(event)
            if reading.is_enough_for(trial):
                pulses[0].request_stop(signal.SIGTERM)
        receipts = [receipt(folder, rank).read_text("utf-8").split("\n", 1) for rank in trial.ranks]
        reading.memory_bytes = max(int(memory) for memory, _ in receipts) or None
        return reading, Outcome.model_validate_json(receipts[0][1])

    def halt(self) -> None:
        self._crew.halt()
        for pipe in self._inboxes:
            os.close(pipe)

    def _check_workers(self) -> None:
        state = self._crew.poll()
        if not state.failure and not any(worker.ended for worker in state.workers):
            return
        time.sleep(0.5)  # for the true cause to arrive, if a peer complained first
        ended = verdict([self._crew.poll()])
        if ended.exit_status == BAD_INPUT:
            raise InputError(ended.message)
        raise TrialFailed("\n".join(filter(None, [ended.message, ended.traceback])))
