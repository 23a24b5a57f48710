"""Launching workers: once (`launch`), or as a recorded run with restarts (`train`)."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from mpt.config import Config
from mpt.config.secrets import secret_keys
from mpt.errors import InputError, MptError, describe_full_disk
from mpt.launch.cleanup import guarded_scratch
from mpt.launch.memory_retry import MOST_RETRIES, RetryAsked
from mpt.launch.multinode.cluster import Cluster, node_name
from mpt.launch.multinode.leader import Leader
from mpt.launch.output import OutputRelay, PlainView, View
from mpt.launch.placement import choose_devices, place_workers
from mpt.launch.root_cause import BAD_INPUT, failed, interrupted
from mpt.launch.run_folder.claim import claim_folder
from mpt.launch.run_folder.recorder import RunRecorder
from mpt.launch.run_folder.resume import find_checkpoint, is_finished, missing_secret_notes, relocation_notes
from mpt.launch.run_folder.source_files import edited_code_notes
from mpt.launch.signals import Signals
from mpt.launch.supervisor import supervise
from mpt.launch.tracking import TrackerProcesses, check_trackers
from mpt.launch.workers.group import LocalWorkerGroup
from mpt.runs.events import Ended, Note
from mpt.runs.folder import RunFolder
from mpt.runs.migration import read_run_config, with_defaults_of
from mpt.runs.units import listed
from mpt.worker.job import Job
from mpt.worker.retry import after_retries

WORKER = ("mpt.training.worker",)


@dataclass(frozen=True)
class Result:
    folder: RunFolder
    ended: Ended
    already_finished: bool = False  # there was nothing to do, and nothing was changed


def config_notes(config: Config) -> list[Note]:
    """The warnings that the config alone gives, before any worker starts."""
    notes = [Note(severity="warning", code="devices", message=text) for text in choose_devices(config)[1]]
    if config.checkpoint.best and (doubt := config.checkpoint.best.direction_warning()):
        notes.append(Note(severity="warning", code="best-direction", message=doubt))
    if keys := secret_keys(config):
        message = (
            f"The credentials in {listed(keys)} are used but not saved. A resume reads them from your config "
            "file again, and needs any that were overrides to be given again."
        )
        notes.append(Note(severity="info", code="secret-not-saved", message=message))
    return [*notes, *check_trackers(config)]


def launch(
    config: Config,
    run_dir: Path,
    *,
    worker: Sequence[str] = WORKER,
    check: bool = False,
    samples: int = 0,
    view: View | None = None,
) -> Ended:
    """Run `worker`, a module and its arguments, on this host. Only the workers write to `run_dir`."""
    with Signals() as signals, guarded_scratch() as root:
        job = Job(
            config=config,
            workers=place_workers(config),
            run_dir=run_dir.absolute(),
            scratch=root,
            check=check,
            samples=samples,
            launched_at=time.time(),
        )
        relay = OutputRelay(view or PlainView())
        while True:
            group = LocalWorkerGroup(_one_start(job, len(job.retries)), worker, signals)
            ended, asked_to_stop = supervise([group], config.distributed.timeout, signals, relay)
            if asked_to_stop or not isinstance(ended, RetryAsked) or len(job.retries) == MOST_RETRIES:
                return ended
            job.retries.append(ended.retry)
            relay.say(ended.note.message)


def _one_start(job: Job, number: int, checkpoint: Path | None = None) -> Job:
    """The job as one start of its workers gets it, with a scratch folder of its own."""
    changes = {
        "scratch": job.scratch / f"start-{number}",
        "checkpoint": checkpoint,
        "workers": after_retries(job.workers, job.retries),
    }
    return job.model_copy(update=changes | ({"launched_at": time.time()} if number else {}))


def train(
    config: Config,
    run_dir: Path | None = None,
    *,
    config_file: Path | None = None,
    resume: bool = False,
    profile: bool = False,
    cluster: Cluster | None = None,
    worker: Sequence[str] = WORKER,
    open_view: Callable[[RunFolder], AbstractContextManager[View]] | None = None,
) -> Result:
    """Train as the only host or the first. With `resume`, a run that `run_dir` holds goes on.

    `config_file` is where later commands can find the config's credentials, which are not saved.
    Bad input, and a resume that fails before it trains, raise `MptError` and leave the folder as it was.
    Any other end is in the result.
    """
    began_at = time.time()
    notes = config_notes(config)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(Signals())
        claim = stack.enter_context(claim_folder(run_dir, config.name, resume))
        folder, plain = claim.folder, OutputRelay(PlainView())
        saved = read_run_config(folder.config) if claim.resumed else None
        if saved:
            config = with_defaults_of(saved, config)
        finished = claim.resumed and is_finished(folder, config)
        leader = stack.enter_context(Leader(cluster, config, saved)) if cluster else None
        if finished:
            ended = Ended(status="completed", exit_status=0, message=f"{folder.path} is already complete.")
            if leader:
                leader.ended = ended
                with contextlib.suppress(MptError):  # hosts that never came have nothing to be told
                    leader.gather(signals, plain)
            return Result(folder, ended, already_finished=True)

        if claim.resumed:
            notes += relocation_notes(folder, config) + missing_secret_notes(folder, config)
        recorder = RunRecorder(claim, config, plain.say, config_file)
        try:
            recorder.open()
            with guarded_scratch(folder.path, claim.lock) as root:
                recorder.trackers = TrackerProcesses(config, folder, root, signals)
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
                ended = _RestartLoop(job, worker, recorder, leader, signals, open_view).run(notes)
        except Exception as error:
            if recorder.trained:
                recorder.end(failed(f"The launcher failed: {error}"))
            else:
                recorder.roll_back()
            if isinstance(error, OSError):
                raise MptError(describe_full_disk(error) or f"Cannot start the workers: {error}") from error
            raise
        if leader:
            leader.ended = ended
        return Result(folder, ended)


@dataclass
class _RestartLoop:
    job: Job
    worker: Sequence[str]
    recorder: RunRecorder
    leader: Leader | None
    signals: Signals
    open_view: Callable[[RunFolder], AbstractContextManager[View]] | None

    def run(self, notes: list[Note]) -> Ended:
        allowed, retries = self.job.config.distributed.max_restarts, self.job.retries
        with contextlib.ExitStack() as stack:
            relay = None
            for restart in itertools.count():
                if self.signals.stop:
                    self.recorder.begin(restart)
                    ended = interrupted(self.signals.stop, "before training began")
                    break
                group = self._start(restart, notes)
                if relay is None:  # only now, so that its imports overlap torchrun's
                    view = self.open_view and stack.enter_context(self.open_view(self.recorder.folder))
                    relay = OutputRelay(view or PlainView())
                    self.recorder.say = relay.say
                others = self.leader.groups if self.leader else []
                timeout = self.job.config.distributed.timeout
                ended, asked_to_stop = supervise(
                    [group, *others], timeout, self.signals, relay, self.recorder
                )
                if ended.traceback:
                    self.recorder.follow([(ended.rank or 0, ended.traceback)])
                lost = any(other.lost for other in others)
                if ended.exit_status != 1 or asked_to_stop or lost:
                    break
                if isinstance(ended, RetryAsked) and len(retries) < MOST_RETRIES:
                    retries.append(ended.retry)
                    notes = [ended.note]
                    continue
                if (crashes := restart - len(retries)) == allowed:
                    break
                if ended.traceback:
                    relay.say(ended.traceback.rstrip())
                message = f"Restart {crashes + 1} of {allowed}, because {ended.message}"
                notes = [Note(severity="warning", code="restart", message=message, rank=ended.rank)]
            if isinstance(ended, RetryAsked):
                ended = failed(ended.message, ended.rank)
            if ended.exit_status == BAD_INPUT:
                if not self.recorder.trained:
                    raise InputError(ended.message)
                ended = failed(ended.message, ended.rank)
            if ended.status == "failed" and self.recorder.spoils_earlier_run:
                parts = (
                    ended.message,
                    ended.traceback,
                    f"Nothing was trained, so {self.job.run_dir} is as it was.",
                )
                raise MptError("\n".join(part.rstrip() for part in parts if part))
            ended = dataclasses.replace(ended, time=time.time())
            self.recorder.end(ended)
        return ended

    def _start(self, restart: int, notes: list[Note]) -> LocalWorkerGroup:
        expected = self.recorder.resumed or self.recorder.trained or restart > len(self.job.retries)
        checkpoint, warnings = find_checkpoint(self.recorder.folder, expected)
        if checkpoint:
            warnings += edited_code_notes(self.recorder.folder, self.job.config)
        job = _one_start(self.job, restart, checkpoint)
        rendezvous = self.leader.start(job) if self.leader else None
        host = node_name(self.leader.hello) if self.leader else None
        group = LocalWorkerGroup(job, self.worker, self.signals, rendezvous, host)
        self.recorder.begin(restart)
        for note in (*notes, *warnings):
            self.recorder.write(note)
        return group
