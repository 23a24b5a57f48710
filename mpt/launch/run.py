"""Starting workers and seeing them to their end: once (`launch`), or as a run with restarts (`train`)."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from mpt.config import Config
from mpt.errors import InputError, MptError
from mpt.launch.claim import claim_folder, find_checkpoint, is_finished
from mpt.launch.cluster import Cluster, node_name
from mpt.launch.crew import LocalCrew
from mpt.launch.leader import Leader
from mpt.launch.ledger import Ledger
from mpt.launch.placement import choose_devices, place_workers
from mpt.launch.reaper import guarded_scratch
from mpt.launch.screen import PlainView, Screen, View
from mpt.launch.signals import Signals
from mpt.launch.supervisor import supervise
from mpt.launch.verdict import BAD_INPUT, failed, interrupted
from mpt.runs.events import Ended, Note
from mpt.runs.folder import RunFolder
from mpt.worker.job import Job

WORKER = ("mpt.training.worker",)


@dataclass(frozen=True)
class Result:
    folder: RunFolder
    ended: Ended
    already_finished: bool = False  # there was nothing to do, and nothing was changed


def launch(
    config: Config,
    run_dir: Path,
    *,
    worker: Sequence[str] = WORKER,
    check: bool = False,
    view: View | None = None,
) -> Ended:
    """Run `worker`, a module and its arguments, once on this host. Only the workers write to `run_dir`."""
    with Signals() as signals, guarded_scratch() as root:
        job = Job(
            config=config,
            workers=place_workers(config),
            run_dir=run_dir.absolute(),
            scratch=root / "start-0",
            check=check,
            launched_at=time.time(),
        )
        crew = LocalCrew(job, worker, signals)
        return supervise([crew], config.distributed.timeout, signals, Screen(view or PlainView()))[0]


def train(
    config: Config,
    run_dir: Path | None = None,
    *,
    resume: bool = False,
    profile: bool = False,
    cluster: Cluster | None = None,
    worker: Sequence[str] = WORKER,
    open_view: Callable[[RunFolder], AbstractContextManager[View]] | None = None,
) -> Result:
    """Train as the only host or the first. With `resume`, a run that `run_dir` holds goes on.

    Bad input raises `InputError` and leaves the folder as it was. Any other end is in the result.
    """
    began_at = time.time()
    warnings = choose_devices(config)[1]
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(Signals())
        claim = stack.enter_context(claim_folder(run_dir, config.name, resume))
        folder, plain = claim.folder, Screen(PlainView())
        finished = claim.resumed and is_finished(folder, config)
        leader = stack.enter_context(Leader(cluster, config)) if cluster else None
        if finished:
            ended = Ended(status="completed", exit_status=0, message=f"{folder.path} is already complete.")
            if leader:
                leader.ended = ended
                with contextlib.suppress(MptError):  # hosts that never came have nothing to be told
                    leader.gather(signals, plain)
            return Result(folder, ended, already_finished=True)

        ledger = Ledger(claim, config, plain.say)
        try:
            ledger.open()
            with guarded_scratch(folder.path, claim.lock) as root:
                if leader:
                    leader.gather(signals, plain)
                job = Job(
                    config=config,
                    workers=place_workers(config, leader.neighbours(leader.hello) if leader else 0),
                    run_dir=folder.path,
                    scratch=root,
                    profile=profile,
                    launched_at=began_at,
                    began_at=began_at,
                )
                run = _Run(job, worker, ledger, leader, signals, open_view)
                ended = run.to_the_end(
                    [Note(severity="warning", code="devices", message=w) for w in warnings]
                )
        except Exception as error:
            if ledger.trained:
                ledger.end(failed(f"The launcher failed: {error}"))
            else:
                ledger.take_back()
            if isinstance(error, OSError):
                raise MptError(f"Cannot start the workers: {error}") from error
            raise
        if leader:
            leader.ended = ended
        return Result(folder, ended)


@dataclass
class _Run:
    job: Job  # each start of the workers gets a copy, with a scratch folder inside this one's
    worker: Sequence[str]
    ledger: Ledger
    leader: Leader | None
    signals: Signals
    open_view: Callable[[RunFolder], AbstractContextManager[View]] | None

    def to_the_end(self, notes: list[Note]) -> Ended:
        allowed = self.job.config.distributed.max_restarts
        with contextlib.ExitStack() as stack:
            screen = None
            for restart in itertools.count():
                if self.signals.stop:
                    self.ledger.begin(restart)
                    ended = interrupted(self.signals.stop, "before training began")
                    break
                crew = self._start(restart, notes)
                if screen is None:  # only now, so that its imports overlap torchrun's
                    view = self.open_view and stack.enter_context(self.open_view(self.ledger.folder))
                    screen = Screen(view or PlainView())
                others = self.leader.crews if self.leader else []
                timeout = self.job.config.distributed.timeout
                ended, asked_to_stop = supervise([crew, *others], timeout, self.signals, screen, self.ledger)
                if (
                    ended.exit_status != 1
                    or asked_to_stop
                    or restart == allowed
                    or any(o.lost for o in others)
                ):
                    break
                if ended.traceback:
                    self.ledger.follow([(ended.rank or 0, ended.traceback)])
                    screen.say(ended.traceback.rstrip())
                message = f"Restart {restart + 1} of {allowed}, because {ended.message}"
                notes = [Note(severity="warning", code="restart", message=message, rank=ended.rank)]
            if ended.exit_status == BAD_INPUT:
                if not self.ledger.trained:
                    raise InputError(ended.message)
                ended = failed(ended.message, ended.rank)
            if ended.traceback:
                self.ledger.follow([(ended.rank or 0, ended.traceback)])
            ended = dataclasses.replace(ended, time=time.time())
            self.ledger.end(ended)
        return ended

    def _start(self, restart: int, notes: list[Note]) -> LocalCrew:
        checkpoint, warnings = find_checkpoint(
            self.ledger.folder, expected=self.ledger.resumed or restart > 0
        )
        root, leader = self.job.scratch, self.leader
        changes = {"scratch": root / f"start-{restart}", "checkpoint": checkpoint}
        job = self.job.model_copy(update=changes | ({"launched_at": time.time()} if restart else {}))
        if leader:
            crew = LocalCrew(
                job, self.worker, self.signals, leader.start(job.profile), node_name(leader.hello)
            )
        else:
            crew = LocalCrew(job, self.worker, self.signals)
        self.ledger.begin(restart)
        for note in (*notes, *warnings):
            self.ledger.write(note)
        return crew
